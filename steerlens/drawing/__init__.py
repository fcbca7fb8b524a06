"""A DataFrame goes in, and a figure or HTML comes out. Nothing here computes a statistic."""

from steerlens.drawing.analyses import (
    channels_figure,
    claims_figure,
    energy_figure,
    probe_figure,
    retention_figure,
    tokens_figure,
)
from steerlens.drawing.html import samples_html, table_html
from steerlens.drawing.report import Picture, Section, report_html
from steerlens.drawing.sweeps import SweepView, sweep_figure
from steerlens.drawing.vectors import contrast_figure, coordinates_figure

__all__ = [
    "Picture",
    "Section",
    "SweepView",
    "channels_figure",
    "claims_figure",
    "contrast_figure",
    "coordinates_figure",
    "energy_figure",
    "probe_figure",
    "report_html",
    "retention_figure",
    "samples_html",
    "sweep_figure",
    "table_html",
    "tokens_figure",
]
