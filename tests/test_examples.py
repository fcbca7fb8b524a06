"""Every example runs to its end, with this interpreter, in an empty folder."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"
# test_recipes.py runs the recipes, and checks their results too.
NOTEBOOKS = sorted(own for own in EXAMPLES.glob("*.ipynb") if own.stem != "recipes")

pytestmark = [pytest.mark.weights, pytest.mark.examples]


@pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.name)
def test_notebook(path, tmp_path):
    nbclient = pytest.importorskip("nbclient")
    import nbformat
    from jupyter_client import AsyncKernelManager
    from jupyter_client.kernelspec import KernelSpecManager

    notebook = nbformat.read(path, as_version=4)
    cells = [cell for cell in notebook.cells if cell.cell_type == "code"]
    assert not any(cell.outputs for cell in cells), "commit notebooks without outputs"
    # With no folders to search, the only kernel is ipykernel's own, which is this interpreter.
    kernel = AsyncKernelManager(kernel_spec_manager=KernelSpecManager(kernel_dirs=[]))
    client = nbclient.NotebookClient(notebook, kernel, resources={"metadata": {"path": tmp_path}})
    client.execute(cleanup_kc=True)
    for cell in cells:
        if ".plot(" in cell.source.splitlines()[-1]:
            assert sum("image/png" in output.get("data", ()) for output in cell.outputs) == 1


@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.name)
def test_script(path, tmp_path):
    done = subprocess.run([sys.executable, path], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert done.stdout


def test_the_tutorial_ends_in_a_figure_of_a_vector_that_steers(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    page, names = (EXAMPLES.parent / "docs/tutorial.md").read_text("utf-8"), {}
    exec("".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL)), names)
    assert names["result"].compare(("dense", 0.3, 1), ("dense", 0.3, -1)).low > 0
    assert (tmp_path / "sea.png").read_bytes().startswith(b"\x89PNG")
