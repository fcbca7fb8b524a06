"""Learn of each pass that a user runs: from torch's hooks, and from `generate` being called.

A hook on a block gets only a tensor. So for as long as some steering needs more, other hooks note
each pass's tokens, mask, cache and labels. They change nothing, and keep no state of their own.
"""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, finalize, ref

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary
from transformers import Cache

from steerlens.models.adapter import Adapter, Model
from steerlens.models.copies import Observer, named_modules
from steerlens.models.passes import Forward, Mask, Prompts, TokenIds, current, own_pass

IGNORED = -100
"""The label of a position that is not trained on."""


@dataclass
class Generation:
    """One call of a model's own `generate`."""

    model: Model
    by_transformers: bool
    prompt_width: int | None = None
    reorders: bool = False
    mask: Mask | None = None
    latest: Forward | None = None


generation: ContextVar[Generation | None] = ContextVar("generation", default=None)
_embedded: ContextVar[TokenIds | None] = ContextVar("embedded", default=None)
_users: WeakKeyDictionary[Model, WeakSet[Any]] = WeakKeyDictionary()
_behind_cache = WeakIdKeyDictionary()  # the latest pass that wrote to each cache
_entering = WeakIdKeyDictionary()  # the pass in which each tensor's memory entered a block
_lengths = WeakIdKeyDictionary()  # of the texts in each batch that `to_tokens` padded on the right


def watch(adapter: Adapter, user: object) -> None:
    """Watch the model until `user` is dropped, or given to `release`."""
    model, users = adapter.model, _users.setdefault(adapter.model, WeakSet())
    if not users:
        _unwatch(model)  # A deep copy brings its original's hooks.
        _watch(adapter)
    users.add(user)
    finalize(user, _release_if_unused, ref(model))


def release(model: Model, user: object) -> None:
    _users.get(model, WeakSet()).discard(user)
    _release_if_unused(ref(model))


def _release_if_unused(model_ref: "ref[Model]") -> None:
    if (model := model_ref()) is not None and not list(_users.get(model, ())):
        _unwatch(model)


def _watch(adapter: Adapter) -> None:
    model, inner = adapter.model, adapter.inner
    for depth, module in enumerate(adapter.entries):
        _Hook(_open, model, depth).before(module)
        _Hook(_close, model, depth).after(module)
    for layer, block in enumerate(adapter.blocks):
        _Hook(_enter_hooked_block if inner is None else _enter_block, model, layer).before(block)
    if inner is None:
        _Hook(_note_tokens, model, 0).before(model.embed)
        _Hook(_close, model, 0).after(adapter.blocks[-1])
    else:
        _Method(_transformers_generate, model, inner, "generate")
    if hasattr(type(model), "to_tokens"):
        _Method(_lens_generate, model, model, "generate")
        _Method(_lens_stream, model, model, "generate_stream")
        _Method(_to_tokens, model, model, "to_tokens")
        _Method(_to_tokens_and_mask, model, model, "_to_tokens_and_mask")  # in version 4


def _unwatch(model: Model) -> None:
    for module in named_modules(model, vars(model).get("original_model", model)):
        hooks = [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]
        for observer in (*hooks, *vars(module).values()):
            if isinstance(observer, _Hook | _Method):
                observer.remove()


class _Hook(Observer):
    def __init__(self, note: Callable[..., None], model: Model, number: int) -> None:
        self._note, self._model, self._number = note, model, number

    def before(self, module: nn.Module) -> None:
        self._handle = module.register_forward_pre_hook(self, prepend=True, with_kwargs=True)

    def after(self, module: nn.Module) -> None:
        self._handle = module.register_forward_hook(self, always_call=True)

    def remove(self) -> None:
        self._handle.remove()

    def __call__(self, *given: Any) -> None:
        if not own_pass.get():
            self._note(self._model, self._number, *given)


class _Method(Observer):
    """Stands in front of one of `owner`'s methods."""

    def __init__(self, around: Callable[..., Any], model: Model, owner: Any, name: str) -> None:
        self._around, self._model, self._owner, self._name = around, model, owner, name
        if hasattr(owner, name):
            self._replaced, self.__wrapped__ = vars(owner).get(name), getattr(owner, name)
            vars(owner)[name] = self

    def remove(self) -> None:
        del vars(self._owner)[self._name]
        if self._replaced is not None:
            vars(self._owner)[self._name] = self._replaced

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._model, self.__wrapped__, *args, **kwargs)


def _during(call: Generation, work: Callable[[], Any]) -> Any:
    token = generation.set(call)
    try:
        return work()
    finally:
        generation.reset(token)


def _transformers_generate(model: Model, generate: Any, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(("inputs", "generation_config"), args, strict=False)) | kwargs
    names = ("inputs_embeds", "input_ids", "inputs")
    prompt = next((given[name] for name in names if given.get(name) is not None), None)
    inner: Any = getattr(generate, "__self__", model)
    configs = given.get("generation_config"), inner.generation_config
    beams = given.get("num_beams") or next(filter(None, (c and c.num_beams for c in configs)), 1)
    call = Generation(model, True, None if prompt is None else prompt.shape[1], beams > 1)
    call.mask = given.get("attention_mask")  # A static cache's passes get another kind.
    return _during(call, partial(generate, *args, **kwargs))


def _lens_generate(model: Model, generate: Any, *args: Any, **kwargs: Any) -> Any:
    return _during(Generation(model, False), partial(generate, *args, **kwargs))


def _lens_stream(model: Model, generate: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    call, pieces = Generation(model, False), generate(*args, **kwargs)
    while (piece := _during(call, partial(next, pieces, None))) is not None:
        yield piece


def _to_tokens(_model: Model, to_tokens: Any, texts: Any, *args: Any, **kwargs: Any) -> TokenIds:
    """TransformerLens gives a batch that it pads on the right no mask."""
    tokens = to_tokens(texts, *args, **kwargs)
    if not isinstance(texts, str):
        alone = [to_tokens(text, *args, **kwargs)[0] for text in texts]
        if all(torch.equal(ids, row[: len(ids)]) for ids, row in zip(alone, tokens, strict=True)):
            _lengths[tokens] = [len(ids) for ids in alone]
    return tokens


def _to_tokens_and_mask(_model: Model, tokenize: Any, *args: Any, **kwargs: Any) -> Any:
    tokens, mask = tokenize(*args, **kwargs)
    if mask is not None and mask[:, 0].all():
        _lengths[tokens] = mask.sum(1).tolist()
    return tokens, mask


def _open(model: Model, depth: int, module: nn.Module, args: Any, kwargs: Any) -> None:
    """The outermost of a transformers model's modules that is called sees what the user gave."""
    now = current.get()
    if now is not None and now.model() is model and 0 <= now.depth < depth:
        now.depth = depth
        return
    given = dict(zip(_parameters(type(module).forward), args, strict=False)) | kwargs
    tokens, mask, labels = (given.get(name) for name in ("input_ids", "attention_mask", "labels"))
    inputs = given.get("inputs_embeds") if tokens is None else tokens
    if inputs is None:  # The model itself will object.
        return
    kv_cache = next((value for value in given.values() if isinstance(value, Cache)), None)
    now = _begin(model, inputs, tokens, mask, kv_cache, partial(_cached_length, kv_cache))
    now.depth = now.opened_by = depth
    if now.generating or kv_cache is not None or given.get("use_cache"):
        now.prompts.alone = False
        return
    now.positions = given.get("position_ids") if mask is None else None
    now.targets = given.get("shift_labels")
    if now.targets is None and labels is not None:
        now.targets = F.pad(labels[:, 1:], (0, 1), value=IGNORED)
    if now.targets is None:
        now.doubt = _doubt(model, module, mask)


def _doubt(model: Model, module: nn.Module, mask: Mask | None) -> str | None:
    """A pass is all prompt, unless it looks like one that has the response in it too."""
    if module.training and torch.is_grad_enabled() and not hasattr(model, "cfg"):
        return (
            "this training pass has no labels. Give labels= to the model that was attached to, "
            "or call model.eval()"
        )
    if mask is None and not torch.is_grad_enabled() and "lm_eval.models.huggingface" in sys.modules:
        return (
            "lm-evaluation-harness does not say. Use steerlens.harness.SteeredLM, or give your "
            "own passes an attention_mask"
        )
    return None


def _close(model: Model, depth: int, _module: nn.Module, _args: Any, output: Any) -> None:
    now = current.get()
    if now is None or now.model() is not model or now.opened_by != depth:
        return
    for made in output.values() if isinstance(output, dict) else ():
        if isinstance(made, Cache):
            _behind_cache[made] = now
    current.set(None)


def _enter_block(model: Model, _layer: int, block: nn.Module, args: Any, kwargs: Any) -> None:
    """Gradient checkpointing runs a block again on the same memory, long after its pass."""
    now = current.get()
    is_again = now is None or now.model() is not model or now.depth < 0
    if not (is_again or block.training):
        return
    memory = (args[0] if args else kwargs["hidden_states"]).untyped_storage()
    if is_again:
        current.set(_entering.get(memory))
    else:
        _entering[memory] = replace(now, depth=-1, opened_by=-1)  # type: ignore[type-var]


def _note_tokens(_model: Model, _number: int, _embed: nn.Module, args: Any, _kwargs: Any) -> None:
    _embedded.set(args[0])


def _enter_hooked_block(
    model: Model, layer: int, _block: nn.Module, args: Any, kwargs: Any
) -> None:
    """A HookedTransformer's own hooks are bypassed, but each block gets the mask and its cache."""
    now, resid, tokens = current.get(), args[0], _embedded.get()
    if now is None or now.model() is not model or now.depth >= layer:
        _embedded.set(None)
        if tokens is not None and tokens.shape[1] >= resid.shape[1] and len(tokens) == len(resid):
            tokens = tokens if tokens.shape[1] == resid.shape[1] else tokens[:, -resid.shape[1] :]
        else:
            tokens = None
        entry: Any = kwargs.get("past_kv_cache_entry")
        cached = 0 if entry is None else entry.past_keys.shape[1]
        now = _begin(model, resid, tokens, kwargs.get("attention_mask"), entry, lambda: cached)
    now.depth = layer


def _begin(
    model: Model,
    inputs: Tensor,
    tokens: TokenIds | None,
    mask: Any,
    kv_cache: Any,
    cached_length: Callable[[], int | None],
) -> Forward:
    """Work out where a pass stands, and make it the current one."""
    call, (batch, width), fault = generation.get(), inputs.shape[:2], None
    call = call if call is not None and call.model is model else None
    earlier = call.latest if call else None if kv_cache is None else _behind_cache.get(kv_cache)
    is_flat = isinstance(mask, Tensor) and mask.ndim == 2
    if call and earlier:
        length = earlier.mask.shape[1] + 1
        if call.by_transformers and is_flat and mask.shape[1] > width:
            length = mask.shape[1]
        elif len(earlier.mask) != batch or width not in (1, length):
            fault = "This way of generating does not add one token a pass. Use steerlens.generate."
        mask = F.pad(earlier.prompts.mask, (0, length - earlier.prompts.mask.shape[1]), value=1)
    elif not is_flat:
        if mask is not None and call is None:
            fault = "positions= needs a [batch, pos] attention mask. Pass one."
        if (cached := cached_length()) is None and call is None:
            fault = "This model's cache does not count tokens. Use steerlens.generate."
        mask = call.mask if call and call.mask is not None else None
        if mask is None:
            mask = _unmasked(inputs, tokens, cached or 0)
        mask = mask.repeat_interleave(batch // len(mask), 0)
    if earlier is not None and not call and mask.shape[1] == width:  # The cache was emptied.
        earlier = None
    prompts = earlier.prompts if earlier else Prompts(mask, alone=not call and kv_cache is None)
    if call and not earlier and call.prompt_width is not None:
        prompts.mask = mask[:, : call.prompt_width]
        if call.prompt_width > mask.shape[1]:
            fault = (
                "Positions cannot be followed in a prompt that is cut up. Use steerlens.generate."
            )
    seen = None if call and call.reorders and earlier else _history(earlier, tokens, mask)
    now = Forward(ref(model), prompts, mask, seen, generating=call is not None, fault=fault)
    if call:
        call.latest = now
    elif kv_cache is not None:
        _behind_cache[kv_cache] = now
    current.set(now)
    return now


def _unmasked(inputs: Tensor, tokens: TokenIds | None, cached: int) -> Mask:
    """Every token is real, unless TransformerLens itself has padded the texts."""
    batch, width = inputs.shape[:2]
    columns = torch.arange(cached + width, device=inputs.device)
    lengths = None if tokens is None or cached else _lengths.get(tokens)
    return (columns < columns.new_tensor(lengths or [cached + width] * batch)[:, None]).long()


def _history(earlier: Forward | None, latest: TokenIds | None, mask: Mask) -> TokenIds | None:
    if latest is None or (cached := mask.shape[1] - latest.shape[1]) == 0:
        return latest
    if earlier is None or earlier.tokens is None or not 0 < cached <= earlier.tokens.shape[1]:
        return None
    return torch.cat([earlier.tokens[:, :cached], latest], 1) if len(latest) == len(mask) else None


def _cached_length(kv_cache: Cache | None) -> int | None:
    try:
        return 0 if kv_cache is None else int(kv_cache.get_seq_length())
    except ValueError:  # as a recurrent model's does
        return None


@cache
def _parameters(forward: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(forward).parameters)[1:]
