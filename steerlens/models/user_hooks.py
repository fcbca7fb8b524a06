"""The hooks that a user has put on a model, as opposed to the libraries' own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch.nn.modules import module as torch_module
from transformer_lens.hook_points import HookPoint

from steerlens.models.adapter import Adapter

_LIBRARIES = ("transformer_lens.", "transformers.", "steerlens.")
_GLOBAL = [f"_global_{way}_{kind}hooks" for way in ("forward", "backward") for kind in ("", "pre_")]
# On a hook point, TransformerLens's other functions are there because the user asked for a cache.
_WIRING = "transformer_lens.model_bridge.component_setup"


def user_hooks(adapter: Adapter) -> list[str]:
    """The name of the module under each of them. Splices count, and attachments do not."""
    with adapter.lock:
        found = [*(name for name, _, _ in _found(adapter)), *adapter.splices]
    return sorted(found + ["every module"] * any(getattr(torch_module, name) for name in _GLOBAL))


@contextmanager
def muted(adapter: Adapter, *, points_only: bool = False) -> Iterator[None]:
    """Keep a trial pass from them, since they may record it or expect other shapes."""
    with adapter.lock:
        found = _found(adapter, points_only)
        saved = [(hooks, key, hooks[key]) for _, hooks, key in found]
        try:
            for hooks, key, _ in saved:
                hooks[key] = _silent
            yield
        finally:
            for hooks, key, hook in saved:
                if key in hooks:
                    hooks[key] = hook


def _silent(*_arguments: object) -> None:
    return None


def _found(
    adapter: Adapter, points_only: bool = False
) -> Iterator[tuple[str, dict[int, Any], int]]:
    for module, name in adapter.modules.items():
        state = vars(module)
        kinds = (
            state["_forward_pre_hooks"],
            state["_forward_hooks"],
            state["_backward_hooks"],
            state["_backward_pre_hooks"],
        )
        if not any(kinds):
            continue
        point = isinstance(module, HookPoint)
        if points_only and not point:
            continue
        handles = [*state["fwd_hooks"], *state["bwd_hooks"]] if point else ()
        given = {handle.hook.id: handle.user_hook for handle in handles}
        for hooks in kinds:
            for key, hook in hooks.items():
                hook = given.get(key, hook)
                home = str(getattr(getattr(hook, "func", hook), "__module__", ""))
                ours = home.startswith(_WIRING if key in given else _LIBRARIES)
                if not (ours or getattr(hook, "attachments", None)):
                    yield str(vars(module).get("name") if point else name), hooks, key
