"""Whether a model takes the fast path: decided from its structure, and confirmed by a trial.

Both are done once, and again only when the model has changed.
"""

import warnings
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

import numpy as np
import torch

from steerlens.engine.packed.attention import Cache, Heads, Scoring, Wave
from steerlens.engine.packed.bridge_network import BridgeNetwork
from steerlens.engine.packed.hooked_network import HookedNetwork
from steerlens.engine.packed.network import Flight, Network, Unfit
from steerlens.engine.packed.tree import Nodes
from steerlens.engine.requests import Read
from steerlens.errors import SteerlensError, SteerlensWarning
from steerlens.models import Adapter, Model
from steerlens.models.adapter import Resid
from steerlens.models.bridge import BridgeAdapter
from steerlens.models.first_use import nudged, same_logits, trial_tokens
from steerlens.models.user_hooks import user_hooks
from steerlens.sites import DEFAULT_SITE, Place, Site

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
    if len(adapter.devices) > 1:
        raise Unfit("it is spread over several devices")
    if departure := adapter.departure():
        raise Unfit(departure)
    state, checked = adapter.state(), _checked.get(adapter.model)
    if checked is None or checked.state != state:
        checked = _checked[adapter.model] = _Checked(state)
    if checked.network is None:
        kind = BridgeNetwork if isinstance(adapter, BridgeAdapter) else HookedNetwork
        checked.network = kind(adapter, frozen=False)
    for place in places:
        checked.network.listen(adapter, place)
    for site in sorted({DEFAULT_SITE, *(place.site for place in places)}):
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
        warnings.warn(message, SteerlensWarning, stacklevel=2)
    return fault


@torch.no_grad()
def _fault(adapter: Adapter, network: Network, place: Place) -> str | None:
    """Run two texts in one row, edited at `place`, and then again from two later blocks."""
    tokens = trial_tokens(adapter, 2 * _TRIAL).view(2, _TRIAL)
    lanes, positions = np.divmod(np.arange(2 * _TRIAL), _TRIAL)
    paths, nodes = np.arange(2 * _TRIAL).reshape(2, _TRIAL), Nodes(0, lanes, positions)
    wave = Wave(Cache(lambda _: 2 * _TRIAL), paths, nodes, adapter.device)
    restarts = {
        Place(block - 1) for block in (adapter.n_layers // 2, adapter.n_layers - 1) if block
    }
    layers: list[int] = []
    shown: dict[Place, list[Resid]] = {each: [] for each in (place, *restarts)}

    def attend(layer: int, q: Heads, k: Heads, v: Heads, scoring: Scoring) -> Heads:
        layers.append(layer)
        network.kv_bytes = max(network.kv_bytes, k[0].nbytes + v[0].nbytes)
        return wave.attend(layer, q, k, v, scoring)

    def watch(where: Place, x: Resid) -> Resid:
        shown[where].append(x.flatten(0, -2).clone())
        return nudged(x) if where == place else x

    taps = {each: partial(watch, each) for each in shown}
    expected = adapter.logits(tokens, torch.ones_like(tokens), keep=_TRIAL, taps=taps).flatten(0, 1)
    flight = partial(
        Flight,
        tokens.flatten(),
        torch.from_numpy(positions).to(tokens.device),
        attend,
        length=_TRIAL,
    )
    outputs = [network.run(flight(taps))]
    if layers != list(range(adapter.n_layers)):
        raise Unfit("not every block has exactly one attention layer")
    outputs += [network.run(flight(taps, each.first_block, shown[each][1])) for each in restarts]
    found = network.logits(torch.cat(outputs)).split(len(expected))  # type: ignore[arg-type]
    if same_logits(*shown[place][:2]) and all(same_logits(expected, logits) for logits in found):
        return None
    return "its layers give other logits on a flat list of tokens than in its forward pass"
