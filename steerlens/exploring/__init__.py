"""A notebook widget in which to try vectors. Only `widget` needs ipywidgets."""

from steerlens.exploring.explore import explore
from steerlens.exploring.selection import explorers
