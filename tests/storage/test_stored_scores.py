"""A stored score counts only if the scorer gives it again, and a scorer sees only real rows."""

from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest

import steerlens as sl
from steerlens.evaluation.scoring import scorer
from steerlens.evaluation.scoring.scorer import gives_again
from tests import tiny


class Counting:
    def __init__(self):
        self.letters, self.flipped = ["a", "e"], False

    def __call__(self, text, *, scale=1e-4):
        count = sum(text.count(letter) for letter in self.letters)
        return scale * (-count if self.flipped else count)


def test_any_edit_that_changes_the_scores_is_refused(run, tmp_path, monkeypatch):
    scorer = Counting()
    first = run(scorers=scorer, out=tmp_path)
    for target, name, value in (
        (scorer, "letters", ["a", "e", "k"]),
        (scorer, "flipped", True),
        (Counting.__call__, "__kwdefaults__", {"scale": 1.1e-4}),
    ):
        with monkeypatch.context() as patch:
            patch.setattr(target, name, value)
            with pytest.raises(sl.FileError, match="another scorer under the name 'score'"):
                run(scorers=scorer, out=tmp_path)
    rewritten = run(scorers=lambda text: (text.count("a") + text.count("e")) / 1e4, out=tmp_path)
    assert rewritten.rows.equals(first.rows)


def test_a_scorer_sees_only_real_rows(run, tmp_path):
    gold, seen = {prompt: len(prompt) for prompt in tiny.PROMPTS}, set()

    def looked_up(prompt, text):
        seen.add((prompt, text))
        return gold[prompt] + len(text)

    run(scorers=looked_up, out=tmp_path, samples=1)
    table = run(scorers=looked_up, out=tmp_path).rescore(looked_up).generations
    assert seen == set(zip(table["prompt"], table["text"], strict=True))


def test_a_broken_scorer_ends_the_run_at_its_first_batch_and_loses_nothing(run, tmp_path):
    with pytest.raises(ZeroDivisionError) as caught:
        run(scorers=[tiny.vowels, lambda text: 1 / 0], batch_size=8, out=tmp_path)
    assert caught.value.result.rows["vowels"].notna().tolist() == [True] * 8
    assert pd.read_parquet(tmp_path / "generations")["vowels"].count() == 8
    run(out=tmp_path)
    with pytest.raises(KeyError):
        run(scorers={"typo": lambda text: {}[text]}, out=tmp_path)
    assert sl.SweepResult.load(tmp_path).scorers == ("vowels",)


@pytest.fixture
def clock(monkeypatch):
    """A clock that only the test moves."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(scorer, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


@pytest.mark.parametrize(("seconds_each", "expected"), [(1, 16), (1 / 64, 192), (1e-5, 5000)])
def test_a_quick_scorer_is_checked_in_full_and_a_slow_one_briefly(clock, seconds_each, expected):
    stored, seen = np.arange(5000.0), []

    def score(picks):
        clock.now += seconds_each * len(picks)
        seen.extend(picks)
        return stored[picks]

    assert gives_again(score, stored)
    assert len(set(seen)) == len(seen) == expected


def test_one_changed_score_or_a_lost_rare_event_is_noticed(clock):
    stored = np.random.default_rng(0).integers(4, size=5000).astype(float)
    changed = stored + (np.arange(5000) == 1234)
    assert not gives_again(changed.__getitem__, stored)

    def slow_and_blind(picks):
        clock.now += len(picks)
        return np.zeros(len(picks))

    assert not gives_again(slow_and_blind, changed - stored)


@pytest.mark.parametrize(
    ("count", "noise", "change", "accepted"),
    [
        (16, 0.3, lambda truth: truth, (0.97, 1)),
        (300, 0.3, lambda truth: truth, (0.97, 1)),
        (16, 0.3, lambda truth: -truth, (0, 0.05)),
        (300, 0.3, lambda truth: truth + 0.15, (0, 0.05)),
        (300, 0.3, lambda truth: 0.7 * truth, (0, 0.05)),
    ],
)
def test_a_noisy_judge_is_told_from_a_changed_one(count, noise, change, accepted):
    rng = np.random.default_rng(0)
    truth = rng.normal(size=count)

    def score(picks):
        return rng.normal(change(truth)[picks], noise)

    verdicts = [gives_again(score, rng.normal(truth, noise)) for _ in range(60)]
    assert accepted[0] <= np.mean(verdicts) <= accepted[1]
