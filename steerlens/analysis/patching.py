"""`readers`: which heads and MLPs turn steering into a change of output, by patching."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, Literal

import numpy as np
import pandas as pd

from steerlens.analysis.components import SEEN, ComponentsResult, component_table, doubts_about
from steerlens.data import Pairs, check_pairs
from steerlens.drawing import View
from steerlens.engine.engine import in_order
from steerlens.engine.likelihoods import holding_slopes
from steerlens.engine.pooling import Layers, resolve_places, with_progress
from steerlens.engine.reading import Reading, readings
from steerlens.errors import InputError, ModelError, check_count, warn
from steerlens.evaluation import Evaluation
from steerlens.evaluation.evaluate import evaluate_as_given, fitted_vectors
from steerlens.evaluation.planning import fitted_all
from steerlens.evaluation.running import Resources
from steerlens.files import PathLike
from steerlens.models import Adapter, Model, adapt, has_place
from steerlens.models.first_use import blocks_only_add
from steerlens.models.layers import stream_norms
from steerlens.sites import DEFAULT_SITE, Component, Place
from steerlens.stats.intervals import UNKNOWN, Interval, Resampler, sampled_factors
from steerlens.steering import Intervention, Mode, Positions, Steering, as_intervention
from steerlens.steering.edit import Edit
from steerlens.steering.operations import Hold
from steerlens.steering.tokens import ALL, RESPONSE
from steerlens.storage.conditions import BASELINE_NAME

if TYPE_CHECKING:
    from distributed import Client

_STEERED, _DIRECT = "steered", Component("direct")
_FEW_PARTS, _LARGEST = 200, 20  # By default, past the first number only the second are patched.


@dataclass(frozen=True, repr=False, eq=False)
class ReadersResult(ComponentsResult):
    """`.table` has each part's `effect`: how much of the shift is lost when that part is held.

    The row `direct` is the shift that remains when all are held. `share` is the part of the
    `shift`. Parts act through one another, so the rows need not add up. A row that is not `exact`
    is an estimate from a gradient, whose interval leaves that error out. It is never `clear`.

    Attributes:
        shift: The steered margin less the unsteered one, in nats.
        direct_share: The direct path's part of it. The bounds are NaN if the shift may be zero.
        evaluation: Every pair's margin under every condition.
    """

    shift: Interval
    direct_share: Interval
    evaluation: Evaluation

    _MEASURE, _LABEL = "effect", "effect on the margin (nats)"

    def view(self) -> View:
        said = f"Steering ({self.subject}) shifts the margin by {self.shift:z.3g} nats"
        if str(_DIRECT) in self.table.index:
            direct = Interval(
                *self.table.loc[str(_DIRECT), ["effect", "effect_low", "effect_high"]]
            )
            is_narrow = self.direct_share.high - self.direct_share.low < 1
            part = f"{self.direct_share:z.0%}" if is_narrow else f"{direct:z.3g}"
            said += f", of which {part} goes straight to the output"
        return self._view(f"{said}.", "readers")


def readers(
    model: Model,
    steering: Steering,
    pairs: Pairs,
    *,
    layers: Layers = None,
    exact: int | Literal["all"] | None = None,
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
    batch_size: int | None = None,
    out: PathLike | None = None,
    client: Client | None = None,
) -> ReadersResult:
    """Hold each head and MLP after the edit at its unsteered output, and see the margin change.

    The margin is `evaluate`'s, on held-out pairs. Attachments do not apply. `strength`, `positions`
    and `mode` are as for `attach`, and `out` and `client` as for `evaluate`.

    Args:
        layers: Patch only the parts of these blocks. `[]` leaves the direct path alone to measure.
        exact: A gradient estimates every part, and this many of the largest are patched. By default
            "all" are if there are at most 200, and otherwise 20.
    """
    adapter, where = adapt(model), Resources(batch_size, out, client)
    check_pairs(pairs)
    given = {_STEERED: as_intervention(steering, strength, positions, mode)}
    steered = fitted_all(adapter, given, pairs.positive)[_STEERED]
    holds = _holds(adapter, steered.places, layers)
    parts = [part for part in holds if part != _DIRECT]
    if exact is None:
        exact = "all" if len(parts) <= _FEW_PARTS else _LARGEST
    estimates = pd.DataFrame()
    if exact != "all" and check_count("exact", exact, 0) < len(parts):
        places = {part: holds[part][0].places[0] for part in parts}
        estimates = _estimates(adapter, steered, pairs, places, batch_size)
        estimates = estimates.drop(columns=estimates.mean().abs().nlargest(exact).index)
    patched = {str(part): edits for part, edits in holds.items() if str(part) not in estimates}
    # A hold comes first, so that a part which is itself steered still gets its vector.
    named = {name: Intervention.of(edits) + steered for name, edits in patched.items()}
    evaluation = evaluate_as_given(adapter, {_STEERED: steered} | named, pairs, where)
    result = _result(evaluation, estimates, list(holds), pairs, steered)
    if SEEN in result.cautions:
        warn(SEEN)
    return result


def _estimates(
    adapter: Adapter,
    steering: Intervention,
    pairs: Pairs,
    places: dict[Component, Place],
    batch_size: int | None,
) -> pd.DataFrame:
    """Each part's effect on each pair: (steered − unsteered output) · the margin's gradient."""
    texts = [text.without(pairs.unread_suffix) for text in pairs.texts]
    read = readings(adapter, texts, None, paired=True)
    requests = list(map(Reading.request, read, [*steering.for_each(len(pairs))] * 2))
    slopes = holding_slopes(list(dict.fromkeys(places.values())))
    by_text, effects = in_order(with_progress(adapter, requests, slopes, batch_size)), {}
    for part, place in places.items():
        channels = part.channels(adapter.width(place), adapter.n_heads)
        positive, negative = np.reshape([own[place][channels].sum() for own in by_text], (2, -1))
        effects[str(part)] = positive - negative
    return pd.DataFrame(effects)


def _holds(
    adapter: Adapter, edited: frozenset[Place], layers: Layers
) -> dict[Component, list[Edit]]:
    """For each row of the table, the edits that hold its parts."""
    first = min(edited, key=lambda place: place.order)
    reached = range(first.first_block, adapter.n_layers)
    by_block = {layer: _outputs(adapter, layer) for layer in reached}
    outputs = [place for found in by_block.values() for place in found if first.precedes(place)]
    chosen = _chosen_blocks(adapter, layers, {place.layer for place in outputs})
    holds = {
        part: [_hold(adapter, place, part)]
        for place in outputs
        if place.layer in chosen
        for part in _parts(adapter, place)
    }
    # What passes through a part that has no hook would count as direct.
    whole = all(len(found) == 2 for found in by_block.values())
    if whole and _holds_every_branch(adapter, [*chain(*by_block.values())]):
        holds[_DIRECT] = [_hold(adapter, place, _DIRECT) for place in outputs]
    if not holds:
        raise ModelError(
            f"The blocks of this model ({adapter.architecture}) have no attention or MLP output "
            "to hold. steerlens.trace follows the steering from block to block."
        )
    return holds


def _holds_every_branch(adapter: Adapter, outputs: list[Place]) -> bool:
    """A block that norms the stream itself cannot show that, and none such has a third branch."""
    return (
        not outputs
        or any(stream_norms(adapter, outputs[0].layer))
        or blocks_only_add(adapter, outputs)
    )


def _outputs(adapter: Adapter, layer: int) -> list[Place]:
    """Where a block's attention and its MLP can be held, if it has them."""
    attention = [Place(layer, "z"), Place(layer, "attn_out")]
    found = next(([place] for place in attention if has_place(adapter, place)), [])
    mlp = Place(layer, "mlp_out")
    return [*found, mlp] if has_place(adapter, mlp) else found


def _chosen_blocks(adapter: Adapter, layers: Layers, reached: set[int]) -> set[int]:
    if isinstance(layers, list | tuple) and not layers:
        return set()
    chosen = {place.layer for place in resolve_places(adapter, layers, DEFAULT_SITE)}
    if layers is not None and reached and not chosen & reached:
        raise InputError(
            f"The steering reaches no head or MLP in these layers. Choose from {sorted(reached)}."
        )
    return chosen


def _parts(adapter: Adapter, place: Place) -> Iterator[Component]:
    if place.site == "z":
        yield from (Component("head", place.layer, head) for head in range(adapter.n_heads))
    else:
        yield Component("mlp" if place.site == "mlp_out" else "attention", place.layer)


def _hold(adapter: Adapter, place: Place, part: Component) -> Edit:
    """Hold one head, or everything at the place."""
    width = adapter.width(place)
    held = part.channels(width, adapter.n_heads)
    # What the last block writes reaches only its own position, so the prompt need not run again.
    tokens = RESPONSE if place.layer == adapter.n_layers - 1 else ALL
    return Edit(Hold(held.start, held.stop, width), (place.layer,), (place.site,), tokens)


def _result(
    evaluation: Evaluation,
    estimates: pd.DataFrame,
    parts: list[Component],
    pairs: Pairs,
    steering: Intervention,
) -> ReadersResult:
    margins = evaluation.table.pivot(index="pair", columns="vector", values="margin")
    factors = sampled_factors(pairs.with_template_groups().relations())
    resampler = Resampler(*(labels[margins.index] for labels in factors))
    steered, unsteered = margins[_STEERED], margins[BASELINE_NAME]
    margins = margins.join(estimates.rsub(steered, axis=0))
    effects = [
        margins[str(part)] - unsteered if part == _DIRECT else steered - margins[str(part)]
        for part in parts
    ]
    means, shifts = resampler.means(np.column_stack(effects)), resampler.means(steered - unsteered)
    shift, direct_share = resampler.interval(shifts), UNKNOWN
    if _DIRECT in parts:
        direct_share = resampler.ratio_interval(means[:, parts.index(_DIRECT)], shifts)
    table = component_table(parts, "effect", resampler, means, shift)
    table["exact"] = ~table.index.isin(estimates.columns)
    table["clear"] &= table["exact"]
    doubts = doubts_about(pairs, fitted_vectors(steering), resampler)
    return ReadersResult(table, steering.description, doubts, shift, direct_share, evaluation)
