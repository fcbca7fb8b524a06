"""A notebook widget in which to try vectors. Only `widget` needs ipywidgets."""

from steerlens.exploring.explore import explorers  # The line of code that it shows names this.
