"""Hooks on TransformerLens's hook points, and on autoencoders that stand in the place of one."""

from collections.abc import Callable, Iterator
from functools import cached_property, partial
from typing import Any

from transformer_lens.hook_points import HookPoint

from steerlens.models.adapter import Adapter, Remove, Resid
from steerlens.sites import Place

_OUTPUT = "hook_sae_output"


class WithPoints(Adapter):
    """What the adapters of TransformerLens's two kinds of model share."""

    @property
    def _full_name(self) -> str | None:
        return self.model.cfg.model_name

    @property
    def _tokenizer(self) -> Any:
        return self.model.tokenizer

    @property
    def lead(self) -> tuple[int, ...]:
        bos = self.tokenizer.bos_token_id
        uses_bos = self.model.cfg.default_prepend_bos and bos is not None and not self.post_norm
        return (bos,) if uses_bos else ()

    @cached_property
    def splices(self) -> list[str]:  # type: ignore[override]
        return [
            name
            for module, name in self.modules.items()
            if not isinstance(module, HookPoint) and name.rpartition(".")[2].startswith("hook_")
        ]

    def anchor(self, place: Place) -> HookPoint | None:
        return self._points.get(place.hook)

    def listen(self, place: Place, hook: Callable[..., Resid], prepend: bool) -> Remove:
        point = self._points[place.hook]
        point.add_hook(hook, prepend=prepend)
        (handle,) = (each for each in point.fwd_hooks if each.user_hook is hook)
        return partial(_remove, point, handle)

    def may_replace(self, place: Place) -> bool:
        return hasattr(type(self.model), "add_sae")

    def listen_at_start(self, hook: Callable[..., Resid]) -> None:
        self._points["hook_embed"].add_hook(hook)

    def listeners(self) -> Iterator[tuple[Any, Remove]]:
        for point in self.modules:
            for handle in vars(point).get("fwd_hooks", ()):
                yield handle.user_hook, partial(_remove, point, handle)

    def _hook_dict(self) -> dict[str, Any]:
        return self.model.hook_dict

    @cached_property
    def _points(self) -> dict[str, HookPoint]:
        """A spliced point's names lead to the autoencoder's output.

        A HookedTransformer drops the point's name. A bridge keeps it, and its aliases lead either
        to the point, which no longer fires, or to the autoencoder itself.
        """
        points = self._hook_dict()
        outputs = {
            name.removesuffix(f".{_OUTPUT}"): point
            for name, point in points.items()
            if name.endswith(f".{_OUTPUT}")
        }
        if not outputs:
            return points
        successors = {points[name]: output for name, output in outputs.items() if name in points}
        live = {
            name: successors.get(point, getattr(point, _OUTPUT, point))
            for name, point in points.items()
        }
        return live | outputs


def _remove(point: HookPoint, handle: Any) -> None:
    """`add_hook` returns no handle to do this with."""
    handle.hook.remove()
    point.fwd_hooks[:] = [other for other in point.fwd_hooks if other is not handle]
