"""Every example runs to its end, with this interpreter."""

import runpy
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


def test_the_persona_vector_steers(capsys):
    names = runpy.run_path(str(EXAMPLES / "persona.py"))
    summary = names["result"].summary().set_index("kind")
    assert summary.loc["dense", "effect_low"] > 0
    assert "prefix" in capsys.readouterr().out
