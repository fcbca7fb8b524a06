"""The explorer in JupyterLab, in a real browser."""

import json
import os
import secrets
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import pytest

pytestmark = pytest.mark.exhaustive

MARKUP = "<img src=x onerror=window.ran=1>$x$"
# The tiny model writes the markup in place of each "e".
SETUP = f"""
import json, time
from tokenizers import decoders
import steerlens as lens
from steerlens.progress import progress
from tests import tiny

with progress(1, "Waiting") as bar:  # long enough to be shown
    time.sleep(2.1)
    bar.update(1)
lm = tiny.build("gpt1")
spelling = [decoders.ByteLevel(), decoders.Replace("e", {MARKUP!r})]
lm.tokenizer.backend_tokenizer.decoder = decoders.Sequence(spelling)
mood = lens.VectorSet([tiny.vector(layer, seed=layer) for layer in range(3)])
named = {{"mood": mood, {MARKUP!r}: mood[:2]}}
explorer = lens.explore(lm, named, chat=False, max_new_tokens=60)
explorer
"""
DARK = "() => { jupyterapp.commands.execute('apputils:change-theme', {theme: 'JupyterLab Dark'}) }"
COUNT_FRAMES = """() => new MutationObserver(() => {
    const text = document.querySelector('[aria-busy="true"] section p');
    if (text) (window.frames_seen ??= new Set()).add(text.textContent);
}).observe(document.body, {childList: true, subtree: true})"""


@contextmanager
def jupyterlab(folder):
    """Yield the address of a new server that has its own settings, and asks no other host."""
    homes = ["JUPYTER_CONFIG_DIR", "JUPYTER_DATA_DIR", "JUPYTER_RUNTIME_DIR", "IPYTHONDIR"]
    token, settings = secrets.token_hex(), {name: str(folder / name) for name in homes}
    settings |= {"JUPYTER_TOKEN": token, "PYTHONPATH": str(Path(__file__).parents[2])}
    options = [
        *("--no-browser", "--allow-root", "--ip=127.0.0.1", "--expose-app-in-browser"),
        "--LabApp.news_url=None",
        "--LabApp.check_for_updates_class=jupyterlab.NeverCheckForUpdate",
        "--LabApp.extension_manager=readonly",
    ]
    command = [sys.executable, "-m", "jupyterlab", *options]
    with subprocess.Popen(command, cwd=folder, env=os.environ | settings) as server:
        try:
            while not list(folder.glob("JUPYTER_RUNTIME_DIR/jpserver-*.html")):
                assert server.poll() is None, "JupyterLab did not start"
                time.sleep(0.5)
            (record,) = folder.glob("JUPYTER_RUNTIME_DIR/jpserver-*.json")
            yield f"{json.loads(record.read_text())['url']}doc/tree/page.ipynb?token={token}"
        finally:
            server.terminate()


@contextmanager
def notebook(folder):
    """Yield a browser page with an empty notebook in it, once its kernel is ready."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    pytest.importorskip("jupyterlab")
    import nbformat.v4
    from playwright.sync_api import sync_playwright

    kernel = {"kernelspec": {"name": "python3", "display_name": "Python 3"}}
    cells = [nbformat.v4.new_code_cell()]
    nbformat.write(nbformat.v4.new_notebook(cells=cells, metadata=kernel), folder / "page.ipynb")
    with jupyterlab(folder) as address, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium)
        page = browser.new_page(viewport={"width": 1100, "height": 1400}, reduced_motion="reduce")
        page.set_default_timeout(120_000)
        page.goto(address)
        # JupyterLab drops a cell that is run any sooner.
        page.get_by_text("Python 3 (ipykernel) | Idle").wait_for()
        yield page


def run(page, source):
    """Type into the last cell, and run it."""
    editor = page.locator(".jp-Cell .cm-content").last
    editor.click()
    editor.fill(source.strip())
    page.keyboard.press("Shift+Enter")


def finished(page, code):
    """The three texts, once they are whole and the line of code has `code` in it."""
    page.locator('[aria-busy="false"] pre', has_text=code).wait_for()
    return page.locator("[aria-busy] section p").all_text_contents()


def evaluated(page, expression):
    """The value of an expression in a new cell."""
    run(page, f"print('value:', json.dumps({expression}))")
    output = page.locator(".jp-OutputArea-output", has_text="value:")
    return json.loads(output.inner_text().removeprefix("value:"))


def brightness(page, selector):
    colour = page.locator(selector).first.evaluate("node => getComputedStyle(node).color")
    return int(colour.partition("(")[2].partition(",")[0])


def test_the_explorer_in_jupyterlab(tmp_path):
    from tests.exploring.test_explore import as_shown

    with notebook(tmp_path) as page:
        page.evaluate(COUNT_FRAMES)
        run(page, SETUP)
        first = finished(page, "mood[2]")
        assert page.evaluate("frames_seen.size") > 3
        assert not page.locator(
            ".widget-hprogress"
        ).count()  # A saved one is an error on reloading.

        page.get_by_role("button", name="Generate", exact=True).click()
        page.get_by_role("status").filter(has_text="Writing").wait_for()
        page.get_by_label("Prompt").fill("")
        page.get_by_label("Prompt").press_sequentially("the storm came in", delay=15)
        page.get_by_role("button", name="Generate", exact=True).click()
        finished(page, "'the storm came in'")
        handle = page.locator(".noUi-handle").bounding_box()
        page.mouse.move(handle["x"] + 4, handle["y"] + 4)
        page.mouse.down()
        for step in (30, 500):  # past the end
            page.mouse.move(handle["x"] + step, handle["y"] + 4, steps=4)
            page.wait_for_timeout(400)
        page.mouse.up()
        finished(page, "with_strength(1))")

        page.get_by_label("Prompt").fill("")
        page.get_by_role("button", name="Generate", exact=True).click()
        page.locator("p[role=alert]", has_text="The prompt is empty").wait_for()

        page.get_by_label("Prompt").fill(MARKUP)
        page.get_by_label("Vector", exact=True).select_option(index=1)
        finished(page, "$x$'][1]")
        page.get_by_label("Block", exact=True).select_option("0")
        page.locator(".widget-slider .widget-readout").fill("0.6")
        page.keyboard.press("Enter")
        texts = finished(page, "with_strength(0.6))")
        assert texts != first and len(set(texts)) == 3 and MARKUP in "".join(texts)
        assert page.evaluate("window.ran") is None
        assert not page.locator(".jp-OutputArea img, .jp-OutputArea mjx-container").count()

        line = page.locator("[aria-busy] pre").inner_text()
        same = "explorer.intervention == lens.Intervention(mood[0].with_strength(0.6))"
        repeated, is_same = evaluated(page, f"[{line}, {same}]")
        assert as_shown(repeated) == texts and is_same

        parts = [f"[aria-busy] {part}" for part in ("section p span", "header b", "pre")]
        assert all(brightness(page, part) < 60 for part in parts)
        page.evaluate(DARK)
        page.locator("body[data-jp-theme-light=false]").wait_for(state="attached")
        assert all(brightness(page, part) > 200 for part in parts)
