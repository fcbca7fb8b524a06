"""Whether a model takes the fast path: decided from its structure, and confirmed by a trial.

Both are done once, and again only when the model has changed.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from steerlens.engine.batch import chained
from steerlens.engine.packed.attention import Cache, Heads
from steerlens.engine.packed.hooked_network import HookedNetwork
from steerlens.engine.packed.network import Network, Unfit, Wave
from steerlens.engine.packed.plain_network import PlainNetwork
from steerlens.engine.packed.tree import Nodes
from steerlens.engine.requests import Read
from steerlens.errors import SteerlensError, warn
from steerlens.models import Adapter, Model, abilities, adapt
from steerlens.models.adapter import Resid
from steerlens.models.first_use import agree, nudged, trial_tokens
from steerlens.models.plain import PlainAdapter
from steerlens.models.user_hooks import user_hooks
from steerlens.sites import DEFAULT_SITE, Place, Site
from steerlens.steering import UNSTEERED, Steering, as_intervention

_TRIAL = 8  # tokens


@dataclass
class _Checked:
    """What is known of a model for as long as its state stays the same."""

    state: object
    network: Network | None = None
    faults: dict[Site, str | None] = field(default_factory=dict)
    """For each site that has been tried, what is wrong there."""


_checked: WeakKeyDictionary[Model, _Checked] = WeakKeyDictionary()


def choose_network(
    adapter: Adapter, places: Collection[Place], length: int, read: Read | None = None
) -> Network:
    """The network for taps at `places` in sequences up to `length`. Raises `Unfit` if none is."""
    if (limit := adapter.batch_limit) is not None and length > limit:
        raise Unfit(f"its results depend on the batch past {limit:,} tokens")
    workspace = read and read.workspace
    if workspace and workspace.network and workspace.network.hears(places):
        return workspace.network
    with adapter.lock:
        network = _confirmed(adapter, places)
        if read is None or not (read.gradients or workspace):
            return network
        # Gradients need weights that take none, and a narrow vocabulary needs its own head.
        private = network.twin(adapter)
    if workspace:
        workspace.network = private
        if workspace.vocabulary is not None:
            private.narrow(workspace.vocabulary)
    return private


def _confirmed(adapter: Adapter, places: Collection[Place]) -> Network:
    if hooks := user_hooks(adapter):
        raise Unfit(f"you have a hook on {hooks[0] or 'the model'}")
    if departure := adapter.departure():
        raise Unfit(departure)
    state, checked = adapter.state(), _checked.get(adapter.model)
    if checked is None or checked.state != state:
        checked = _checked[adapter.model] = _Checked(state)
    if checked.network is None:
        kind: Any = PlainNetwork if isinstance(adapter, PlainAdapter) else HookedNetwork
        checked.network = kind(adapter, frozen=False)
    for place in places:
        checked.network.listen(adapter, place)
    for site in dict.fromkeys([DEFAULT_SITE, *(place.site for place in places)]):
        if site not in checked.faults:
            place = min((p for p in places if p.site == site), default=Place(0))
            checked.faults[site] = _tried(adapter, checked.network, place)
        if fault := checked.faults[site]:
            raise Unfit(fault)
    return checked.network


def _tried(adapter: Adapter, network: Network, place: Place) -> str | None:
    try:
        fault = _fault(adapter, network, place)
    except Unfit as reason:
        return str(reason)
    except SteerlensError:
        raise
    except Exception as error:  # An architecture can differ in ways that nobody foresaw.
        fault = f"its layers raise {type(error).__name__} on a flat list of tokens ({error})"
    if fault:
        message = f"This model takes the slower general path, because {fault}."
        warn(message)
    return fault


@torch.no_grad()
def _fault(adapter: Adapter, network: Network, place: Place) -> str | None:
    """Run two texts in one row, edited at `place`, and then again from two later blocks."""
    depth = adapter.n_layers
    restarts = [(block, block) for block in {depth // 2, depth - 1} if block]
    if not agree(adapter, partial(_both_ways, adapter, network, place, [(0, 0), *restarts])):
        return "its layers give other logits on a flat list of tokens than in its forward pass"
    if place.site == DEFAULT_SITE:
        _try_shortcuts(adapter, network)
    return None


def _try_shortcuts(adapter: Adapter, network: Network) -> None:
    joining = partial(_both_ways, adapter, network, Place(0), [(0, adapter.n_layers // 2)])
    with suppress(RuntimeError, ValueError, IndexError):
        network.joins = agree(adapter, joining)
    resid = torch.linspace(-3, 5, 2 * adapter.d_model, device=adapter.device).view(2, -1).sin()
    whole = network.logits(resid.to(adapter.dtype))
    network.direct_head, is_same = True, False
    with suppress(RuntimeError, TypeError):
        is_same = torch.equal(network.logits(resid.to(adapter.dtype)), whole)
    network.direct_head = is_same


def _both_ways(
    adapter: Adapter, network: Network, place: Place, first_blocks: Sequence[tuple[int, int]]
) -> tuple[Tensor, Tensor]:
    """The logits and the activations at `place`: the model's own, and those of each wave.

    A wave is given by the block at which each of the two texts begins.
    """
    tokens, shown = trial_tokens(adapter, 2 * _TRIAL)[0], dict[Place, Resid]()
    slots = np.arange(2 * _TRIAL)
    nodes = Nodes(slots, *np.divmod(slots, _TRIAL))

    def watch(where: Place, x: Resid) -> Resid:
        shown[where] = x.flatten(0, -2).clone()
        return nudged(x) if where == place else x

    def with_place(logits: Tensor) -> Tensor:
        return torch.cat([logits.cpu() / sizes[0], shown[place].cpu() / sizes[1]], 1)

    inputs = {Place(block - 1) for blocks in first_blocks for block in blocks if block}
    taps = {each: partial(watch, each) for each in {place, *inputs}}
    rows = tokens.view(2, _TRIAL)
    logits = adapter.logits(rows, torch.ones_like(rows), keep=_TRIAL, taps=taps).flatten(0, 1)
    sizes = float(logits.float().std().nan_to_num(1)), float(shown[place].float().std())
    own = dict(shown)
    expected, found = with_place(logits), []
    for blocks in first_blocks:
        joins = {Place(b - 1): partial(_joined, own[Place(b - 1)]) for b in blocks if b}
        counts = [_TRIAL * sum(b <= layer for b in blocks) for layer in range(adapter.n_layers)]
        cache = _CountingCache()
        output = network.run(
            Wave.of(tokens, nodes, counts, chained(joins, taps), cache, slots.reshape(2, -1))
        )
        if not any(blocks):
            if cache.layers != list(range(adapter.n_layers)):
                raise Unfit("not every block has exactly one attention layer")
            network.kv_bytes = cache.numbers_a_token * adapter.dtype.itemsize
        else:
            shown[place] = own[place]
        found.append(with_place(network.logits(output)))  # type: ignore[arg-type]
    return expected.repeat(len(found), 1), torch.cat(found)


class _CountingCache(Cache):
    """It notes which blocks attend, and the most that a token's keys and values hold."""

    def __init__(self) -> None:
        super().__init__(lambda _: 2 * _TRIAL + 1)
        self.layers: list[int] = []
        self.numbers_a_token = 0

    def write(self, layer: int, slots: Tensor, keys: Heads, values: Heads) -> tuple[Tensor, Tensor]:
        self.layers.append(layer)
        self.numbers_a_token = max(self.numbers_a_token, keys[0].numel() + values[0].numel())
        return super().write(layer, slots, keys, values)


def _joined(every_token: Resid, x: Resid) -> Resid:
    return torch.cat([x, every_token[None, x.shape[1] :].to(x.device)], 1)


class EnginePath(NamedTuple):
    """Whether steerlens takes its fast path on a model, and why."""

    fast: bool
    reason: str

    def __str__(self) -> str:
        return f"{'fast' if self.fast else 'general'} path: {self.reason}"


def engine_path(model: Model, vec: Steering | None = None) -> EnginePath:
    """Say how steerlens would run this model, steered by `vec`."""
    adapter = adapt(model)
    steering = UNSTEERED if vec is None else as_intervention(vec).fitted_to(adapter)
    return path_for(adapter, steering.places)


def path_for(adapter: Adapter, places: Collection[Place]) -> EnginePath:
    try:
        choose_network(adapter, places, 0)
    except Unfit as reason:
        if uncached := abilities(adapter).no_cache:
            return EnginePath(False, f"{reason}; no KV cache, as {uncached}")
        return EnginePath(False, str(reason))
    return EnginePath(True, "its own layers, on a shared tree of tokens, match its forward pass")
