"""Every kind of interval, on made-up data whose truth is known. `pytest -s` prints the coverages.

Each covers 92–98 % of the time. It may cover more only where a case is marked as having too few
data, such as a handful of events.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import special, stats

import steerlens as sl
from steerlens.analysis import channels
from steerlens.analysis import cosines as cosine_law
from steerlens.analysis.components import component_table
from steerlens.data.relations import Relations
from steerlens.evaluation.contrasts import Measurement, SamplingPlan
from steerlens.evaluation.equal_cost import Ladder, compared_at, effect_at
from steerlens.fitting.probing import metrics
from steerlens.sites import Component
from steerlens.stats.folds import make_folds
from steerlens.stats.intervals import UNKNOWN, Resampler
from tests import made_up

MANY, SOME = 10_000, 400  # trials: where they are columns of one array, and where they are not
CONTEXT, CONTRAST = np.divmod(np.arange(200), 10)


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def covers(request):
    def check(intervals, truth, label="", too_few=False):
        """`intervals` has a row for each trial: an estimate and its bounds."""
        _, low, high = np.asarray(intervals, float).T
        coverage = np.mean((low <= truth) & (truth <= high))
        print(f"\n{request.node.name} {label}: {coverage:.1%}", end="")
        assert 0.92 <= coverage <= (1 if too_few else 0.98)

    return check


def bounds(table, name):
    return table[[name, f"{name}_low", f"{name}_high"]]


def names(count):
    return [f"v{number}" for number in range(count)]


def on_grid(rng, by_context, by_contrast, columns):
    """Unit noise on 20 contexts × 10 contrasts, and each factor's effects at these deviations."""
    contexts, contrasts = rng.normal(size=(20, columns)), rng.normal(size=(10, columns))
    effects = by_context * contexts[CONTEXT] + by_contrast * contrasts[CONTRAST]
    return effects + rng.normal(size=(200, columns))


def paired(pairs, grid=False):
    factors = (np.tile(CONTEXT, 2), np.tile(CONTRAST, 2)) if grid else ()
    return Relations(np.arange(2 * pairs) < pairs, np.tile(np.arange(pairs), 2), factors)


@pytest.mark.parametrize("prompts", [6, 24, 96, 400])
def test_a_mean_of_lumpy_scores(rng, covers, prompts):
    """Bounded like VADER's, with a strong effect of the prompt and 4 samples each."""

    def effects(shape):
        latent = 0.4 + 0.6 * rng.normal(size=(*shape, 1)) + rng.normal(size=(*shape, 4))
        return (np.tanh(latent) * (abs(latent) > 0.3)).mean(-1)

    resampler = Resampler.independent(prompts)
    found = resampler.intervals(resampler.means(effects((prompts, MANY // 5))))
    covers(found.T, effects((300_000,)).mean())


@pytest.mark.parametrize("texts", [6, 24, 96])
def test_a_skewed_kl(rng, covers, texts):
    resampler = Resampler.independent(texts)
    found = resampler.intervals(resampler.means(rng.lognormal(size=(texts, MANY))), low=0)
    covers(found.T, np.exp(0.5))
    assert found.min() >= 0


@pytest.mark.parametrize(
    ("pairs", "share", "too_few"),
    [(24, 0.5, False), (96, 0.8, False), (400, 0.03, False), (96, 0.03, True), (8, 0.9, True)],
)
def test_a_share(rng, covers, pairs, share, too_few):
    resampler = Resampler.independent(pairs)
    found = resampler.share_intervals(resampler.means(rng.random((pairs, MANY)) < share))
    covers(found.T, share, too_few=too_few)
    assert 0 <= found.min() <= found.max() <= 1


@pytest.mark.parametrize("effects", [(0, 0), (0.3, 0.3), (1, 1), (0, 1), (3, 0)], ids=str)
def test_a_templated_grid(rng, covers, effects):
    resampler, values = Resampler(CONTEXT, CONTRAST), on_grid(rng, *effects, MANY)
    covers(resampler.intervals(resampler.means(values)).T, 0, "mean")
    covers(resampler.share_intervals(resampler.means(values > 0)).T, 0.5, "share")
    rare = values > stats.norm.ppf(0.97) * np.linalg.norm([1, *effects])
    covers(resampler.share_intervals(resampler.means(rare)).T, 0.03, "3 %", too_few=True)


@pytest.mark.parametrize("effect", [0, 1])
def test_groups_of_very_different_sizes(rng, covers, effect):
    groups = np.repeat(np.arange(12), [1, 1, 2, 2, 3, 3, 5, 5, 8, 10, 20, 40])
    values = effect * rng.normal(size=(12, MANY))[groups] + rng.normal(size=(100, MANY))
    resampler = Resampler(groups)
    covers(resampler.intervals(resampler.means(values)).T, 0)


@pytest.mark.parametrize("negative_cost", [0.3, -0.1])
def test_a_sweeps_effect_and_the_worse_signs_costs(rng, covers, negative_cost):
    def steered(keys, plus, minus, noise):
        return keys["sign"].map({1: plus, 0: 0, -1: minus}) + keys["sign"].abs() * noise

    summary = made_up.sweep(
        names(SOME),
        24,
        score=lambda k: steered(k, 0.4, -0.1, rng.laplace(size=len(k))),
        nll=lambda k: steered(k, 0.3, negative_cost, rng.normal(0, 0.5, len(k))),
        kl=lambda k: steered(k, 0.3, abs(negative_cost), 0) * rng.gamma(2, 0.5, len(k)),
    ).summary()
    for name, truth in {"effect": 0.5, "nll_cost": 0.3, "kl": 0.3}.items():
        covers(bounds(summary, name), truth, name)


@pytest.mark.parametrize(
    ("prompts", "negative", "too_few"), [(24, 0, True), (96, 0.03, False), (300, 0, False)]
)
def test_the_effect_on_a_3_percent_event(rng, covers, prompts, negative, too_few):
    def event(keys):
        return 1.0 * (rng.random(len(keys)) < np.where(keys["sign"] > 0, 0.03, negative))

    contrasts = made_up.sweep(names(SOME), prompts, score=event)._contrasts
    found = [contrasts.interval(contrasts.effect(s), "score") for s in contrasts.settings]
    covers(found, 0.03 - negative, too_few=too_few)


@pytest.mark.parametrize("spread", [0.05, 0.5])
def test_a_random_control(rng, covers, spread):
    """Each of five draws has an effect of its own, and the mean over all draws is zero."""
    by_draw = rng.normal(0, spread, 5 * SOME)
    contrasts = made_up.sweep(
        names(SOME),
        24,
        draws=5,
        score=lambda k: k["sign"] * by_draw[k["number"]] + rng.normal(0, 0.4, len(k)),
    )._contrasts
    covers([contrasts.interval(contrasts.effect(s), "score") for s in contrasts.settings], 0)


@pytest.mark.parametrize("cost_noise", [0.05, 0.5])
def test_at_cost(rng, covers, cost_noise):
    """Each trial compares two vectors, of which one has half the other's effect."""
    strengths, plan = np.array([0.3, 0.6, 1.2]), SamplingPlan([*map(str, range(48))], {})

    def measured(means, noise):
        baseline = rng.normal(0, noise, (48, 1))
        return [Measurement(rng.normal(mean, noise, (48, 1)) - baseline) for mean in means]

    def ladder(sign, gain):
        costs = measured(0.4 * strengths**2, cost_noise)
        return Ladder(sign, [*strengths], costs, measured(sign * gain * strengths / 2, 0.5), None)

    found = []
    for _ in range(3 * SOME):
        half, whole = ([ladder(1, gain), ladder(-1, gain)] for gain in (0.5, 1))
        if not any(side.lack(0.3) for side in half + whole):
            found.append([effect_at(plan, half, 0.3), *compared_at(plan, half, whole, 0.3)])
    effect = np.sqrt(0.3 / 0.4)
    truths = {"effect": effect / 2, "difference": -effect / 2, "ratio": 0.5}
    for (name, truth), intervals in zip(truths.items(), np.swapaxes(found, 0, 1), strict=True):
        covers(intervals, truth, name)


def test_an_evaluation_on_a_templated_grid(rng, covers):
    swept = made_up.sweep(names(SOME), 200)
    facts = {
        str(n): {
            "pair": n,
            "question_key": str(n),
            "factors": [str(CONTEXT[n]), str(CONTRAST[n])],
            "digests": [],
            "answer": None,
        }
        for n in range(200)
    }
    rows = swept.rows.query("sign >= 0").assign(kl=np.nan)
    margins = np.column_stack([np.zeros(200), 0.5 + on_grid(rng, 0.5, 1, SOME)])
    result = sl.Evaluation(
        [rows.assign(margin=margins.T.ravel())], replace(swept.manifest, facts=facts)
    )
    contrasts, deviation = result._contrasts, np.linalg.norm([1, 0.5, 1])
    probability = special.expit(0.5 + deviation * rng.normal(size=10**6)).mean()
    sides = [contrasts.side(setting, 1) for setting in result.settings]
    covers([contrasts.interval(side, "margin") for side in sides], 0.5, "margin")
    for name, truth in {
        "probability": probability,
        "accuracy": stats.norm.cdf(0.5 / deviation),
    }.items():
        found = [contrasts.plan.share_interval(contrasts.measure(side, name)) for side in sides]
        covers(found, truth, name)


@pytest.mark.parametrize(("width", "signal"), [(64, 0), (64, 1), (4, 1)])
def test_a_probes_accuracy(rng, covers, width, signal):
    """The truth is how the folds' probes do on new texts. A mean difference stands in for each."""
    related = paired(50)
    labels = related.positive
    scoring = metrics.ClassMetrics(related, labels.astype(int))
    folds, found, truths = make_folds(related, rng), [], []
    for _ in range(2 * SOME):
        features = rng.normal(size=(100, width))
        features[:, 0] += np.where(labels, signal, -signal)
        scores, rates = np.zeros((100, 2)), []
        for train, test in folds:
            direction = features[train & labels].mean(0) - features[train & ~labels].mean(0)
            scores[test, 1] = features[test] @ direction
            rates.append(special.ndtr(signal * direction[0] / np.linalg.norm(direction)))
        found.append(scoring.headline(scores))
        truths.append(np.mean(rates))
    covers(found, np.array(truths))


@pytest.mark.parametrize("grid", [False, True])
@pytest.mark.parametrize("signal", [0, 3])
def test_a_probes_contrast(rng, covers, signal, grid):
    pairs, width = 200 if grid else 40, 32
    related = paired(pairs, grid)
    resampler, found = Resampler.of(related), []
    for _ in range(SOME):
        gaps = on_grid(rng, 0.5, 0.5, width) if grid else rng.normal(size=(pairs, width))
        gaps[:, 0] += signal
        features = np.concatenate([gaps, -gaps]) / 2
        features[:, -1] += 1000  # so that the mean length is known
        found.append(metrics.contrast(features, related.positive, resampler))
    covers(found, signal / 1000)


@pytest.mark.parametrize("signal", [1, 0.3])
def test_the_rogue_channels_rho(rng, covers, signal):
    related = paired(60)
    resampler, found = Resampler.of(related), []
    truths = []
    for _ in range(SOME):
        deviations = rng.lognormal(0, 0.4, 32)
        difference = signal * rng.normal(size=32) * np.sqrt(deviations)
        truths.append(np.corrcoef(stats.rankdata([abs(difference), deviations], axis=1))[0, 1])
        features = deviations * rng.normal(size=(120, 32)) + related.positive[:, None] * difference
        value, _, within = channels._moments(features, related.positive, resampler)
        found.append(resampler.interval(channels._spearman(abs(value), within), -1, 1))
    covers(found, np.array(truths))


@pytest.mark.parametrize("noise", [0.2, 0.8])
def test_retention_and_the_replications_figures(rng, covers, noise):
    cosines = np.linspace(0.1, 0.95, 18)
    shares = cosines + 0.12 * np.cos(np.arange(18) * 2)
    table, resampler = pd.DataFrame({"retained": np.ones(36)}), Resampler.independent(24)
    found = {"retained": [], "slope": [], "r": [], "mean share": [], "random supports": []}
    for _ in range(SOME):
        drawn = shares / 2 + rng.normal(0, 0.1, 18)
        by_prompt = 1 + 0.3 * rng.normal(size=(24, 1))
        sparse = by_prompt * [*shares, *drawn] + noise * rng.normal(size=(24, 36))
        dense = by_prompt + noise * rng.normal(size=(24, 1))
        effects = np.stack(np.broadcast_arrays(sparse, dense), axis=-1)
        law = cosine_law.RetentionResult(table, None, None, effects)
        found["retained"].append(resampler.ratio_interval(*resampler.means(effects[:, 9]).T))
        found["slope"].append(cosine_law._slope(effects[:, :18], cosines))
        found["r"].append(cosine_law._correlation(effects[:, :18], cosines))
        found["mean share"].append(law.estimate(lambda kept: kept[:, :18].mean(1)))
        found["random supports"].append(law.ratio_of_draws([*range(18, 36)], [*range(18)]))
    truths = {
        "retained": shares[9],
        "slope": shares @ cosines / (cosines @ cosines),
        "r": stats.pearsonr(cosines, shares).statistic,
        "mean share": shares.mean(),
        "random supports": 0.5,
    }
    for name, truth in truths.items():
        covers(found[name], truth, name)


def test_few_maps_and_sweeps_of_noise_mark_anything(rng):
    resampler, marked = Resampler.independent(24), []
    parts = [Component("head", layer, head) for layer in range(12) for head in range(12)]
    for _ in range(SOME):
        means = resampler.means(rng.normal(size=(24, 144)) + 0.5 * rng.normal(size=(24, 1)))
        marked.append(component_table(parts, "x", resampler, means, UNKNOWN)["clear"].any())
    assert np.mean(marked) <= 0.07
    views = [
        made_up.sweep(names(30), 24, score=lambda k: rng.normal(size=len(k))) for _ in range(20)
    ]
    assert sum(view.note.startswith("No steering has") for view in views) >= 18


def test_the_best_of_many_probes_of_noise_is_not_named(rng):
    data = sl.Labelled([f"text {n}" for n in range(60)], np.arange(60) % 2)
    results = [made_up.probed(data, rng.normal(size=(60, 16)), k=range(1, 9)) for _ in range(20)]
    assert sum(result.table["clear"].any() for result in results) <= 1
    with pytest.raises(sl.NoEffectError, match="No probe beats chance"):
        results[0].best  # noqa: B018
