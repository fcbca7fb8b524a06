"""Attach vectors to a model, and take them off again.

The hook points themselves are the only record of what is attached, so `model.reset_hooks()`
can never leave steerlens believing otherwise.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Self

from transformer_lens.hook_points import HookPoint

from steerlens.errors import InputError, ModelError
from steerlens.hooks.edits import Edit, Mode, Positions, Vectors, as_vectors, edits_for
from steerlens.hooks.layout import Layout
from steerlens.models import Adapter, Model, adapt
from steerlens.models.adapter import Resid
from steerlens.vectors import SteeringVector

_serial = count()


class SteeringHook:
    """A TransformerLens hook function that applies one edit."""

    def __init__(
        self, edit: Edit, adapter: Adapter | None, owner: "Attachment | None" = None
    ) -> None:
        self.edit = edit
        self.owner = owner
        self._layout = None if adapter is None or edit.positions == "all" else Layout.of(adapter)

    def __call__(self, resid: Resid, hook: HookPoint) -> Resid:
        if resid.shape[-1] != self.edit.shift.shape[-1]:
            raise ModelError(
                f"This vector has width {self.edit.shift.shape[-1]}, but {hook.name} has "
                f"{resid.shape[-1]}. Extract a vector from this model."
            )
        gate = None if self._layout is None else self._layout.gate(self.edit, resid)
        return self.edit.apply(resid, gate)


class Attachment:
    """Vectors that steer a model. As a context manager, it restores on exit what was there."""

    def __init__(
        self,
        adapter: Adapter,
        name: str,
        vectors: Sequence[SteeringVector],
        mode: Mode,
        positions: Positions,
    ) -> None:
        self.name = name
        self.vectors = tuple(vectors)
        self.mode = mode
        self.edits = edits_for(adapter, vectors, mode, positions)
        self._adapter = adapter
        self._serial = next(_serial)
        self._before = _current(adapter)

    def remove(self) -> None:
        """Stop steering with these vectors. Does nothing if they are no longer attached."""
        _install(self._adapter, [other for other in _current(self._adapter) if other is not self])

    def __enter__(self) -> Self:
        now = _current(self._adapter)
        if self not in now:  # A handle that is entered again must steer again.
            self._before = now
            _install(self._adapter, [*(other for other in now if other.name != self.name), self])
        return self

    def __exit__(self, *_exception: object) -> None:
        _install(self._adapter, self._before)

    def __repr__(self) -> str:
        layers = ", ".join(str(edit.layer) for edit in self.edits)
        return (
            f"Attachment({self.name!r}, blocks [{layers}], mode={self.mode!r}, "
            f"positions={self.edits[0].positions!r})"
        )


def attach(
    model: Model,
    vec: Vectors,
    *,
    strength: float | None = None,
    positions: Positions = "all",
    mode: Mode = "add",
    name: str = "default",
) -> Attachment:
    """Steer `model` from now on, replacing any attachment of the same `name`.

    Args:
        vec: One vector, a list, or a `VectorSet`. Each acts at its own block.
        strength: Rescale each vector to this fraction of its block's mean residual norm.
        positions: "all", "prompt", "response", or token indices; negative ones count back from
            the end of the prompt.
        mode: "add" the vector, "ablate" its direction, or "clamp" that component to the vector.
    """
    return Attachment(adapt(model), name, as_vectors(vec, strength), mode, positions).__enter__()


def detach(model: Model, name: str | None = None) -> None:
    """Remove the attachment called `name`, or all of them. Other hooks stay."""
    adapter = adapt(model)
    now = _current(adapter)
    if now and name is not None and name not in (names := [other.name for other in now]):
        raise InputError(f"Nothing called {name!r} is attached. Choose from {names}.")
    _install(adapter, [other for other in now if name not in (None, other.name)])


def attached(model: Model) -> dict[str, Attachment]:
    """Return what is attached, by name, in the order in which it is applied."""
    return {attachment.name: attachment for attachment in _current(adapt(model))}


def steering_hooks(
    vec: Vectors,
    *,
    strength: float | None = None,
    positions: Positions = "all",
    mode: Mode = "add",
    model: Model | None = None,
) -> list[tuple[str, SteeringHook]]:
    """Return hooks for TransformerLens's `fwd_hooks=`, with the options of `attach`.

    With `model`, the vectors are checked against it. Negative layers and `positions` need it.
    """
    adapter = None if model is None else adapt(model)
    edits = edits_for(adapter, as_vectors(vec, strength), mode, positions)
    if adapter is None and any(edit.layer < 0 or edit.positions != "all" for edit in edits):
        raise InputError(
            "A hook alone sees neither the model's depth nor its padding and cache. "
            "Pass model=model to use a negative layer or positions."
        )
    return [(f"blocks.{edit.layer}.hook_resid_post", SteeringHook(edit, adapter)) for edit in edits]


@contextmanager
def set_aside(adapter: Adapter) -> Iterator[list[Edit]]:
    """Take the attachments off for a while, and yield their edits."""
    before = _current(adapter)
    try:
        _install(adapter, [])
        yield [edit for attachment in before for edit in attachment.edits]
    finally:
        _install(adapter, before)


def _owner(handle: object) -> Attachment | None:
    hook = getattr(handle, "user_hook", None)
    return hook.owner if isinstance(hook, SteeringHook) else None


def _current(adapter: Adapter) -> list[Attachment]:
    owners = {_owner(handle) for point in adapter.resid_posts for handle in point.fwd_hooks}
    return sorted((owner for owner in owners if owner), key=lambda owner: owner._serial)


def _install(adapter: Adapter, attachments: Sequence[Attachment]) -> None:
    """Make `attachments` the only ones on the model."""
    ordered = sorted(attachments, key=lambda attachment: attachment._serial)
    hooks = [SteeringHook(edit, adapter, owner) for owner in ordered for edit in owner.edits]
    for point in adapter.resid_posts:
        for handle in filter(_owner, point.fwd_hooks):
            handle.hook.remove()
        point.fwd_hooks = [handle for handle in point.fwd_hooks if not _owner(handle)]
    # Prepending lets caches and the user's hooks see the steered value, but reverses the order.
    for hook in reversed(hooks):
        adapter.resid_posts[hook.edit.layer].add_hook(hook, prepend=True)
