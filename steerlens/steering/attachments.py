"""Attach steering to a model, and take it off again.

The hook points themselves are the only record of what is attached, so `model.reset_hooks()`
can never leave steerlens believing otherwise.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count
from typing import Self

from steerlens.errors import InputError
from steerlens.models import Adapter, Model, adapt
from steerlens.models.adapter import Resid, own_pass, remove_hooks
from steerlens.models.own_generate import mend_generate
from steerlens.steering.hooks import SteeringHook, hooks_for
from steerlens.steering.intervention import Intervention

_serial = count()


class Attachment:
    """An intervention that steers a model. As a context manager, it restores what was there."""

    def __init__(self, adapter: Adapter, name: str, intervention: Intervention) -> None:
        self.name, self.intervention = name, intervention
        self._adapter, self._serial, self._thread = adapter, next(_serial), threading.get_ident()
        self._replaced: list[Attachment] = []
        self._before: list[list[Attachment]] = []

    def remove(self) -> None:
        """Stop steering with it. Does nothing if it is no longer attached."""
        with self._adapter.lock:
            _install(
                self._adapter, [other for other in _current(self._adapter) if other is not self]
            )

    def put_on(self) -> Self:
        with self._adapter.lock:
            now = _current(self._adapter)
            if self not in now:
                self._replaced = [other for other in now if other.name == self.name]
                for other in self._replaced:  # Running a cell again must not build up a chain.
                    other._replaced = []
                _install(
                    self._adapter, [*(other for other in now if other.name != self.name), self]
                )
        return self

    def __enter__(self) -> Self:
        with self._adapter.lock:
            self.put_on()
            others = [other for other in _current(self._adapter) if self._is_mine(other)]
            if not self._before:  # Only the outermost `with` of a handle takes it off.
                others = self._replaced + [other for other in others if other is not self]
            self._before.append(others)
        return self

    def __exit__(self, *_exception: object) -> None:
        with self._adapter.lock:
            # What other threads have attached is theirs to take off.
            theirs = [other for other in _current(self._adapter) if not self._is_mine(other)]
            kept = {other.name: other for other in (*self._before.pop(), *theirs)}
            _install(self._adapter, list(kept.values()))

    def _is_mine(self, other: Attachment) -> bool:
        return other._thread == self._thread

    def __repr__(self) -> str:
        return f"Attachment({self.name!r}: {self.intervention.description})"


def detach(model: Model, name: str | None = None) -> None:
    """Remove the attachment called `name`, or all of them. Other hooks stay."""
    adapter = adapt(model)
    with adapter.lock:
        now = _current(adapter)
        if now and name is not None and name not in (names := [other.name for other in now]):
            raise InputError(f"Nothing called {name!r} is attached. Choose from {names}.")
        _install(adapter, [other for other in now if name not in (None, other.name)])


def attached(model: Model) -> dict[str, Attachment]:
    """Return what is attached, by name, in the order in which it is applied."""
    return {attachment.name: attachment for attachment in _current(adapt(model))}


def standing(adapter: Adapter) -> Intervention:
    """Everything that is attached, as one intervention, which may have no edits."""
    return _together(_current(adapter))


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


class _SpliceWatch:
    """Moves attachments to the live hook points, since splicing an autoencoder replaces one."""

    def __init__(self, adapter: Adapter, attachments: Sequence[Attachment]) -> None:
        self.adapter, self.attachments = adapter, attachments
        self._modules = set(adapter.modules)

    def __call__(self, embedded: Resid, hook: object) -> None:
        if own_pass.get():
            return
        with self.adapter.lock:
            if adapt(self.adapter.model).modules.keys() != self._modules:
                _install(self.adapter, self.attachments)


def _owners(hook: object) -> Sequence[Attachment]:
    return hook.attachments if isinstance(hook, SteeringHook | _SpliceWatch) else ()


def _current(adapter: Adapter) -> list[Attachment]:
    with adapter.lock:
        handles = (handle for part in adapter.modules for handle in vars(part).get("fwd_hooks", ()))
        owners = {owner for handle in handles for owner in _owners(handle.user_hook)}
    return sorted(owners, key=lambda owner: owner._serial)


def _together(attachments: Sequence[Attachment]) -> Intervention:
    return Intervention.of(edit for each in attachments for edit in each.intervention.edits)


def _install(adapter: Adapter, attachments: Sequence[Attachment]) -> None:
    """Make `attachments` the only ones on the model."""
    ordered = sorted(attachments, key=lambda attachment: attachment._serial)
    takes_splices = hasattr(type(adapter.model), "add_sae")
    if takes_splices:  # Its hook points may have changed since the adapter listed them.
        adapter = adapt(adapter.model)
    hooks = hooks_for(_together(ordered), adapter, ordered)
    points = list(adapter.points.values())
    if takes_splices:
        for handle in adapter.points["hook_embed"].fwd_hooks:
            if isinstance(handle.user_hook, _SpliceWatch):
                points += handle.user_hook.adapter.points.values()
    for point in points:
        if point.fwd_hooks:
            remove_hooks(point, _owners)
    for hook in hooks:  # Prepending lets caches and the user's hooks see the steered value.
        adapter.point(hook.place).add_hook(hook, prepend=True)
    if hooks:  # so that the model's own `generate` is right for as long as it is steered
        hooks[0].mend = mend_generate(adapter)
    if hooks and takes_splices:
        adapter.points["hook_embed"].add_hook(_SpliceWatch(adapter, ordered))
