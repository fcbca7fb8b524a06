"""One interface over every kind of model: transformers' own, a bridge, or a HookedTransformer."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary, ref

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from steerlens.errors import InputError, ModelError, check_count
from steerlens.models.copies import Copy, has_own_forward, named_modules, state_of
from steerlens.models.passes import Forward, Mask, Prompts, TokenIds, current, own_pass
from steerlens.models.precision import rounds_products
from steerlens.sites import Place

Model: TypeAlias = Any  # Their classes share no base but nn.Module.
Resid = Float[Tensor, "*token d_model"]
Logits = Float[Tensor, "*token d_vocab"]
Tap = Callable[[Resid], Resid]
"""Reads the activation at one place, and returns what the model goes on with."""
Taps = Mapping[Place, Tap]
Remove = Callable[[], object]

_locks: WeakKeyDictionary[Model, "threading.RLock"] = WeakKeyDictionary()


class Enough(Exception):
    """Ends a forward pass once it has given what was wanted."""


def short_name(name: str) -> str:
    """Reduce a Hub name, alias or folder to what they share: `openai-community/gpt2` -> `gpt2`."""
    name = re.sub(r"[/\\]snapshots[/\\][0-9a-f]+[/\\]?$", "", name)  # a folder in the Hub's cache
    name = re.split(r"[/\\]|--", name.rstrip("/\\"))[-1].lower()
    return {"openai-gpt": "gpt1", "gpt2-small": "gpt2"}.get(name, name)


def tapped(place: Place, tap: Tap, resid: Resid) -> Resid:
    """Apply `tap` to what a hook at `place` was given."""
    if place.site == "z" and resid.ndim == 4:  # TransformerLens gives the heads an axis.
        return tap(resid.flatten(2)).reshape(resid.shape)
    if place.site != "resid_mid":
        return tap(resid)
    # The hook here sits on the MLP's input, after the block has set that tensor aside for
    # its skip connection. Only a change in place reaches the residual stream.
    given = resid.clone()
    return resid if (result := tap(given)) is given else resid.copy_(result)


class Adapter(ABC):
    """A view of a model. It keeps no state on the model."""

    n_layers: int
    d_model: int
    n_heads: int
    """Query heads. Those that share keys and values still each have their own output."""
    n_ctx: int
    inner: Any = None
    """The transformers model, if there is one."""
    entries: Sequence[nn.Module] = ()
    """Of the modules through which a user's pass may enter that, the outermost first."""
    splices: Sequence[str] = ()
    """Where another module, such as an autoencoder, stands in for a hook point."""

    def __init__(self, model: Model, embedding: Tensor) -> None:
        self.model, self.device, self.dtype = model, embedding.device, embedding.dtype
        self.n_tokens = len(embedding)
        self.lock = _locks.setdefault(model, threading.RLock())
        """Held while the model's hooks are changed, and while steerlens runs it."""
        self.spellings: dict[tuple[int, ...], str] = {}
        """The text of the tokens that have been spelled so far."""

    @property
    def name(self) -> str | None:
        """The model's short name, or None for one that was built and never named."""
        name = short_name(self._full_name or "")
        return None if name in ("", "custom", "external") else name

    @property
    def has_tokenizer(self) -> bool:
        return self._tokenizer is not None

    @property
    def tokenizer(self) -> Any:
        if self._tokenizer is None:
            raise ModelError("This model has no tokenizer. Set model.tokenizer to work with text.")
        return self._tokenizer

    @property
    def post_norm(self) -> bool:
        """Whether each block ends in a LayerNorm and the model has no final one, as in GPT-1."""
        return self.architecture == "openai-gpt"

    @property
    def quantised(self) -> bool:
        return bool(getattr(self.inner, "is_quantized", False))

    @property
    def rounds(self) -> bool:
        """Whether it computes with less than float32's precision, as things stand."""
        return self.dtype.itemsize < 4 or self.quantised or rounds_products(self.device)

    @property
    def batch_limit(self) -> int | None:
        """Past this length, a text's results depend on how long the others in its batch are."""
        return None

    @cached_property
    def devices(self) -> list[torch.device]:
        """Every device that holds some of the weights."""
        ends = (next(part.parameters(), None) for part in (*self.blocks, self.head))
        return list(dict.fromkeys([self.device, *(w.device for w in ends if w is not None)]))

    def resolve_layer(self, layer: int) -> int:
        """Return a block's index, counting negative ones from the end."""
        try:
            return check_count("layer", layer, -self.n_layers, self.n_layers - 1) % self.n_layers
        except InputError as error:
            raise InputError(f"{error} This model has {self.n_layers} blocks.") from None

    def logits(
        self,
        tokens: TokenIds,
        mask: Mask,
        *,
        keep: int,
        cache: Any = None,
        taps: Taps | None = None,
        readers: Taps | None = None,
        forward: Forward | None = None,
    ) -> Logits:
        """Return the logits at the last `keep` positions, on the tokens' device.

        The pass has the user's own hooks, with `taps` ahead of them and `readers` behind, but no
        attachments and no dropout. `mask` covers the cache too. The user's own steering hooks are
        told of `forward`, and without it take the tokens for whole prompts.
        """

        def trim(_module: nn.Module, args: tuple[Resid]) -> Resid:
            # Not `logits_to_keep`, with which some models skip positions in their last blocks.
            return args[0][:, -keep:] if own_pass.get() else args[0]

        with (
            self._running(forward or Forward(ref(self.model), Prompts(mask), mask, None)),
            self._tapping(taps or {}, prepend=True),
            self._tapping(readers or {}, prepend=False),
            self.head.register_forward_pre_hook(trim),
        ):
            return self._forward(tokens, mask, cache)[:, -keep:].to(tokens.device)

    @contextmanager
    def _running(self, forward: Forward | None = None) -> Iterator[None]:
        with self.lock:
            training = [vars(module) for module in self.modules if module.training]
            token, outer = own_pass.set(True), current.set(forward)
            try:
                for state in training:
                    state["training"] = False
                yield
            finally:
                own_pass.reset(token)
                current.reset(outer)
                for state in training:
                    state["training"] = True

    @contextmanager
    def _tapping(self, taps: Taps, prepend: bool) -> Iterator[None]:
        silent, thread = set(taps), threading.get_ident()

        def apply(place: Place, resid: Resid, hook: object = None) -> Resid:
            if threading.get_ident() != thread:  # The user is running the model too.
                return resid
            silent.discard(place)
            return tapped(place, taps[place], resid)

        with ExitStack() as handles:
            for place in taps:
                handles.callback(self.listen(place, partial(apply, place), prepend))
            yield
        if silent:
            raise ModelError(
                f"{min(silent).hook} never fired, so this model cannot be read or steered there. "
                "Choose another site, or upgrade TransformerLens."
            )

    @cached_property
    def modules(self) -> dict[nn.Module, str]:
        """Every module that a forward pass may call, with its name."""
        return named_modules(self.model)

    def plain_copy(self, frozen: bool = False) -> Copy:
        """The model's own layers around the same weights, with no hook and no bridge."""
        return Copy(self.model, frozen)

    def weights(self) -> dict[str, Tensor]:
        """Every weight, by name."""
        weights = dict(self.plain_copy().root.named_parameters())
        if self.departure():  # The model then has weights beside these.
            weights |= {f"+{name}": weight for name, weight in self.model.named_parameters()}
        return weights

    def state(self) -> list[object]:
        """Equal at two times only if a `plain_copy` from the first still serves at the second."""
        return state_of(self.modules)

    def departure(self) -> str | None:
        """Why `plain_copy` would not compute what the model does, hooks apart."""
        if self.splices:
            return f"a module is spliced in at {self.splices[0]}"
        for module, name in self.modules.items():
            if "forward" in vars(module) and not has_own_forward(module):
                return f"the forward method of {name or 'the model'} has been replaced"
        return None

    @property
    @abstractmethod
    def architecture(self) -> str | None:
        """transformers' `model_type`, such as "gpt2" or "llama"."""

    @property
    @abstractmethod
    def _full_name(self) -> str | None: ...

    @property
    @abstractmethod
    def _tokenizer(self) -> Any: ...

    @property
    @abstractmethod
    def lead(self) -> tuple[int, ...]:
        """The tokens that go before a plain text, such as a BOS."""

    @property
    @abstractmethod
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a generation."""

    @property
    @abstractmethod
    def blocks(self) -> Sequence[nn.Module]: ...

    @property
    @abstractmethod
    def final_norm(self) -> nn.Module | None: ...

    @property
    @abstractmethod
    def head(self) -> Any:
        """The module that gives the logits."""

    @abstractmethod
    def width(self, place: Place) -> int: ...

    @abstractmethod
    def anchor(self, place: Place) -> nn.Module | None:
        """The module on which `listen` would put a hook, if the model has this place."""

    @abstractmethod
    def listen(self, place: Place, hook: Callable[..., Resid], prepend: bool) -> Remove:
        """Have `hook(activations)` called at a place. It must take `hook=` too."""

    @abstractmethod
    def may_replace(self, place: Place) -> bool:
        """Whether users commonly put another module in the place of this `anchor`."""

    @abstractmethod
    def listen_at_start(self, hook: Callable[..., Resid]) -> None:
        """As `listen`, before any block runs."""

    @abstractmethod
    def listeners(self) -> Iterator[tuple[Any, Remove]]:
        """Every hook of that kind that is on the model."""

    @abstractmethod
    def new_cache(self, batch: int) -> Any:
        """An empty KV cache for `logits`."""

    @abstractmethod
    def keep_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        """Drop the other rows from a KV cache."""

    @abstractmethod
    def _forward(self, tokens: TokenIds, mask: Mask, cache: Any) -> Logits: ...
