"""`audit` goes from pairs to a verdict that controls and held-out data support."""

import html
import random

import pytest

import steerlens as sl
from steerlens.cli import main
from tests import tiny

PAIRS = sl.Pairs.builtin()
QUICK = {"prompts": sl.builtin_prompts()[:16], "max_new_tokens": 3}
pytestmark = pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")


def noise(seed, count=16):
    texts = random.Random(seed).sample([*map(str, PAIRS.positive + PAIRS.negative)], 2 * count)
    return sl.Pairs(texts[:count], texts[count:])


@pytest.mark.parametrize("family", ["gpt1", "plain-llama"])
def test_the_table_is_the_held_out_sweeps_and_the_page_says_the_same(tiny_model, family, tmp_path):
    model, options = tiny_model(family), {"scorer": tiny.vowels, "out": tmp_path / "run", **QUICK}
    report = sl.audit(model, noise(0), explain=True, chat=family != "gpt1", **options)
    table, summary = report.table.set_index("condition"), report.result.summary()
    assert table.index.tolist() == ["vector", "random", "shuffled", "unrelated", "prompt"]
    assert table["effect"].tolist() == pytest.approx(summary["effect"].tolist())
    assert table["lead"][1:].tolist() == pytest.approx(
        [*(table["effect"].iloc[0] - table["effect"][1:])]
    )
    searched = sl.SweepResult.load(tmp_path / "run/search/search").rows["prompt"]
    assert not set(searched) & set(report.result.rows["prompt"])
    report.save(tmp_path / "page.html")
    page = html.unescape((tmp_path / "page.html").read_text("utf-8"))
    assert report.verdict in page and report.methods in page and "What reads it" in page
    assert not report.steers
    with pytest.raises(sl.NoEffectError, match="not shown to steer"):
        report.intervention  # noqa: B018
    again = sl.audit(model, noise(0), chat=family != "gpt1", **options)
    assert again.table.equals(report.table)


def test_too_few_pairs_are_counted(tiny_model):
    with pytest.raises(sl.InputError, match="at least 12, not 9. Give 3 more"):  # noqa: RUF043
        sl.audit(tiny_model(), noise(0, 9))


@pytest.mark.weights
def test_without_a_judge_the_margins_are_measured(tiny_model):
    report = sl.audit(tiny_model("gpt2"), noise(1), chat=False)
    assert isinstance(report.result, sl.Evaluation) and "No judge" in repr(report)
    assert not report.steers


@pytest.mark.weights
@pytest.mark.slow
def test_the_command_finds_that_sentiment_steers_gpt1(tmp_path, capsys):
    assert main(["audit", "-o", str(tmp_path / "page.html")]) == 0
    assert capsys.readouterr().out.startswith("It steers.")
