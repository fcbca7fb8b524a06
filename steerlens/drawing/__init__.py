"""A DataFrame goes in, and a figure, text or HTML comes out. Nothing here computes a statistic."""

from steerlens.drawing.canvas import Axes, Canvas, Entries, Figure
from steerlens.drawing.views import Shown, View
