import nbformat
from nbclient import NotebookClient

SETUP = """
import sys
import steerlens as sl
vec = sl.SteeringVector([1.0, -2.0], 0)
"""


def test_a_figure_shows_once_with_or_without_pyplot():
    images_by_cell = [
        (SETUP, 0),
        ("vec.plot()", 1),
        ("assert 'matplotlib.pyplot' not in sys.modules", 0),
        ("import matplotlib.pyplot as plt; plt.plot([1, 2]);", 1),
        ("vec.plot()", 1),
        ("kept = vec.plot()", 0),
    ]
    cells = [nbformat.v4.new_code_cell(source) for source, _ in images_by_cell]
    notebook = NotebookClient(nbformat.v4.new_notebook(cells=cells), timeout=300).execute()
    shown = [sum("image/png" in o.get("data", {}) for o in cell.outputs) for cell in notebook.cells]
    assert shown == [count for _, count in images_by_cell]
