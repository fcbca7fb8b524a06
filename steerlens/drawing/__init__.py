"""A DataFrame goes in, and a figure or HTML comes out. Nothing here computes a statistic."""

from steerlens.drawing.analyses import (
    channels_figure,
    claims_figure,
    energy_figure,
    retention_figure,
    tokens_figure,
)
from steerlens.drawing.canvas import Canvas
from steerlens.drawing.columns import Column, columns_html, error_html
from steerlens.drawing.explanations import components_figure, similarity_figure, trace_figure
from steerlens.drawing.html import samples_html, table_html
from steerlens.drawing.probes import (
    confusion_figure,
    probe_figure,
    probe_heads_figure,
    probe_sizes_figure,
)
from steerlens.drawing.projections import contexts_html, projection_figure, tokens_html
from steerlens.drawing.report import Picture, Section, report_html
from steerlens.drawing.responses import dose_figure, slopes_figure
from steerlens.drawing.sweeps import SweepView, sweep_figure, tune_figure
from steerlens.drawing.vectors import contrast_figure, coordinates_figure
