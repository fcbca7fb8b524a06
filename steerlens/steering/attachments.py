"""Attach steering to a model, and take it off again.

The hook points themselves are the only record of what is attached, so `model.reset_hooks()`
can never leave steerlens believing otherwise.
"""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Self

from steerlens.errors import InputError
from steerlens.models import Adapter, Model, adapt
from steerlens.models.adapter import remove_hooks
from steerlens.steering.hooks import SteeringHook, hooks_for
from steerlens.steering.intervention import Intervention, Steering, as_intervention
from steerlens.steering.modes import Mode
from steerlens.steering.positions import Positions

_serial = count()


class Attachment:
    """An intervention that steers a model. As a context manager, it restores what was there."""

    def __init__(self, adapter: Adapter, name: str, intervention: Intervention) -> None:
        self.name, self.intervention = name, intervention.fitted_to(adapter)
        self._adapter, self._serial, self._thread = adapter, next(_serial), threading.get_ident()
        self._replaced: list[Attachment] = []
        self._before: list[list[Attachment]] = []

    def remove(self) -> None:
        """Stop steering with it. Does nothing if it is no longer attached."""
        with self._adapter.lock:
            _install(self._adapter, [own for own in _current(self._adapter) if own is not self])

    def _put_on(self) -> Self:
        with self._adapter.lock:
            now = _current(self._adapter)
            if self not in now:
                self._replaced = [own for own in now if own.name == self.name]
                for own in self._replaced:  # Running a cell again must not build up a chain.
                    own._replaced = []
                _install(self._adapter, [*(own for own in now if own.name != self.name), self])
        return self

    def __enter__(self) -> Self:
        with self._adapter.lock:
            self._put_on()
            others = [own for own in _current(self._adapter) if self._is_mine(own)]
            if not self._before:  # Only the outermost `with` of a handle takes it off.
                others = self._replaced + [own for own in others if own is not self]
            self._before.append(others)
        return self

    def __exit__(self, *_exception: object) -> None:
        with self._adapter.lock:
            # What other threads have attached is theirs to take off.
            theirs = [own for own in _current(self._adapter) if not self._is_mine(own)]
            kept = {own.name: own for own in (*self._before.pop(), *theirs)}
            _install(self._adapter, list(kept.values()))

    def _is_mine(self, other: "Attachment") -> bool:
        return other._thread == self._thread

    def __repr__(self) -> str:
        return f"Attachment({self.name!r}: {self.intervention.description})"


def attach(
    model: Model,
    vec: Steering,
    *,
    strength: float | None = None,
    positions: Positions = "all",
    mode: Mode = "add",
    name: str = "default",
) -> Attachment:
    """Steer `model` from now on, replacing any attachment of the same `name`.

    Args:
        vec: One vector, a list, a `VectorSet` or an `Intervention`.
        strength: Rescale each vector to this fraction of its block's residual norm.
        positions, mode: For plain vectors, as in `Intervention`.
    """
    return Attachment(adapt(model), name, as_intervention(vec, strength, positions, mode))._put_on()


def detach(model: Model, name: str | None = None) -> None:
    """Remove the attachment called `name`, or all of them. Other hooks stay."""
    adapter = adapt(model)
    with adapter.lock:
        now = _current(adapter)
        if now and name is not None and name not in (names := [own.name for own in now]):
            raise InputError(f"Nothing called {name!r} is attached. Choose from {names}.")
        _install(adapter, [own for own in now if name not in (None, own.name)])


def attached(model: Model) -> dict[str, Attachment]:
    """Return what is attached, by name, in the order in which it is applied."""
    return {attachment.name: attachment for attachment in _current(adapt(model))}


def standing(adapter: Adapter) -> Intervention:
    """Everything that is attached, as one intervention, which may have no edits."""
    return Intervention.of(edit for own in _current(adapter) for edit in own.intervention.edits)


@contextmanager
def taken_off(adapter: Adapter) -> Iterator[None]:
    """Remove the attachments for a while, as for pickling the model."""
    with adapter.lock:
        before = _current(adapter)
        try:
            _install(adapter, [])
            yield
        finally:
            _install(adapter, before)


def steering_hooks(
    vec: Steering,
    *,
    strength: float | None = None,
    positions: Positions = "all",
    mode: Mode = "add",
    model: Model | None = None,
) -> list[tuple[str, SteeringHook]]:
    """Return hooks for TransformerLens's `fwd_hooks=`, with the options of `attach`.

    With `model`, the vectors are checked against it. Negative layers, `positions` and `when`
    need it. The model itself is left as it is.
    """
    intervention = as_intervention(vec, strength, positions, mode)
    adapter = None if model is None else adapt(model)
    hooks = hooks_for(intervention if adapter is None else intervention.fitted_to(adapter), adapter)
    return [(hook.place.hook, hook) for hook in hooks]


def _owner(hook: object) -> Attachment | None:
    return hook.attachment if isinstance(hook, SteeringHook) else None


def _current(adapter: Adapter) -> list[Attachment]:
    with adapter.lock:
        handles = (handle for point in adapter.points.values() for handle in point.fwd_hooks)
        owners = {_owner(handle.user_hook) for handle in handles}
    return sorted((owner for owner in owners if owner), key=lambda owner: owner._serial)


def _install(adapter: Adapter, attachments: Sequence[Attachment]) -> None:
    """Make `attachments` the only ones on the model."""
    ordered = sorted(attachments, key=lambda attachment: attachment._serial)
    hooks = [hook for own in ordered for hook in hooks_for(own.intervention, adapter, own)]
    for point in adapter.points.values():
        remove_hooks(point, _owner)
    # Prepending lets caches and the user's hooks see the steered value, but reverses the order.
    for hook in reversed(hooks):
        adapter.point(hook.place).add_hook(hook, prepend=True)
    if hooks:  # so that the model's own `generate` is right for as long as it is steered
        hooks[0].mend = adapter.mend_cache()
