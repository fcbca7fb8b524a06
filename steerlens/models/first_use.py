"""Try a model once on a few tokens, so that no result rests on a feature that it lacks."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from importlib.metadata import version
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from transformer_lens import HookedRootModule

from steerlens.devices import out_of_memory
from steerlens.errors import ModelError, SteerlensError
from steerlens.models.adapter import Adapter, Model, Resid
from steerlens.models.bridge import BridgeAdapter
from steerlens.models.copies import unwrapped
from steerlens.models.hooked import HookedAdapter
from steerlens.models.passes import TokenIds
from steerlens.models.plain import PlainAdapter
from steerlens.models.precision import precisely
from steerlens.models.user_hooks import muted
from steerlens.sites import DEFAULT_SITE, Place, Site

WRONG_CACHE = "using one changes its logits"


@dataclass(frozen=True)
class Abilities:
    """Which shortcuts leave a model's logits unchanged."""

    no_cache: str | None
    """Why the KV cache cannot be used, if it cannot."""
    pads_left: bool
    d_vocab: int
    faults: dict[Site, dict[int, str]] = field(default_factory=dict)
    """For each site that has been tried, the blocks at which it does not work, and why."""


_tried: WeakKeyDictionary[Model, tuple[object, Abilities]] = WeakKeyDictionary()


def adapt(model: Model) -> Adapter:
    """Return the adapter for `model`, or raise if steering it would give wrong answers."""
    adapter = _adapter_for(model)
    if adapter.device.type == "mps" and torch.__version__ < "2.10":
        raise ModelError(
            "On Apple's GPUs, torch before 2.10 gets some products wrong and lacks others. "
            "Upgrade torch, or move the model to the CPU."
        )
    shape = adapter.n_layers, adapter.dtype, [weight.shape for weight in adapter.head.parameters()]
    if model not in _tried or _tried[model][0] != shape:
        # A torch hook on a layer counts as a part of the model here, since it could break it.
        with _trial(adapter, "run this model"), muted(adapter, points_only=True):
            _tried[model] = shape, _try(adapter)
    return adapter


def abilities(adapter: Adapter) -> Abilities:
    return _tried[adapter.model][1]


def check_place(adapter: Adapter, place: Place) -> None:
    """Raise unless the model has this place, and an edit there does what its name says."""
    if fault := _fault_at(adapter, place):
        raise ModelError(f"{fault} Choose another site.")


def has_place(adapter: Adapter, place: Place) -> bool:
    """Whether `check_place` would pass."""
    return not _fault_at(adapter, place)


def _fault_at(adapter: Adapter, place: Place) -> str | None:
    faults = abilities(adapter).faults
    if place.site not in faults:
        with _trial(adapter, f"edit this model at {place.site}"), muted(adapter):
            faults[place.site] = _faults(adapter, place.site)
    return faults[place.site].get(place.layer)


def trial_tokens(adapter: Adapter, count: int = 4) -> TokenIds:
    """One short row of ordinary token ids."""
    ids = [11, 23, 5, 17, *range(29, 7 * count, 7)][:count]
    return torch.tensor([ids], device=adapter.device) % adapter.n_tokens


@torch.no_grad()
def trial_log_probs(adapter: Adapter, length: int) -> tuple[list[float], bool]:
    """A few numbers by which to know the model again, and whether they are in true float32."""
    tokens, keep = trial_tokens(adapter, length), min(length // 2, 8)
    mask = torch.ones_like(tokens)

    def log_probs() -> list[float]:
        # The last token comes from the cache, since some settings show only there.
        cache = None if abilities(adapter).no_cache else adapter.new_cache(1)
        earlier = adapter.logits(tokens[:, :-1], mask[:, :-1], keep=keep - 1, cache=cache)
        last = adapter.logits(
            tokens[:, -1:] if cache is not None else tokens, mask, keep=1, cache=cache
        )
        logits = torch.cat([earlier, last], 1)
        return logits.float().log_softmax(-1)[0, :, :16].flatten().tolist()

    return precisely(log_probs, adapter.dtype, adapter.device)


def same_logits(a: Tensor, b: Tensor, exact: bool = True) -> bool:
    """Whether two sets of logits are alike, up to float32's rounding or half precision's."""
    a, b = (x.cpu().double() for x in (a, b))
    a, b = (x - x.mean(-1, keepdim=True) for x in (a, b))
    return a.shape == b.shape and bool((a - b).norm() <= (1e-3 if exact else 0.1) * a.norm())


def agree(adapter: Adapter, both: Callable[[], tuple[Tensor, Tensor]]) -> bool:
    """Whether two ways to compute logits give the same ones. `both` may be called twice."""
    (first, second), exact = both(), True
    if adapter.rounds and not torch.equal(first.cpu(), second.cpu()):
        # Half precision's rounding is as large as a real fault.
        (first, second), exact = precisely(both, adapter.dtype, adapter.device)
    return same_logits(first, second, exact and not adapter.quantised)


def nudged(resid: Resid) -> Resid:
    """A change that any layer notices, of the activation's own size."""
    return resid + resid.flip(-1)


@contextmanager
def _trial(adapter: Adapter, action: str) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except Exception as error:  # Each architecture fails in its own way.
        if isinstance(error, SteerlensError) or out_of_memory(error):
            raise
        versions = " with ".join(f"{n} {version(n)}" for n in ("transformer-lens", "transformers"))
        raise ModelError(
            f"{versions} cannot {action} ({adapter.architecture}): it raises {error!r}. "
            + _remedy(adapter)
        ) from error


def _remedy(adapter: Adapter) -> str:
    if isinstance(adapter, BridgeAdapter):
        return "Upgrade TransformerLens, or use the plain transformers model without a bridge."
    return (
        "steerlens needs a causal language model with one stack of blocks and one residual stream."
    )


def _adapter_for(model: Model) -> Adapter:
    if isinstance(model, HookedRootModule) and hasattr(model, "blocks"):
        return HookedAdapter(model)
    classes = {cls.__name__ for cls in type(model).__mro__}
    if "TransformerBridge" in classes:
        return BridgeAdapter(model)
    if not classes & {"PreTrainedModel", "PeftModel"}:
        raise ModelError(
            f"Expected a transformers, PEFT or TransformerLens model, not {type(model).__name__}. "
            "Give the model inside it, or load one with steerlens.load_model(name)."
        )
    is_peft = "PeftModel" in classes
    for config in model.peft_config.values() if is_peft else ():
        if config.is_prompt_learning or getattr(config, "alora_invocation_tokens", None):
            raise ModelError(
                "This adapter adds tokens, or switches on at some, so positions cannot be "
                "followed. Use one that only changes weights, such as a LoRA."
            )
    inner = model.get_base_model() if is_peft else model
    if unwrapped(embedding := inner.get_input_embeddings()) is not embedding:
        raise ModelError("This is the model inside a TransformerBridge. Give the bridge itself.")
    if model not in _tried and any(weight.is_meta for weight in inner.parameters()):
        raise ModelError(
            "Some of this model's weights are offloaded, which steerlens cannot run. Load it in "
            "4 or 8 bits, or on more GPUs."
        )
    return PlainAdapter(model, inner)


def _try(adapter: Adapter) -> Abilities:
    tokens = trial_tokens(adapter).repeat(2, 1)
    tokens[1, -1] = tokens[0, 0]
    mask = torch.ones_like(tokens)
    if not (plain := adapter.logits(tokens, mask, keep=2)).isfinite().all():
        raise ModelError("This model's logits are NaN or infinite. Load it in float32.")
    if faults := _faults(adapter, DEFAULT_SITE):
        raise ModelError(f"{faults[min(faults)]} {_remedy(adapter)}")
    if not agree(adapter, lambda: adapter.logits(tokens, mask, keep=2)[:, 0].unbind()):  # type: ignore[arg-type, return-value]
        raise ModelError(
            "This model lets a position see later tokens. Use a causal language model."
        )
    if isinstance(adapter, BridgeAdapter) and not adapter.departure() and not _faithful(adapter):
        raise ModelError(
            "This TransformerBridge computes other logits than the transformers model inside "
            f"it, so every figure would be wrong. {_remedy(adapter)}"
        )
    no_cache, pads_left = _cache_fault(adapter, tokens), _pads_left(adapter, tokens)
    return Abilities(no_cache, pads_left, plain.shape[-1], {DEFAULT_SITE: {}})


def _faithful(adapter: Adapter) -> bool:
    """Whether a bridge gives the logits of the transformers model inside it."""
    tokens = trial_tokens(adapter, min(16, adapter.n_ctx))
    mask, inner = torch.ones_like(tokens), adapter.plain_copy().root

    def both() -> tuple[Tensor, Tensor]:
        with muted(adapter):
            bridged = adapter.logits(tokens, mask, keep=4)
        return bridged, inner(input_ids=tokens, attention_mask=mask).logits[:, -4:]

    return agree(adapter, both)


def _pads_left(adapter: Adapter, tokens: TokenIds) -> bool:
    mask, pad = torch.ones_like(tokens), partial(torch.nn.functional.pad, pad=(2, 0))
    run = partial(adapter.logits, keep=2)
    with suppress(RuntimeError, ValueError, IndexError):
        return agree(adapter, lambda: (run(tokens, mask), run(pad(tokens), pad(mask))))
    return False


def _cache_fault(adapter: Adapter, tokens: TokenIds) -> str | None:
    """Fill a cache with two rows, drop the first, and go on with the second."""
    mask = torch.ones_like(tokens)

    def both() -> tuple[Tensor, Tensor]:
        cache = adapter.new_cache(2)
        adapter.logits(tokens[:, :-1], mask[:, :-1], keep=1, cache=cache)
        adapter.keep_rows(cache, tokens.new_ones(1))
        found = adapter.logits(tokens[1:, -1:], mask[1:], keep=1, cache=cache)
        return adapter.logits(tokens[1:], mask[1:], keep=1), found

    try:
        return None if agree(adapter, both) else WRONG_CACHE
    except Exception as error:  # A model without a KV cache fails here in its own way.
        return f"using one raises {type(error).__name__}"


def _faults(adapter: Adapter, site: Site) -> dict[int, str]:
    """Run one batch, with a row nudged at each block, and a plain row."""
    every = [Place(layer, site) for layer in range(adapter.n_layers)]
    places = [place for place in every if adapter.anchor(place) is not None]
    faults = {place.layer: f"This model has no {place.hook}." for place in {*every} - {*places}}
    batch = trial_tokens(adapter).repeat(len(places) + 1, 1)
    shapes: dict[Place, list[tuple[int, ...]]] = {place: [] for place in places}

    def nudge(row: int, resid: Resid) -> Resid:
        shapes[places[row]].append(tuple(resid.shape))
        by_row = resid.reshape(len(batch), -1, resid.shape[-1]).clone()
        by_row[row] = nudged(by_row[row])
        return by_row.view_as(resid)

    taps = {place: partial(nudge, row) for row, place in enumerate(places)}
    *changed, plain = adapter.logits(batch, torch.ones_like(batch), keep=1, taps=taps).cpu()
    for place, logits in zip(places, changed, strict=True):
        width, heads = adapter.width(place), adapter.n_heads if site == "z" else 1
        if (
            shapes[place] not in ([(*batch.shape, width)], [(batch.numel(), width)])
            or width % heads
        ):
            faults[place.layer] = (
                f"This model's {place.hook} is not {width:,} numbers for each token, once."
            )
        elif torch.equal(logits, plain):
            faults[place.layer] = (
                f"This model ignores changes at {place.hook}, so steering would do nothing."
            )
    if site == "resid_mid" and not adapter.post_norm:
        faults |= {
            place.layer: f"This model's {place.hook} is not its residual stream."
            for place in places
            if place.layer not in faults and not _reaches_output(adapter, place)
        }
    return faults


def _reaches_output(adapter: Adapter, place: Place) -> bool:
    """Whether a large shift at `place` is still there at the block's output."""
    tokens, output = trial_tokens(adapter), Place(place.layer)
    seen: list[Tensor] = []

    def keep(resid: Resid) -> Resid:
        seen.append(resid[0, -1].float())
        return resid

    run = partial(adapter.logits, tokens, torch.ones_like(tokens), keep=1, readers={output: keep})
    run()
    shift = 4 * seen[0].flip(-1)
    run(taps={place: lambda resid: resid + shift.to(resid)})
    before, after = seen
    return not abs(float((after - before) @ shift / (shift @ shift)) - 1) > 0.5


@torch.no_grad()
def blocks_only_add(adapter: Adapter, outputs: Collection[Place]) -> bool:
    """Whether a change passes straight through each block when these of its parts are held."""
    tokens, seen = trial_tokens(adapter).repeat(2, 1), {}
    layers = {place.layer for place in outputs}

    def tap(place: Place, x: Resid) -> Resid:
        plain, other = x.reshape(2, -1, x.shape[-1])
        if place.site != "resid_post":
            other = nudged(plain) if place.site == "resid_pre" else plain
        seen[place] = (other - plain).flatten().float().cpu()
        return torch.stack([plain, other]).view_as(x)

    ends = [Place(layer, site) for layer in layers for site in ("resid_pre", "resid_post")]
    taps = {place: partial(tap, place) for place in (*outputs, *ends)}
    with muted(adapter):
        adapter.logits(tokens, torch.ones_like(tokens), keep=1, taps=taps)
    changes = [(seen[Place(layer, "resid_pre")], seen[Place(layer)]) for layer in layers]
    least = 0.99 if adapter.rounds else 0.99999
    return all(torch.cosine_similarity(*change, dim=0) > least for change in changes)
