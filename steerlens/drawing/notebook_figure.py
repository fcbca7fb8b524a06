"""The one module that imports matplotlib when loaded. `Canvas.open` loads it on first use."""

from io import BytesIO
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A figure that a notebook shows as a cell's value.

    pyplot does not know of it, so it is not shown a second time when the cell ends. IPython learns
    to show plain figures only once pyplot has drawn something, hence `_repr_png_`.
    """

    def savefig(self, *args: Any, **options: Any) -> None:
        """Embed real fonts. Publishers refuse matplotlib's default, Type 3."""
        with rc_context({"pdf.fonttype": 42, "ps.fonttype": 42}):
            super().savefig(*args, **options)

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()
