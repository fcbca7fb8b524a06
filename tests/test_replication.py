import html
import math
import shutil
from dataclasses import replace

import pandas as pd
import pytest

import steerlens as sl
from steerlens.cli import main
from steerlens.files import sole_writer
from steerlens.replication import run, stages
from steerlens.replication.claims import Check, judge, verdict_of
from steerlens.replication.run import write_outputs
from steerlens.replication.stages import Design, Size
from steerlens.stats.intervals import Interval
from tests import tiny

HOSTILE = '</td><script>window.ran = 1</script><img src="x.png" onerror="window.ran = 1">'


@pytest.fixture(scope="module")
def arguments(tiny_model, few_pairs):
    """A random model has no sentiment, so the scorer counts the tokens that the vector promotes."""
    model = tiny_model()
    bias = sl.logit_lens(model, sl.extract(model, few_pairs)[2]).bias

    def promoted(text):
        return float(bias[model.tokenizer.encode(text)].sum())

    return {"model": model, "pairs": few_pairs, "scorer": promoted, "quick": True}


@pytest.fixture(scope="module")
def finished(arguments, tmp_path_factory):
    return sl.replicate(**arguments, out=tmp_path_factory.mktemp("replication"))


@pytest.fixture
def folder(finished, tmp_path):
    return shutil.copytree(finished.report.parent, tmp_path / "copy")


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("[!.]*.*")}


def test_writes_every_table_text_and_figure(finished):
    folder, found = finished.report.parent, finished.findings
    assert found.chosen
    assert pd.read_csv(folder / "tables/claims.csv").equals(finished.claims)
    # The baseline, 2 blocks × 2 strengths, and 2 values of k × 3 kinds, each with both signs.
    assert len(pd.read_csv(folder / "generations.csv")) == 24 * (1 + 8 + 12)
    assert len(list((folder / "figures").glob("*.png"))) == 9
    assert finished.claims["verdict"][6] == "supported"
    assert finished._repr_html_().count(">verdict</b>") == 7
    assert len(finished.plot().axes[0].patches) == finished.checks["verdict"].count()


def test_resumes_without_touching_what_was_written(finished, arguments, folder):
    lost = [folder / "report.html", next((folder / "sweep/generations").glob("*.parquet"))]
    for path in lost:
        path.unlink()
    (folder / "tables/probe.csv").write_text("my notes")
    before = contents(folder)
    again = sl.replicate(**arguments, out=folder)
    assert before.items() <= contents(folder).items()
    assert again.report.exists()
    assert again.claims.equals(finished.claims)


def test_a_larger_run_reuses_every_text_and_replaces_nothing(finished, arguments, folder):
    before = contents(folder)
    del before[folder / "sweep/manifest.json"]
    more = {"more_prompts": sl.builtin_prompts()[20:28], "samples": {1: 2}, "supports": 2}
    larger = sl.replicate(**arguments | more, out=folder)
    assert before.items() <= contents(folder).items()
    assert larger.report.parent.parent == folder
    assert pd.read_csv(larger.report.parent / "tables/claims.csv")["ours"].equals(
        larger.claims["ours"]
    )

    found, earlier = larger.findings, finished.findings
    stored = pd.concat(map(pd.read_parquet, (folder / "sweep/generations").glob("*.parquet")))
    # Stage A's 3 other settings; then the baseline and claim 1's 3 vectors, and 6 other variants.
    assert len(stored) == len(found.sweep.rows) == 24 * 6 + 28 * (2 * (1 + 6) + 12)
    assert found.stage_a.equals(earlier.stage_a)
    assert found.cosine_law.table["vector"].equals(earlier.retention.table["vector"])
    supports = [vec for vec in found.sweep.vectors.values() if vec.kind == "random_k"]
    assert len(set(supports)) == 4
    # Every prompt and sample counts, although stage A lacks some.
    dense = found.sweep.rows.query("vector.str.endswith('dense') and sample == 1")[:1]
    rows = found.sweep.rows.merge(dense[["vector", "strength"]])
    effect = 2 * (rows["sign"] * rows["promoted"]).mean()
    assert found.retention.table["dense_effect"][0] == pytest.approx(effect)

    assert sl.replicate(**arguments, out=folder).checks.equals(finished.checks)


def test_the_command_passes_the_size_on_and_prints_the_needs(
    finished, arguments, monkeypatch, capsys
):
    given = {}
    monkeypatch.setattr(sl, "load_model", lambda *_, **__: arguments["model"])
    monkeypatch.setattr(sl, "replicate", lambda *_, **options: given.update(options) or finished)
    assert main(["replicate", "--more-prompts", "--samples", "1:8,3:2", "--supports", "6"]) == 0
    assert (given["samples"], given["supports"]) == ({1: 8, 3: 2}, 6)
    assert given["more_prompts"] == sl.builtin_prompts()
    printed = capsys.readouterr().out
    assert (
        printed.count("needs: ") - printed.count("needs: –")
        == printed.count("verdict: inconclusive")
        > 0
    )
    for need in finished.checks["needs"].dropna():
        assert need in html.unescape(finished.report.read_text("utf-8"))


@pytest.mark.parametrize(
    "change",
    [
        {"quick": False},
        {"seed": 1},
        {"pairs": sl.Pairs.builtin("food")},
        {"prompts": tiny.PROMPTS},
        {"scorer": "vader"},
        {"model": "gpt2"},
    ],
    ids=lambda change: next(iter(change)),
)
def test_refuses_other_settings(arguments, folder, tiny_model, change):
    before, name = contents(folder), next(iter(change))
    change = {"model": tiny_model("gpt2")} if name == "model" else change
    with pytest.raises(sl.FileError, match=f"differs in: {name}\\."):
        sl.replicate(**arguments | change, out=folder)
    assert contents(folder) == before


def test_refuses_a_second_writer_a_damaged_record_and_a_foreign_folder(arguments, folder):
    with sole_writer(folder), pytest.raises(sl.FileError, match="Another run"):
        sl.replicate(**arguments, out=folder)
    (folder / "replication.json").write_text("[1")
    with pytest.raises(sl.FileError, match="damaged"):
        sl.replicate(**arguments, out=folder)
    with pytest.raises(sl.FileError, match="not a replication's"):
        sl.replicate(**arguments, out=folder / "tables")


@pytest.mark.parametrize(
    "change",
    [
        {"prompts": ["one"]},
        {"pairs": sl.Pairs(["a ."], ["b ."])},
        {"batch_size": 0},
        {"samples": 0},
        {"samples": {5: 2}},
        {"samples": {1: 2.5}},
        {"supports": 0},
        {"more_prompts": sl.builtin_prompts()[:3]},
        {"more_prompts": ["long " * 2000]},
    ],
)
def test_bad_input_leaves_the_folder_free(arguments, tmp_path, change):
    with pytest.raises(sl.InputError):
        sl.replicate(**arguments | change, out=tmp_path)
    assert not contents(tmp_path)


def test_your_own_pairs_need_a_scorer(arguments, tmp_path):
    with pytest.raises(sl.InputError, match="scorer=pairs"):
        sl.replicate(**arguments | {"scorer": None}, out=tmp_path)


def test_strength_is_the_studys(finished):
    found = finished.findings
    assert found.vectors.table["strength"].tolist() == pytest.approx(
        found.probe.table["contrast"].tolist()
    )


def test_the_cost_is_the_studys_mean_of_both_signs(finished):
    found = finished.findings
    signs = found.sweep.shifts().groupby(["vector", "strength"])["nll_cost"]
    for stage in (found.stage_a, found.stage_b):
        costs = stage.set_index(["vector", "strength"])["nll_cost"]
        assert costs.tolist() == pytest.approx(signs.mean()[costs.index].tolist())


def test_copes_when_nothing_steers(tiny_model, few_pairs, tmp_path):
    pairs = sl.Pairs(few_pairs.positive, few_pairs.negative[:7], paired=False)
    result = sl.replicate(
        tiny_model("neox"), pairs, tiny.PROMPTS, out=tmp_path, quick=True, scorer=lambda _: 0
    )
    assert result.claims["verdict"][:4].tolist() == ["inconclusive"] * 4
    assert result.claims["verdict"][6] == "not supported"  # This model has a final norm.
    assert "Chosen: none" in result.report.read_text("utf-8")


def test_the_full_grid_stays_within_the_studys_budget():
    design, conditions = Design.of(12, 768, quick=False), set()
    dense = sl.SteeringVector(range(1, 769), 0, resid_norm=1)
    vectors = sl.VectorSet(dense.replace(layer=layer, resid_norm=1) for layer in range(12))

    def count(named, strengths, samples=1):
        conditions.update((name, strengths, n) for name in named for n in range(samples))

    for strength in design.strengths:
        count(map(stages.dense_name, design.blocks), strength)
    chosen = [stages.Choice(11, 0.5), stages.Choice(9, 0.25)]
    stages.stage_b(count, vectors, chosen, design, Size.of(design), 0)
    assert 2 * len(conditions) + 2 == 232
    assert len({name for name, *_ in conditions if "dense" not in name}) == 67 - 2

    before = set(conditions)
    stages.stage_b(count, vectors, chosen, design, Size.of(design, {1: 3}), 0)
    kinds = "dense", "top_k 96", "top_k 12"
    assert {name for name, *_ in conditions - before} == {
        f"block {layer} {kind}" for layer in (9, 11) for kind in kinds
    }


@pytest.mark.parametrize(("depth", "width"), [(1, 2), (3, 32), (12, 768), (80, 8192)])
def test_grids_scale_to_the_model(depth, width):
    design = Design.of(depth, width, quick=False)
    assert (min(design.blocks) >= 0, max(design.blocks)) == (True, depth - 1)
    assert (min(design.ks) >= 1, max(design.ks)) == (True, width // 2)
    assert len({*design.blocks}) == min(depth, 6)


def test_chooses_as_the_study_did(shared):
    grid = pd.read_csv(shared / "paper/layer_strength.csv").rename(columns={"block": "layer"})
    assert stages.choose(grid.assign(effect_low=grid["effect"] - 0.2), 2) == [(11, 0.5), (9, 0.25)]


@pytest.mark.parametrize(
    ("intervals", "verdict"),
    [
        ([(0.4, 0.6), (0.3, 0.7)], "supported"),
        ([(0.4, 0.6), (0.6, 0.8)], "inconclusive"),
        ([(0.4, 0.6), (math.nan, math.nan)], "inconclusive"),
        ([(0.6, 0.8), (0.0, 0.2)], "not supported"),
        ([(0.8, 0.9)], "not supported"),
    ],
)
def test_verdict_rule(intervals, verdict):
    checks = [Check("", "", Interval(low, low, high), (0.3, 0.7)) for low, high in intervals]
    assert verdict_of([*checks, Check("context", "", Interval(9, 9, 9))]) == verdict


@pytest.mark.parametrize(
    ("shares", "figures", "verdicts"),
    [
        ((0.6, 0.4, 1.0, 0.5), [0.6, 0.4, 0, 0, 0.5], ["supported"] * 3),
        ((1.0, 0.9, 0.5, 1.0), [1.0, 0.9, -0.5, 1, 1.0], ["not supported"] * 3),
    ],
)
def test_verdicts_follow_planted_effects(finished, shares, figures, verdicts):
    sweep, (top_4, top_1, signs, random) = finished.findings.sweep, shares

    def effect(name):
        vec = sweep.vectors.get(name)
        if vec is None or vec.kind == "dense":
            return 1
        return {4: top_4, 1: top_1}[vec.k] * {"one_bit": signs, "random_k": random}.get(vec.kind, 1)

    rows = sweep.generations
    rows = rows.assign(promoted=rows["sign"] * rows["vector"].map(effect))
    planted = sl.SweepResult([rows], sweep.manifest)
    found = replace(finished.findings, sweep=planted, retention=sl.retention(planted))
    claims, checks = judge(found)
    assert checks.query("claim in (1, 2, 4)")["estimate"].tolist() == pytest.approx(figures)
    assert claims["verdict"][[0, 1, 3]].tolist() == verdicts


def test_rounding_and_differing_tokens_decide_nothing(finished):
    found = finished.findings
    lenses = {2: replace(found.lenses[2], max_error=0.05, rounding=0.1)}
    claims, _ = judge(replace(found, lenses=lenses, probe=replace(found.probe, token_gap=1)))
    assert claims["verdict"][5:].tolist() == ["inconclusive"] * 2
    assert "more pairs" in claims["needs"][5]
    assert "float32" in claims["needs"][6]


def test_the_report_in_a_browser_keeps_text_as_text_and_loads_nothing(finished, tmp_path):
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    sync_playwright = pytest.importorskip("playwright.sync_api").sync_playwright

    found = finished.findings
    sweep = sl.SweepResult([found.sweep.generations.assign(text=HOSTILE)], found.sweep.manifest)
    facts = {"pairs": HOSTILE}
    write_outputs(tmp_path, replace(found, sweep=sweep), finished.claims, finished.checks, facts)
    address, requests = (tmp_path / run.REPORT).as_uri(), []
    with sync_playwright() as playwright:
        # With the page's own policy bypassed, the escaping alone is on trial.
        page = playwright.chromium.launch(executable_path=chromium).new_page(bypass_csp=True)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(address)
        assert page.evaluate("[window.ran, document.scripts.length]") == [None, 0]
        assert page.locator("body").text_content().count(HOSTILE) == 2 * 4 * 3 + 1
        assert page.evaluate("[...document.images].map(i => i.naturalWidth > 0)") == [True] * 9
        assert page.locator("b", has_text="statement").count() == 7
    assert requests == [address]
