"""The one module that imports matplotlib when loaded. `style.new_figure` loads it on first use."""

from io import BytesIO

from matplotlib.figure import Figure


class NotebookFigure(Figure):
    """A figure that a notebook shows as a cell's value.

    pyplot does not know of it, so it is not shown a second time when the cell ends. IPython learns
    to show plain figures only once pyplot has drawn something, hence `_repr_png_`.
    """

    def _repr_png_(self) -> bytes:
        image = BytesIO()
        self.savefig(image, format="png")
        return image.getvalue()
