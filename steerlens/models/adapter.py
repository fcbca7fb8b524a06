"""One interface over TransformerLens's two kinds of model."""

import re
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cached_property, partial
from operator import is_
from typing import Any, TypeAlias
from weakref import WeakKeyDictionary

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from transformer_lens.hook_points import HookPoint

from steerlens.errors import InputError, ModelError, check_count
from steerlens.models.copies import Copy, named_modules, state_of
from steerlens.models.splices import live_points, spliced
from steerlens.sites import Place, Site

Model: TypeAlias = Any  # TransformerLens's model classes share no base but nn.Module.
Resid = Float[Tensor, "*token d_model"]
TokenIds = Int[Tensor, "batch pos"]
Mask = Int[Tensor, "batch past_and_pos"]
Logits = Float[Tensor, "*token d_vocab"]
Tap = Callable[[Resid], Resid]
"""Reads the activation at one place, and returns what the model goes on with."""
Taps = Mapping[Place, Tap]

own_pass: ContextVar[bool] = ContextVar("own_pass", default=False)
"""Whether steerlens itself is running the model in this thread. Attachments then stand aside."""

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
    # A bridge's hook here sits on the MLP's input, after the block has set that tensor aside for
    # its skip connection. Only a change in place reaches the residual stream.
    given = resid.clone()
    return resid if (result := tap(given)) is given else resid.copy_(result)


def remove_hooks(point: HookPoint, chosen: Callable[[Any], object]) -> None:
    """Take the `chosen` hook functions off a point. `add_hook` returns no handle to do it with."""
    for handle in [found for found in point.fwd_hooks if chosen(found.user_hook)]:
        handle.hook.remove()
        point.fwd_hooks.remove(handle)


class Adapter(ABC):
    """A view of a model. It keeps no state on the model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.n_layers: int = model.cfg.n_layers
        self.d_model: int = model.cfg.d_model
        self.n_heads: int = model.cfg.n_heads
        """Query heads. Those that share keys and values still each have their own output."""
        self.n_ctx: int = model.cfg.n_ctx
        parameter = next(model.parameters())
        self.device: torch.device = parameter.device
        self.dtype: torch.dtype = parameter.dtype
        self.lock = _locks.setdefault(model, threading.RLock())
        """Held while the model's hooks are changed, and while steerlens runs it."""
        self.spellings: dict[tuple[int, ...], str] = {}
        """The text of the tokens that have been spelled so far."""

    @property
    def name(self) -> str | None:
        """The model's short name, or None for one that was built and never named."""
        name = short_name(self.model.cfg.model_name or "")
        return None if name in ("", "custom", "external") else name

    @property
    def has_tokenizer(self) -> bool:
        return self.model.tokenizer is not None

    @property
    def tokenizer(self) -> Any:
        if not self.has_tokenizer:
            raise ModelError("This model has no tokenizer. Give it one to work with text.")
        return self.model.tokenizer

    @property
    def post_norm(self) -> bool:
        """Whether each block ends in a LayerNorm and the model has no final one, as in GPT-1."""
        return self.architecture == "openai-gpt"

    @property
    def stop_ids(self) -> frozenset[int]:
        """The tokens that end a generation."""
        return frozenset({self.tokenizer.eos_token_id} - {None})

    @property
    def final_norm(self) -> nn.Module | None:
        return None if self.post_norm else getattr(self.model, "ln_final", None)

    @property
    def batch_limit(self) -> int | None:
        """Past this length, a text's results depend on how long the others in its batch are."""
        return None

    @cached_property
    def devices(self) -> list[torch.device]:
        """Every device that holds some of the weights."""
        weights = (weight for module in self.modules for weight in module._parameters.values())
        return list(dict.fromkeys([self.device, *(w.device for w in weights if w is not None)]))

    @cached_property
    def points(self) -> dict[str, HookPoint]:
        return live_points(self.model.hook_dict)

    def point(self, place: Place) -> HookPoint:
        if place.hook not in self.points:
            raise ModelError(
                f"This model has no {place.hook}. Choose another site, or use a decoder-only "
                "language model."
            )
        return self.points[place.hook]

    def width(self, site: Site) -> int:
        return self.n_heads * self.model.cfg.d_head if site == "z" else self.d_model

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
    ) -> Logits:
        """Return the logits at the last `keep` positions, on the tokens' device.

        The pass has the user's own hooks, with `taps` ahead of them and `readers` behind, but no
        attachments and no dropout. `mask` covers the cache too.
        """

        def trim(_module: nn.Module, args: tuple[Resid]) -> Resid:
            # Not `logits_to_keep`, with which some models skip positions in their last blocks.
            return args[0][:, -keep:] if own_pass.get() else args[0]

        with (
            self._running(),
            self._tapping(taps or {}, prepend=True),
            self._tapping(readers or {}, prepend=False),
            self.model.unembed.register_forward_pre_hook(trim),
        ):
            return self._forward(tokens, mask, cache)[:, -keep:].to(tokens.device)

    @contextmanager
    def _running(self) -> Iterator[None]:
        with self.lock:
            training = [vars(module) for module in self.modules if module.training]
            token = own_pass.set(True)
            try:
                for state in training:
                    state["training"] = False
                yield
            finally:
                own_pass.reset(token)
                for state in training:
                    state["training"] = True

    @contextmanager
    def _tapping(self, taps: Taps, prepend: bool) -> Iterator[None]:
        silent, thread = set(taps), threading.get_ident()

        def apply(place: Place, resid: Resid, hook: HookPoint) -> Resid:
            if threading.get_ident() != thread:  # The user is running the model too.
                return resid
            silent.discard(place)
            return tapped(place, taps[place], resid)

        with ExitStack() as handles:
            for place in taps:
                hook = partial(apply, place)
                self.point(place).add_hook(hook, prepend=prepend)
                handles.callback(remove_hooks, self.point(place), partial(is_, hook))
            yield
        if silent:
            raise ModelError(
                f"{min(silent).hook} never fired, so this model cannot be read or steered there. "
                "Load it with steerlens.load_model, or upgrade TransformerLens."
            )

    @cached_property
    def modules(self) -> dict[nn.Module, str]:
        """Every module that a forward pass may call, with its name."""
        return named_modules(self.model)

    @cached_property
    def splices(self) -> list[str]:
        """Where another module, such as an autoencoder, stands in for a hook point."""
        return spliced(self.modules)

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
            if "forward" in vars(module) and getattr(module.forward, "__self__", 0) is not module:
                return f"the forward method of {name or 'the model'} has been replaced"
        return None

    @property
    @abstractmethod
    def architecture(self) -> str | None:
        """transformers' `model_type`, such as "gpt2" or "llama"."""

    @abstractmethod
    def new_cache(self, batch: int) -> Any:
        """An empty KV cache for `logits`."""

    @abstractmethod
    def keep_rows(self, cache: Any, rows: Int[Tensor, " row"]) -> None:
        """Drop the other rows from a KV cache."""

    @abstractmethod
    def _forward(self, tokens: TokenIds, mask: Mask, cache: Any) -> Logits: ...
