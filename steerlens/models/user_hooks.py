"""The hooks that a user has put on a model, as opposed to the libraries' own."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from transformer_lens.hook_points import HookPoint

from steerlens.models.adapter import Adapter

_LIBRARIES = ("transformer_lens.", "transformers.", "steerlens.")
# On a hook point, TransformerLens's other functions are there because the user asked for a cache.
_WIRING = "transformer_lens.model_bridge.component_setup"


def user_hooks(adapter: Adapter) -> list[str]:
    """The name of the module under each of them. Splices count, and attachments do not."""
    with adapter.lock:
        return sorted([*(name for name, _, _ in _found(adapter)), *adapter.splices])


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
        if not (module._forward_pre_hooks or module._forward_hooks):
            continue
        point = isinstance(module, HookPoint)
        if points_only and not point:
            continue
        handles = vars(module).get("fwd_hooks", ()) if point else ()
        given = {handle.hook.id: handle.user_hook for handle in handles}
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key, hook in hooks.items():
                hook = given.get(key, hook)
                home = str(getattr(getattr(hook, "func", hook), "__module__", ""))
                ours = home.startswith(_WIRING if key in given else _LIBRARIES)
                if not (ours or getattr(hook, "attachments", None)):
                    yield str(vars(module).get("name") if point else name), hooks, key
