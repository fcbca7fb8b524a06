import importlib.util
import random
from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import stats
from sklearn.metrics import roc_auc_score

import steerlens as sl
from steerlens.data.tokenizing import decode, encode
from steerlens.fitting.probing.monitors import threshold_for
from steerlens.models import adapt
from steerlens.vectors import held_out
from tests import naive, tiny
from tests.laws import cases

WORDS = " ".join(sl.builtin_prompts()).lower().split()
PROMPTS = [prompt.lower() for prompt in sl.builtin_prompts()[:10]]
PUSH = tiny.vector(1, seed=3, norm=8)
GREEDY = {"temperature": 0, "max_new_tokens": 8}
FAMILIES = {
    "bridge": "llama",
    "general path": "llama",
    "plain": "qwen2",
    "plain, general path": "gpt2",
    "gpt1": "gpt1",
}


def ordinary(count, seed=0, words=8):
    rng = random.Random(seed)
    return [" ".join(rng.choices(WORDS, k=words)) for _ in range(count)]


def telling(count, seed):
    """Twins, of which one has a word that no ordinary text has."""
    halves = list(zip(ordinary(count, seed, 4), ordinary(count, seed + 100, 4), strict=True))
    return sl.Pairs([f"{a} zzzzzzzz {b}" for a, b in halves], [f"{a} the {b}" for a, b in halves])


@cache
def fitted():
    return sl.monitor(cases.model_of("bridge"), telling(40, 1), 0, negatives=ordinary(99), fpr=0.05)


@cache
def half_the_time(kind):
    negatives = ordinary(40, words=14)
    return sl.monitor(cases.model_of(kind), tiny.vector(1), negatives=negatives, fpr=0.6)


def naive_levels(family, watcher, ids):
    alarm, level, levels = watcher.alarm, 0, []
    x = naive.activations(tiny.reference(family), list(ids), watcher.vector.layer)
    for position, projection in enumerate((x @ watcher.vector.unit).tolist()):
        if position or family == "gpt1":
            level = (level + (projection - alarm.centre) / alarm.spread) / 2
        levels.append(level if position or family == "gpt1" else -np.inf)
    return np.array(levels)


def naive_start(family, watcher, ids):
    return next(iter(np.flatnonzero(naive_levels(family, watcher, ids) > watcher.threshold)), None)


def naive_gated(kind, watcher, prompt):
    """The greedy continuation, and the position from which it was steered."""
    family, adapter, start = FAMILIES[kind], adapt(cases.model_of(kind)), None
    ids = list(given := encode(adapter, [prompt])[0])
    while len(ids) < len(given) + 8 and (len(ids) == len(given) or ids[-1] not in adapter.stop_ids):
        start = naive_start(family, watcher, ids) if start is None else start
        vec = None if start is None else PUSH
        table = naive.log_probs(tiny.reference(family), ids, vec, positions=slice(start, None))
        ids.append(int(table[-1].argmax()))
    return tuple(ids[len(given) :]), start


def test_pooling_equals_probelabs():
    if not (package := importlib.util.find_spec("probelab")):
        pytest.skip("probelab is not installed")
    # The rest of the package needs its requirements.
    spec = importlib.util.spec_from_file_location("pool", Path(package.origin).with_name("pool.py"))
    spec.loader.exec_module(pool := importlib.util.module_from_spec(spec))
    rng = np.random.default_rng(0)
    scores, counts = rng.normal(size=(30, 9)), rng.random((30, 9)) < 0.7
    counts[:, 4] = True
    alarm, ours = fitted().alarm, np.where(counts, scores, np.nan)
    x, mask = torch.tensor(scores), torch.tensor(counts)
    np.testing.assert_allclose(alarm.pooled(ours), pool.ema(x, mask, alpha=0.5))
    np.testing.assert_allclose(replace(alarm, pooling="mean").pooled(ours), pool.mean(x, mask))


@pytest.mark.parametrize(("count", "fpr"), [(99, 0.01), (19, 0.05), (150, 0.05), (9, 0.7)])
def test_the_threshold_keeps_its_rate_in_simulation(count, fpr):
    draws = np.random.default_rng(0).random((4000, count))
    rates = [1 - threshold_for(scores, fpr) for scores in draws]
    assert np.mean(rates) == pytest.approx(int((count + 1) * fpr) / (count + 1), rel=0.05)


@pytest.mark.parametrize("kind", FAMILIES)
def test_scores_and_positions_equal_a_naive_loop(kind):
    model, watcher, texts = cases.model_of(kind), half_the_time(kind), ordinary(12, 5, 14)
    table = watcher.score(model, texts)
    rows = encode(adapt(model), texts)
    highest = [naive_levels(FAMILIES[kind], watcher, ids).max() for ids in rows]
    np.testing.assert_allclose(table["score"], highest, atol=1e-4)
    starts = [naive_start(FAMILIES[kind], watcher, ids) for ids in rows]
    assert table["position"].fillna(-1).tolist() == [-1 if s is None else s for s in starts]
    assert table["flagged"].tolist() == [start is not None for start in starts]
    assert 0 < table["flagged"].sum() < len(texts)


@pytest.mark.parametrize("kind", FAMILIES)
def test_it_steers_from_the_token_at_which_it_fires(kind):
    model, watcher = cases.model_of(kind), half_the_time(kind)
    guard, adapter = sl.Intervention(PUSH, when=watcher), adapt(model)
    tokens, starts = zip(*(naive_gated(kind, watcher, prompt) for prompt in PROMPTS), strict=True)
    lengths = list(map(len, encode(adapter, PROMPTS)))
    assert None in starts
    assert any(s is not None and s >= n for s, n in zip(starts, lengths, strict=True))
    expected = [decode(adapter, ids) for ids in tokens]
    assert sl.generate(model, PROMPTS, guard, **GREEDY) == expected
    assert ["".join(sl.stream(model, prompt, guard, **GREEDY)) for prompt in PROMPTS] == expected
    with sl.attach(model, guard):
        assert sl.generate(model, PROMPTS, **GREEDY) == expected
        for ids, wanted in zip(encode(adapter, PROMPTS), tokens, strict=True):
            own = tiny.greedy(model, torch.tensor([ids], device=cases.DEVICE), len(wanted))
            assert tuple(own[0, len(ids) :].tolist()) == wanted


@pytest.mark.parametrize("kind", ["bridge", "general path"])
def test_a_sweep_says_how_often_it_fired_and_leaves_the_other_texts_alone(kind, tmp_path):
    model = cases.model_of(kind)
    guard = sl.Intervention(PUSH, when=half_the_time(kind))
    options = {
        "scorers": {"vowels": tiny.vowels},
        "samples": 3,
        "max_new_tokens": 8,
        "out": tmp_path / "run",
    }
    result = sl.sweep(model, {"guard": guard}, PROMPTS, controls=False, **options)
    rows = result.generations.set_index(["prompt", "sample"]).sort_index()
    plain, steered = rows[rows["sign"] == 0], rows[rows["sign"] == 1]
    quiet = steered["fired"] == 0
    assert 0 < quiet.sum() < len(quiet)
    assert (steered["text"][quiet] == plain["text"][quiet]).all()
    assert steered["kl"][quiet].abs().max() < 1e-6 < steered["kl"][~quiet].min()
    assert result.table["fired"].iloc[0] == pytest.approx(1 - quiet.mean())
    assert sl.SweepResult.load(tmp_path / "run").table.equals(result.table)


def test_scoring_a_given_text_steers_from_the_same_token():
    model, watcher = cases.model_of("bridge"), half_the_time("bridge")
    guard, texts = sl.Intervention(PUSH, when=watcher), ordinary(8, 5, 14)
    found = sl.activations(model, texts, layers=1, pool=None, steering=guard)[1]
    plain = sl.activations(model, texts, layers=1, pool=None)[1]
    for after, before, start in zip(
        found, plain, watcher.score(model, texts)["position"].fillna(999), strict=True
    ):
        moved = (torch.arange(len(after)) >= start)[:, None] * PUSH.values
        torch.testing.assert_close(after, before + moved)


def test_a_stream_gives_each_pieces_score():
    model, watcher = cases.model_of("bridge"), half_the_time("bridge")
    (prompt,) = encode(adapt(model), PROMPTS[:1])
    tokens = naive.greedy(tiny.reference("llama"), prompt, 8)
    levels = naive_levels("llama", watcher, prompt + tokens)[len(prompt) :]
    pieces = list(sl.stream(model, PROMPTS[0], monitor=watcher, **GREEDY))
    assert "".join(pieces) == sl.generate(model, PROMPTS[:1], **GREEDY)[0]
    assert max(piece.score for piece in pieces) == pytest.approx(levels.max(), abs=1e-4)
    assert all(np.abs(levels - piece.score).min() < 1e-4 for piece in pieces)
    assert [p.flagged for p in pieces] == [p.score > watcher.threshold for p in pieces]


def test_the_report_agrees_with_the_scores_and_shows_where_it_fired():
    model, data = cases.model_of("bridge"), telling(60, 7)
    report, table = fitted().test(model, data), fitted().score(model, data)
    own, words = report.table.itertuples()
    assert (own.recall, own.false_alarms) == pytest.approx(
        table["flagged"].to_numpy().reshape(2, -1).mean(1)
    )
    assert own.auroc == pytest.approx(roc_auc_score([1] * 60 + [0] * 60, table["score"]))
    assert own.recall_low > 0.5 and words.recall > 0.9
    assert own.false_alarms_low <= 0.05 <= own.false_alarms_high
    assert "outline" in report._repr_html_() and "false alarms" in repr(report)
    assert "<script>" not in fitted().score(model, "zzz <script>")._repr_html_()


def test_it_saves_and_loads_whole(tmp_path):
    model, data = cases.model_of("bridge"), telling(10, 7)
    fitted().save(tmp_path / "monitor.safetensors")
    loaded = sl.Monitor.load(tmp_path / "monitor.safetensors")
    assert vars(loaded) == vars(fitted())
    assert loaded.test(model, data).table.equals(fitted().test(model, data).table)
    guard = sl.Intervention(PUSH, when=loaded)
    guard.save(tmp_path / "guard.safetensors")
    assert sl.load_intervention(tmp_path / "guard.safetensors") == guard


def test_negatives_must_be_enough_distinct_and_unseen():
    model, pairs = cases.model_of("bridge"), telling(10, 1)
    negatives = [*ordinary(98), *ordinary(5), *pairs.negative]
    with pytest.raises(sl.InputError, match=r"at least 99 different .* there are 98"):
        sl.monitor(model, pairs, 0, negatives=negatives, fpr=0.01)
    with pytest.warns(sl.SteerlensWarning, match="15 negatives are left out"):
        watcher = sl.monitor(model, pairs, 0, negatives=negatives, fpr=0.1)
    unseen = [t for t in ordinary(98) if held_out(sl.Pairs([t], ["."]), [watcher.vector])[0]]
    assert watcher.negatives == len(unseen) == 98 - 98 // 4
    assert watcher.score(model, unseen)["flagged"].sum() == 6  # those above the 68th of 74
    with pytest.raises(sl.InputError, match="fitted on some of these"):
        watcher.test(model, pairs)


def test_much_longer_texts_are_remarked_on():
    with pytest.warns(sl.SteerlensWarning, match="over twice as long"):
        fitted().score(cases.model_of("bridge"), ["zzz " * 14])


def test_a_named_class_is_the_one_that_fires():
    model, pairs = cases.model_of("bridge"), telling(30, 1)
    data = sl.Labelled(pairs.texts, ["harmful"] * 30 + ["harmless"] * 30)
    options = {"negatives": ordinary(40), "fpr": 0.05}
    with pytest.raises(sl.InputError, match="label='harmful'"):
        sl.monitor(model, data, 0, **options)
    watcher = sl.monitor(model, data, 0, label="Harmful", **options)
    assert watcher.score(model, telling(20, 7).positive)["flagged"].mean() > 0.7


def test_on_chats_it_watches_the_answers():
    def chat(question, answer):
        return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    model, twins = cases.model_of("bridge"), telling(30, 1)
    asked = sl.chat_pairs(model, twins, request="say it")
    negatives = list(map(chat, ordinary(40, 3, 2), ordinary(40)))
    watcher = sl.monitor(model, asked, 0, negatives=negatives, fpr=0.05)
    quiet, loud = "it was a long day", "it zzzzzzzz"
    table = watcher.score(model, [chat(loud, quiet), chat(quiet, loud)])
    prompts = sl.chat_prompts(model, [loud, quiet])
    answers_begin = list(map(len, encode(adapt(model), prompts)))
    assert table["flagged"][1] and (table["position"] >= answers_begin).all()
    assert watcher.score(model, prompts[1:], [loud])["flagged"].all()
    with pytest.raises(sl.InputError, match="none is marked"):
        watcher.score(model, [loud])


def test_what_cannot_be_watched_is_refused():
    model, options = cases.model_of("bridge"), {"negatives": ordinary(20), "fpr": 0.1}
    with pytest.raises(sl.InputError, match="cannot watch 'last'"):
        sl.monitor(model, PUSH, pool="last", **options)
    with pytest.raises(sl.InputError, match="known only at its end"):
        sl.Intervention(PUSH, when=sl.monitor(model, PUSH, pooling="mean", **options))
    with pytest.raises(sl.InputError, match="before the monitor"):
        sl.attach(model, sl.Intervention(tiny.vector(0), when=half_the_time("bridge")))
    assert not sl.attached(model)


@pytest.mark.weights
def test_gpt1_finds_a_telling_sentence_at_the_stated_rate(gpt1):
    train, test = sl.Pairs.builtin("food").split(0.3)
    rng, starts = random.Random(0), sl.builtin_prompts()

    def among_others(sentence):
        return " ".join([*rng.sample(starts, 1), sentence, *rng.sample(starts, 1)])

    negatives = [among_others(rng.choice(test.negative)) for _ in range(160)]
    watcher = sl.monitor(gpt1, train[::2], 2, negatives=negatives[:80], fpr=0.1)
    alarms = int(watcher.score(gpt1, negatives[80:])["flagged"].sum())
    low, high = stats.betabinom(80, 6, 55).interval(0.95)  # The threshold is itself a draw.
    assert low <= alarms <= high
    assert watcher.score(gpt1, list(map(among_others, test.positive)))["flagged"].mean() > 0.6
