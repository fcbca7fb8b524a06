"""`evaluate`: each pair's exact log-probability margin under many conditions, with no sampling."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING

from steerlens.data import Pairs, check_pairs
from steerlens.data.chat import REQUEST, template_options, templated
from steerlens.data.concepts import neutral_texts
from steerlens.data.texts import Text, as_texts, is_templated
from steerlens.errors import SteerlensWarning, check_count
from steerlens.evaluation.comparing import Comparing
from steerlens.evaluation.controls import Controls
from steerlens.evaluation.evaluate_result import Evaluation
from steerlens.evaluation.planning import as_controls, fitted_all, plan, vectors_of
from steerlens.evaluation.running import Resources, run
from steerlens.files import PathLike
from steerlens.models import Adapter, Model, adapt
from steerlens.steering import Intervention, Mode, Positions
from steerlens.storage.conditions import BASELINE, Condition, Grid, Named, name_interventions

if TYPE_CHECKING:
    from distributed import Client


def evaluate(
    model: Model,
    vectors: Named,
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
    named = name_interventions(vectors, positions, mode, amounts)
    named = fitted_all(adapter, named, pairs.positive)
    first = pairs.texts[0]
    task = Comparing(adapter, pairs, _neutral(adapter, neutral, first))
    task.check(named.values())
    settings, extra = {"seed": check_count("seed", seed, 0)}, as_controls(controls, named, pairs)
    prefixes = extra.prompt_prefixes(vectors_of(named), is_templated(first))
    if prefixes is not None:
        task.add_prefixes(prefixes)
    manifest = plan(adapter, "evaluation", named, strengths, extra, task.keys, prefixes, settings)
    result = run(adapter, task, replace(manifest, facts=task.facts), where, Evaluation)
    if result.caution:
        warnings.warn(result.caution, SteerlensWarning, stacklevel=2)
    return result


def evaluate_as_given(
    adapter: Adapter, named: Mapping[str, Intervention], pairs: Pairs, where: Resources
) -> Evaluation:
    """Only the margins, under fitted interventions that are neither rescaled nor negated."""
    task = Comparing(adapter, pairs, [])
    task.check(named.values())
    manifest = plan(
        adapter, "evaluation", named, None, Controls(kinds=()), task.keys, None, {"seed": 0}
    )
    conditions = (BASELINE, *(Condition(name, None, 1) for name in named))
    manifest = replace(manifest, grids=(Grid(conditions, task.keys),), facts=task.facts)
    return run(adapter, task, manifest, where, Evaluation)


def _neutral(adapter: Adapter, neutral: Iterable[str] | bool, like: Text) -> list[Text]:
    """Beside chat data, plain neutral texts become answers too."""
    if neutral is False:
        return []
    texts = map(Text.of, neutral_texts() if neutral is True else as_texts(neutral, "neutral text"))
    turns, options = [{"role": "user", "content": REQUEST}], template_options(like)
    plain = like.chat is None
    return [t if plain or is_templated(t) else templated(adapter, turns, t, options) for t in texts]
