"""A DataFrame goes in, and a figure or HTML comes out. Nothing here computes a statistic."""

from steerlens.drawing.html import samples_html, table_html
from steerlens.drawing.sweeps import SweepView, sweep_figure
from steerlens.drawing.vectors import contrast_figure, coordinates_figure

__all__ = [
    "SweepView",
    "contrast_figure",
    "coordinates_figure",
    "samples_html",
    "sweep_figure",
    "table_html",
]
