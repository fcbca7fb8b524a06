"""One interface over TransformerLens's two kinds of model."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any, TypeAlias

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformer_lens.hook_points import HookPoint

from steerlens.errors import InputError, ModelError, check_count

Model: TypeAlias = Any  # TransformerLens's model classes share no base but nn.Module.
Resid = Float[Tensor, "batch pos d_model"]
Tokens = Int[Tensor, "batch pos"]
Mask = Int[Tensor, "batch past_and_pos"]
Logits = Float[Tensor, "batch kept d_vocab"]
Observer = Callable[[Tokens | None, Mask | None, int | None], None]
"""Told of each forward pass: its tokens, its full mask, and the cached length (None: no cache)."""


class _Enough(Exception):
    """Ends a forward pass once it has given what was wanted."""


def short_name(name: str) -> str:
    """Reduce a Hub name, alias or folder to what they share: `openai-community/gpt2` -> `gpt2`."""
    name = re.sub(r"[/\\]snapshots[/\\][0-9a-f]+[/\\]?$", "", name)  # a folder in the Hub's cache
    name = re.split(r"[/\\]|--", name.rstrip("/\\"))[-1].lower()
    return {"openai-gpt": "gpt1", "gpt2-small": "gpt2"}.get(name, name)


class Adapter(ABC):
    """A view of a model. It keeps no state on the model."""

    def __init__(self, model: Model) -> None:
        self.model = model
        self.n_layers: int = model.cfg.n_layers
        self.d_model: int = model.cfg.d_model
        self.n_ctx: int = model.cfg.n_ctx
        parameter = next(model.parameters())
        self.device: torch.device = parameter.device
        self.dtype: torch.dtype = parameter.dtype

    @property
    def name(self) -> str | None:
        """The model's short name, or None for one that was built and never named."""
        name = short_name(self.model.cfg.model_name or "")
        return None if name in ("", "custom", "external") else name

    @property
    def tokenizer(self) -> Any:
        if self.model.tokenizer is None:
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

    @cached_property
    def resid_posts(self) -> list[HookPoint]:
        """Each block's `hook_resid_post`."""
        points = self.model.hook_dict
        names = [f"blocks.{layer}.hook_resid_post" for layer in range(self.n_layers)]
        if missing := [name for name in names if name not in points]:
            raise ModelError(f"This model has no {missing[0]}. Use a decoder-only language model.")
        return [points[name] for name in names]

    def resolve_layer(self, layer: int) -> int:
        """Return a block's index, counting negative ones from the end."""
        try:
            return check_count("layer", layer, -self.n_layers, self.n_layers - 1) % self.n_layers
        except InputError as error:
            raise InputError(f"{error} This model has {self.n_layers} blocks.") from None

    @contextmanager
    def editing(self, edits: Mapping[int, Callable[[Resid], Resid]]) -> Iterator[None]:
        """Pass some blocks' outputs through functions, ahead of any other hook on them."""
        with self._hooked(edits, prepend=True):
            yield

    def residuals(self, tokens: Tokens, mask: Mask, layers: Iterable[int]) -> dict[int, Resid]:
        """Return the output of each of `layers`, running no block past the last of them."""
        wanted, found = set(layers), {}

        def keep(layer: int) -> Callable[[Resid], Resid]:
            def hook(resid: Resid) -> Resid:
                found[layer] = resid
                if found.keys() == wanted:
                    raise _Enough
                return resid

            return hook

        hooks = {layer: keep(layer) for layer in wanted}
        with suppress(_Enough), self._hooked(hooks, prepend=False):
            self.logits(tokens, mask, keep=1)
        return found

    def hidden_from(self, tokens: Tokens, mask: Mask, layer: int, resid: Resid) -> Resid:
        """Return what reaches the unembedding if the output of block `layer` is `resid`."""
        found = []

        def keep(_module: nn.Module, args: tuple[Resid]) -> None:
            found.append(args[0])
            raise _Enough

        with self.model.unembed.register_forward_pre_hook(keep), suppress(_Enough):
            self._run_from(tokens, mask, layer, resid)
        return found[0]

    def _run_from(self, tokens: Tokens, mask: Mask, layer: int, resid: Resid) -> None:
        with self.editing({layer: lambda _: resid}):
            self.logits(tokens, mask, keep=tokens.shape[1])

    @contextmanager
    def _hooked(
        self, hooks: Mapping[int, Callable[[Resid], Resid]], prepend: bool
    ) -> Iterator[None]:
        silent = set(hooks)

        def wrap(layer: int) -> Callable[[nn.Module, object, Resid], Resid]:
            def hook(_point: nn.Module, _inputs: object, resid: Resid) -> Resid:
                silent.discard(layer)
                return hooks[layer](resid)

            return hook

        handles = [
            self.resid_posts[layer].register_forward_hook(wrap(layer), prepend=prepend)
            for layer in hooks
        ]
        try:
            yield
        finally:
            for handle in handles:
                handle.remove()
        if silent:
            raise ModelError(
                f"blocks.{min(silent)}.hook_resid_post never fired, so this model cannot be read "
                "or steered there. Load it with steerlens.load_model, or upgrade TransformerLens."
            )

    @property
    @abstractmethod
    def architecture(self) -> str | None:
        """transformers' `model_type`, such as "gpt2" or "llama"."""

    @abstractmethod
    def modules(self) -> Iterator[nn.Module]:
        """Every module that a forward pass may call."""

    @abstractmethod
    def new_cache(self, batch: int) -> Any:
        """An empty KV cache for `logits`."""

    @abstractmethod
    def logits(self, tokens: Tokens, mask: Mask, *, keep: int, cache: Any = None) -> Logits:
        """Return the logits at the last `keep` positions. `mask` covers the cache too."""

    @abstractmethod
    def observe(self, observer: Observer) -> list[RemovableHandle]:
        """Tell `observer` about every forward pass, those inside `model.generate` included."""
