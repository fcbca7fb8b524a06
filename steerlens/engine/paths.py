"""Which path a model takes: decided from its structure, and confirmed against its forward pass."""

import warnings
from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch

from steerlens.engine.attention import causal
from steerlens.engine.bridge_network import BridgeNetwork
from steerlens.engine.hooked_network import HookedNetwork
from steerlens.engine.network import Heads, Network, Run, Scoring, Unfit
from steerlens.errors import SteerlensError, SteerlensWarning
from steerlens.models import Adapter, Model, abilities, adapt
from steerlens.models.adapter import Resid
from steerlens.models.bridge import BridgeAdapter
from steerlens.models.first_use import nudged, same_logits, trial_tokens
from steerlens.models.user_hooks import user_hooks
from steerlens.sites import Place
from steerlens.steering import Steering, as_intervention

_TRIAL = 8  # tokens


class EnginePath(NamedTuple):
    """Whether steerlens takes its fast path on a model, and why."""

    fast: bool
    reason: str

    def __str__(self) -> str:
        return f"{'fast' if self.fast else 'general'} path: {self.reason}"


def engine_path(model: Model, vec: Steering | None = None) -> EnginePath:
    """Say how `generate`, `sweep` and `evaluate` would run this model, steered by `vec`."""
    adapter = adapt(model)
    edits = () if vec is None else as_intervention(vec).fitted_to(adapter).edits
    return choose_network(adapter, [place for edit in edits for place in edit.places], 0)[1]


def choose_network(
    adapter: Adapter, places: Iterable[Place], length: int
) -> tuple[Network | None, EnginePath]:
    """The network for edits at `places` in sequences up to `length`, or None and the reason."""
    try:
        with adapter.lock:
            network = _build(adapter, set(places), length)
    except Unfit as reason:
        uncached = abilities(adapter).no_cache
        return None, EnginePath(
            False, f"{reason}" + f"; no KV cache, as {uncached}" * bool(uncached)
        )
    return network, EnginePath(
        True, "its own layers, on a shared tree of tokens, match its forward pass"
    )


def _build(adapter: Adapter, places: set[Place], length: int) -> Network:
    if hooks := user_hooks(adapter):
        raise Unfit(f"you have a hook on {hooks[0] or 'the model'}")
    if len(adapter.devices) > 1:
        raise Unfit("it is spread over several devices")
    if departure := adapter.departure():
        raise Unfit(departure)
    network = (BridgeNetwork if isinstance(adapter, BridgeAdapter) else HookedNetwork)(adapter)
    if network.longest is not None and length > network.longest:
        raise Unfit(f"its rotary embedding changes past {network.longest:,} tokens")
    inner = {place for place in places if place.site not in ("resid_pre", "resid_post")}
    for place in inner:
        network.listen(place)
    try:
        fault = _fault(
            adapter,
            network,
            {min(p for p in places if p.site == s) for s in {p.site for p in places}},
        )
    except (Unfit, SteerlensError):
        raise
    except Exception as error:  # An architecture can differ in ways that nobody foresaw.
        fault = f"its layers raise {type(error).__name__} on a flat list of tokens ({error})"
    if fault:
        message = f"This model takes the slower general path, because {fault}."
        warnings.warn(message, SteerlensWarning, stacklevel=2)
        raise Unfit(fault)
    return network


@torch.no_grad()
def _fault(adapter: Adapter, network: Network, places: set[Place]) -> str | None:
    """Run two texts in one row, edited at `places`, and then again from half way up."""
    tokens = trial_tokens(adapter, 2 * _TRIAL).view(2, _TRIAL)
    middle, kept, calls = Place(adapter.n_layers // 2 - 1), [], []
    taps = dict.fromkeys(places, nudged)

    def attend(layer: int, q: Heads, k: Heads, v: Heads, scoring: Scoring) -> Heads:
        calls.append(layer)
        network.kv_bytes = max(network.kv_bytes, k[0].nbytes + v[0].nbytes)
        return causal(2, layer, q, k, v, scoring)

    def keep(resid: Resid) -> Resid:
        kept.append(resid[0])
        return nudged(resid) if middle in taps else resid

    positions = torch.arange(_TRIAL, device=tokens.device).repeat(2)
    run = partial(Run, tokens.flatten(), positions, attend)
    outputs = [network.run(run(taps | {middle: keep}))]
    if calls != list(range(adapter.n_layers)):
        raise Unfit("not every block has exactly one attention layer")
    outputs += [network.run(run(taps, middle.first_block, resid)) for resid in kept]
    own = adapter.logits(tokens, torch.ones_like(tokens), keep=_TRIAL, taps=taps).flatten(0, 1)
    if all(
        same_logits(own, logits) for logits in network.logits(torch.cat(outputs)).split(len(own))
    ):
        return None
    return "its layers give other logits on a flat list of tokens than in its forward pass"
