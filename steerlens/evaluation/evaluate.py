"""`evaluate`: each pair's exact log-probability margin under many conditions, with no sampling."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import replace

from steerlens.data import Pairs, check_pairs
from steerlens.errors import check_count, warn
from steerlens.evaluation.comparing import Comparing
from steerlens.evaluation.controls import Controls
from steerlens.evaluation.evaluate_result import Evaluation
from steerlens.evaluation.methods import Method, with_halves
from steerlens.evaluation.planning import as_controls, fitted_all, plan
from steerlens.evaluation.running import Client, Resources, run
from steerlens.files import PathLike
from steerlens.models import Adapter, Model, adapt
from steerlens.steering import Intervention, Mode, Positions
from steerlens.storage.conditions import BASELINE, Condition, Grid, Named


def evaluate(
    model: Model,
    vectors: Named | Method,
    pairs: Pairs,
    *,
    strengths: float | Iterable[float] | None = None,
    amounts: float | Iterable[float] | None = None,
    controls: bool | Controls = False,
    neutral: Iterable[str] | bool = True,
    positions: Positions | None = None,
    mode: Mode = "add",
    seed: int = 0,
    batch_size: int | None = None,
    out: PathLike | None = None,
    client: Client | None = None,
) -> Evaluation:
    """Measure log p(positive) − log p(negative) for each held-out pair, under each condition.

    The margin is over the tokens after those that both sides begin with. `neutral` is the text on
    which the KL divergence is measured: built-in sentences, your own, or False for none. `seed`
    draws the controls, and the other arguments are as for `sweep`.
    """
    adapter, where = adapt(model), Resources(batch_size, out, client)
    check_pairs(pairs)
    named, halves = with_halves(vectors, positions, mode, amounts)
    named = fitted_all(adapter, named, pairs.positive)
    task = Comparing(adapter, pairs, neutral)
    settings, extra = {"seed": check_count("seed", seed, 0)}, as_controls(controls, named, pairs)
    manifest = plan(adapter, task, named, halves, strengths, extra, settings)
    result = run(adapter, task, manifest, where, Evaluation)
    if result.caution:
        warn(result.caution)
    return result


def evaluate_as_given(
    adapter: Adapter, named: Mapping[str, Intervention], pairs: Pairs, where: Resources
) -> Evaluation:
    """Only the margins, under fitted interventions that are neither rescaled nor negated."""
    task = Comparing(adapter, pairs, False)
    manifest = plan(adapter, task, named, {}, None, Controls(kinds=()), {"seed": 0})
    conditions = (BASELINE, *(Condition(name, None, 1) for name in named))
    manifest = replace(manifest, grids=(Grid(conditions, task.keys),))
    return run(adapter, task, manifest, where, Evaluation)
