"""Attach steering to a model, and take it off again.

The hooks themselves are the only record of what is attached, so `model.reset_hooks()` can never
leave steerlens believing otherwise, and a deep copy of the model has its own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from itertools import count
from typing import Any, Self

from steerlens.errors import InputError
from steerlens.models import Adapter, Model, adapt
from steerlens.models.adapter import Remove, Resid
from steerlens.models.copies import Observer
from steerlens.models.own_generate import mend_generate
from steerlens.models.passes import own_pass
from steerlens.models.watching import release
from steerlens.steering.hooks import SteeringHook, hooks_for
from steerlens.steering.intervention import Intervention

_serial = count()


class Attachment:
    """An intervention that steers a model. As a context manager, it restores what was there."""

    def __init__(self, model: Model, name: str, intervention: Intervention) -> None:
        self.name, self.intervention = name, intervention
        self._model, self._serial, self._thread = model, next(_serial), threading.get_ident()
        self._replaced: list[Attachment] = []
        self._before: list[list[Attachment]] = []

    def remove(self) -> None:
        """Stop steering with it. Does nothing if it is no longer attached."""
        _change(self._model, lambda now: [other for other in now if other is not self])

    def put_on(self) -> Self:
        def with_it(now: list[Attachment]) -> list[Attachment]:
            if self in now:
                return now
            self._replaced = [other for other in now if other.name == self.name]
            for other in self._replaced:  # Running a cell again must not build up a chain.
                other._replaced = []
            return [*(other for other in now if other.name != self.name), self]

        _change(self._model, with_it)
        return self

    def __enter__(self) -> Self:
        others = [other for other in _current(adapt(self.put_on()._model)) if self._is_mine(other)]
        if not self._before:  # Only the outermost `with` of a handle takes it off.
            others = self._replaced + [other for other in others if other is not self]
        self._before.append(others)
        return self

    def __exit__(self, *_exception: object) -> None:
        def restored(now: list[Attachment]) -> Iterable[Attachment]:
            # What other threads have attached is theirs to take off.
            theirs = [other for other in now if not self._is_mine(other)]
            return {other.name: other for other in (*self._before.pop(), *theirs)}.values()

        _change(self._model, restored)

    def _is_mine(self, other: Attachment) -> bool:
        return other._thread == self._thread

    def __repr__(self) -> str:
        return f"Attachment({self.name!r}: {self.intervention.description})"


def detach(model: Model, name: str | None = None) -> None:
    """Remove the attachment called `name`, or all of them. Other hooks stay."""

    def without(now: list[Attachment]) -> list[Attachment]:
        if now and name is not None and name not in (names := [other.name for other in now]):
            raise InputError(f"Nothing called {name!r} is attached. Choose from {names}.")
        return [other for other in now if name not in (None, other.name)]

    _change(model, without)


def attached(model: Model) -> dict[str, Attachment]:
    """Return what is attached, by name, in the order in which it is applied."""
    return {attachment.name: attachment for attachment in _current(adapt(model))}


def standing(adapter: Adapter) -> Intervention:
    """Everything that is attached, as one intervention, which may have no edits."""
    return _together(_current(adapter))


class _Follower(Observer):
    """Moves attachments when a splice or a new adapter has replaced a module that they are on."""

    def __init__(
        self, adapter: Adapter, hooks: Sequence[SteeringHook], removes: list[Remove]
    ) -> None:
        self.attachments, self._model = hooks[0].attachments, adapter.model
        self._anchors = {hook.place: adapter.anchor(hook.place) for hook in hooks}
        self.stranded = removes
        """How to remove each hook, since one on a module that has gone can no longer be found."""

    def __call__(self, resid: Resid, hook: object = None) -> Resid:
        if not own_pass.get():
            adapter = adapt(self._model)
            if any(adapter.anchor(place) is not old for place, old in self._anchors.items()):
                _change(self._model, lambda _: self.attachments, always=True)
        return resid


def _ours(adapter: Adapter) -> list[tuple[Any, Remove]]:
    found = adapter.listeners()
    return [
        (h, remove)
        for h, remove in found
        if isinstance(h, SteeringHook | _Follower) and h.attachments
    ]


def _current(adapter: Adapter) -> list[Attachment]:
    with adapter.lock:
        owners = {owner for hook, _ in _ours(adapter) for owner in hook.attachments}
    return sorted(owners, key=lambda owner: owner._serial)


def _together(attachments: Sequence[Attachment]) -> Intervention:
    return Intervention.of(edit for each in attachments for edit in each.intervention.edits)


def _change(
    model: Model, change: Callable[[list[Attachment]], Iterable[Attachment]], always: bool = False
) -> None:
    """Make what `change` gives for the attachments the only ones on the model."""
    adapter = adapt(model)
    with adapter.lock:
        now = _current(adapter)
        wanted = sorted(change(now), key=lambda attachment: attachment._serial)
        if wanted == now and not always:
            return
        hooks = hooks_for(_together(wanted), adapter, wanted)
        for hook, remove in _ours(adapter):
            for each in [remove, *getattr(hook, "stranded", ())]:
                each()
            release(model, getattr(hook, "steerer", hook))
        # Prepending lets caches and the user's hooks see the steered value.
        removes = [adapter.listen(hook.place, hook, prepend=True) for hook in hooks]
        if hooks:  # so that the model's own `generate` is right for as long as it is steered
            hooks[0].mend = mend_generate(adapter)
        if any(adapter.may_replace(hook.place) for hook in hooks):
            adapter.listen_at_start(_Follower(adapter, hooks, removes))
