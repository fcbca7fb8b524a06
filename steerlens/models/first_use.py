"""Try a model once on a few tokens, so that no result rests on a feature that it lacks."""

from collections.abc import Callable, Iterator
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
from steerlens.models.adapter import Adapter, Model, Resid, TokenIds
from steerlens.models.bridge import BridgeAdapter
from steerlens.models.hooked import HookedAdapter
from steerlens.models.precision import InFloat32, precisely
from steerlens.models.user_hooks import muted
from steerlens.sites import DEFAULT_SITE, Place, Site

WRONG_CACHE = "using one changes its logits"
_REMEDY = "Load it with steerlens.load_model, or upgrade TransformerLens."


@dataclass(frozen=True)
class Abilities:
    """Which shortcuts leave a model's logits unchanged."""

    no_cache: str | None
    """Why the KV cache cannot be used, if it cannot."""
    pads_left: bool
    d_vocab: int
    hooks: frozenset[str]
    """The names of its hook points, which take a bridge long to list."""
    faults: dict[Site, dict[int, str]] = field(default_factory=dict)
    """For each site that has been tried, the blocks at which it does not work, and why."""


_tried: WeakKeyDictionary[Model, Abilities] = WeakKeyDictionary()


def adapt(model: Model) -> Adapter:
    """Return the adapter for `model`, or raise if steering it would give wrong answers."""
    adapter = _adapter_for(model)
    abilities(adapter)
    return adapter


def abilities(adapter: Adapter) -> Abilities:
    """Return what the model can do, trying it the first time."""
    if adapter.model not in _tried:
        # A torch hook on a layer counts as a part of the model here, since it could break it.
        with _trial(adapter, "run this model"), muted(adapter, points_only=True):
            _tried[adapter.model] = _try(adapter)
    return _tried[adapter.model]


def check_place(adapter: Adapter, place: Place) -> None:
    """Raise unless the model has this place, and an edit there does what its name says."""
    if place.hook not in abilities(adapter).hooks:
        adapter.point(place)
    if fault := _fault_at(adapter, place):
        raise ModelError(f"{fault} Choose another site.")


def has_place(adapter: Adapter, place: Place) -> bool:
    """Whether `check_place` would pass."""
    return place.hook in abilities(adapter).hooks and not _fault_at(adapter, place)


def _fault_at(adapter: Adapter, place: Place) -> str | None:
    faults = abilities(adapter).faults
    if place.site not in faults:
        with _trial(adapter, f"edit this model at {place.site}"), muted(adapter):
            faults[place.site] = _faults(adapter, place.site)
    return faults[place.site].get(place.layer)


def trial_tokens(adapter: Adapter, count: int = 4) -> TokenIds:
    """One short row of ordinary token ids."""
    ids = [11, 23, 5, 17, *range(29, 7 * count, 7)][:count]
    return torch.tensor([ids], device=adapter.device) % adapter.model.cfg.d_vocab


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


def same_logits(a: Tensor, b: Tensor) -> bool:
    """Whether two sets of logits give the same distributions, up to their dtype's rounding."""
    tolerance = 0.1 if a.dtype.itemsize < 4 else max(1e-3, 30 * _product_error(a.device))
    a, b = (x.cpu().double() for x in (a, b))
    a, b = (x - x.mean(-1, keepdim=True) for x in (a, b))
    return a.shape == b.shape and bool((a - b).norm() <= tolerance * a.norm())


def agree(adapter: Adapter, both: Callable[[], tuple[Tensor, Tensor]]) -> bool:
    """Whether two ways to compute logits give the same ones. `both` may be called twice."""
    first, second = both()
    if adapter.dtype.itemsize < 4 and not torch.equal(first.cpu(), second.cpu()):
        # Half precision's rounding is as large as a real fault. Some kernels have no float32.
        with suppress(RuntimeError), InFloat32():
            first, second = both()
    return same_logits(first, second)


def nudged(resid: Resid) -> Resid:
    """A change that any layer notices, of the activation's own size."""
    return resid + resid.flip(-1)


def _product_error(device: torch.device) -> float:
    """How far float32 products are from exact, which TF32 and its like raise to about 1e-3."""
    x = torch.arange(128 * 128, dtype=torch.float32).view(128, 128).square().sin()
    exact, on_device = x.double() @ x.double(), x.to(device)
    return float(((on_device @ on_device).cpu() - exact).norm() / exact.norm())


@contextmanager
def _trial(adapter: Adapter, action: str) -> Iterator[None]:
    try:
        with torch.no_grad():
            yield
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, SteerlensError) or out_of_memory(error):
            raise
        versions = " with ".join(f"{n} {version(n)}" for n in ("transformer-lens", "transformers"))
        raise ModelError(
            f"{versions} cannot {action} ({adapter.architecture}): it raises {error!r}. "
            "Upgrade TransformerLens."
        ) from error


def _adapter_for(model: Model) -> Adapter:
    if isinstance(model, HookedRootModule) and hasattr(model, "blocks"):
        return HookedAdapter(model)
    classes = {cls.__name__ for cls in type(model).__mro__}
    if "TransformerBridge" in classes:
        return BridgeAdapter(model)
    if classes & {"PreTrainedModel", "PeftModel"}:
        wrapped = "model.merge_and_unload()" if "PeftModel" in classes else "model"
        raise ModelError(
            f"{type(model).__name__} is a plain transformers model, which has no hook points. "
            "Load it with steerlens.load_model(name), or wrap it:\n"
            "    from transformer_lens.model_bridge import TransformerBridge\n"
            f"    model = TransformerBridge.boot_transformers(name, hf_model={wrapped})"
        )
    raise ModelError(
        f"Expected a TransformerLens model, not {type(model).__name__}. "
        "Load one with steerlens.load_model(name)."
    )


def _try(adapter: Adapter) -> Abilities:
    tokens = trial_tokens(adapter).repeat(2, 1)
    tokens[1, -1] = tokens[0, 0]
    mask = torch.ones_like(tokens)
    plain = adapter.logits(tokens, mask, keep=2)
    if not plain.isfinite().all():
        raise ModelError("This model's logits are NaN or infinite. Load it in float32.")
    for place in map(Place, range(adapter.n_layers)):
        if place.hook not in adapter.points:
            raise ModelError(
                f"This model ({adapter.architecture}) has no {place.hook}. steerlens needs a "
                "decoder-only language model with one stack of blocks and one residual stream."
            )
    if faults := _faults(adapter, DEFAULT_SITE):
        raise ModelError(f"{faults[min(faults)]} {_REMEDY}")
    if not same_logits(plain[0, 0], plain[1, 0]):
        raise ModelError(
            "This model lets a position see later tokens. Use a causal language model, "
            "loaded with steerlens.load_model."
        )
    if isinstance(adapter, BridgeAdapter) and not adapter.departure() and not _faithful(adapter):
        raise ModelError(
            "This TransformerBridge computes other logits than the transformers model inside "
            "it, so every figure would be wrong. Upgrade TransformerLens."
        )
    no_cache, pads_left = _cache_fault(adapter, tokens), _pads_left(adapter, tokens)
    return Abilities(
        no_cache, pads_left, plain.shape[-1], frozenset(adapter.points), {DEFAULT_SITE: {}}
    )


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
    return agree(adapter, lambda: (run(tokens, mask), run(pad(tokens), pad(mask))))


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
    places = [Place(layer, site) for layer in range(adapter.n_layers)]
    places = [place for place in places if place.hook in adapter.points]
    batch = trial_tokens(adapter).repeat(len(places) + 1, 1)
    mask = torch.ones_like(batch)
    shapes = {}

    def nudge(row: int, resid: Resid) -> Resid:
        shapes[places[row]], resid = resid.shape, resid.clone()
        resid[row] = nudged(resid[row])
        return resid

    taps = {place: partial(nudge, row) for row, place in enumerate(places)}
    *changed, plain = adapter.logits(batch, mask, keep=1, taps=taps).cpu()
    faults = {
        place.layer: f"This model ignores changes at {place.hook}, so steering would do nothing."
        for place, logits in zip(places, changed, strict=True)
        if torch.equal(logits, plain)
    }
    if site == "z":
        faults |= {
            place.layer: f"This model's {place.hook} does not hold {adapter.n_heads} heads that "
            f"are {adapter.width(site)} wide together, as its configuration says."
            for place, shape in shapes.items()
            if shape != (*batch.shape, adapter.width(site))
        }
    if site == "resid_mid" and not adapter.post_norm:
        faults |= {
            place.layer: f"This model's {place.hook} is not its residual stream."
            for place in places
            if not _reaches_output(adapter, place)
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
