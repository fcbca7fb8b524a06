"""Steering as hooks on the model, for the passes that users run themselves.

The hooks themselves are the only record of what is attached, so `model.reset_hooks()` can never
leave steerlens believing otherwise, and a deep copy of the model has its own.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import count
from operator import is_not
from typing import Any, NamedTuple, Self

import numpy as np
from jaxtyping import Int

from steerlens.errors import InputError, ModelError
from steerlens.models import Adapter, Model, adapt
from steerlens.models.adapter import Remove, Resid, tapped
from steerlens.models.copies import Observer
from steerlens.models.own_generate import mend_generate
from steerlens.models.passes import Forward, current, own_pass
from steerlens.models.user_hooks import muted
from steerlens.models.watching import IGNORED, release, watch
from steerlens.sites import Place
from steerlens.steering.alarms import NEVER, Alarm, chosen
from steerlens.steering.intervention import Intervention, gated
from steerlens.steering.schedule import Labels, Schedule
from steerlens.steering.tokens import ALL, Tokenized

_AHEAD = 128  # While generating, this many positions are labelled at once.
_serial = count()


class SteeringHook:
    """Applies what `steerer` does at one place. `attachments` put it on the model, if any did."""

    def __init__(self, steerer: "Steerer", place: Place, attachments: Sequence[Any]) -> None:
        self.steerer, self.place, self.attachments = steerer, place, attachments
        self.mend: object = None

    def __call__(self, resid: Resid, hook: object = None) -> Resid:
        if self.attachments and own_pass.get():
            return resid
        return tapped(self.place, lambda x: self.steerer.steer(x, self.place), resid)


class _Span(NamedTuple):
    """One text of a batch."""

    row: int
    columns: Int[np.ndarray, " position"]
    prompt_length: int


class Steerer:
    """Works out, from inside a forward pass, which edits apply at each of its tokens."""

    def __init__(self, steering: Intervention, adapter: Adapter | None) -> None:
        self._steering, self._schedule = steering, Schedule()
        self._everywhere = all(edit.tokens == ALL and not edit.when for edit in steering.edits)
        if adapter is None and (not self._everywhere or any(p.layer < 0 for p in steering.places)):
            raise InputError(
                "A hook alone sees neither the model's depth nor its padding and cache. Pass "
                "model=model to use a negative layer, positions or when, or to ablate."
            )
        if adapter is not None and not self._everywhere:
            watch(adapter, self)
        self._alarm = alarm = steering.alarm
        self.places = sorted({*steering.places, *([alarm.vector.place] if alarm else ())})
        if alarm:
            _check_heard_in_time(alarm, steering)
        self._label = self._schedule.label(steering.edits) if self._everywhere else 0
        self._widths = {
            place: vector.d_model
            for edit in steering.edits
            for vector in edit.operation.vectors
            for place in edit.places
        }

    def steer(self, resid: Resid, place: Place) -> Resid:
        if resid.shape[-1] != self._widths.get(place, resid.shape[-1]):
            raise ModelError(
                f"This vector has width {self._widths[place]}, but {place.hook} has "
                f"{resid.shape[-1]}. Extract a vector from this model."
            )
        count = resid.shape[:-1].numel()
        if self._everywhere:
            return self._schedule.tap(place, np.full(count, self._label), resid.device)(resid)
        if (now := current.get()) is None or now.fault:
            unseen = (
                "This block ran outside a pass of the model, so its tokens are unknown. Call the "
                'model itself, without offloading its activations, or use positions="all".'
            )
            raise ModelError(unseen if now is None else now.fault)
        if self._alarm and place == self._alarm.vector.place and self._fires(now, resid):
            now.notes.pop(self, None)
        if self not in now.notes:  # Every place of one pass has the same labels.
            labels = self._labels(now)[:, -(count // len(now.mask)) :].flatten()
            now.notes[self] = self._schedule.taps(labels, resid.device)
        tap = now.notes[self].get(place)
        return resid if tap is None else tap(resid)

    def _fires(self, now: Forward, resid: Resid) -> bool:
        """Hear this pass's tokens, and say whether the alarm has let new edits in."""
        alarm: Alarm = self._alarm  # type: ignore[assignment]
        notes, spans = self._notes(now), list(_spans(now, 0))
        newest = alarm.scores(resid).reshape(len(now.mask), -1)
        cached = now.mask.shape[1] - newest.shape[1]
        notes["scores"] = scores = np.hstack([notes.get("scores", newest)[:, :cached], newest])
        watched, before = np.full((len(spans), scores.shape[1]), np.nan), list(notes["steerings"])
        for number, text in enumerate(self._texts(notes["adapter"], now, spans)):
            row, columns, _ = spans[number]
            own = np.flatnonzero(chosen(alarm.tokens, text, len(columns)))
            watched[number, own] = scores[row, columns[own]]
        for number, position in enumerate(alarm.fired(watched).tolist()):
            if position != NEVER and before[number].alarm:
                notes["steerings"][number] = before[number].admitted({alarm: position})
                notes.pop("labels", None)
        return any(map(is_not, before, notes["steerings"]))

    def _notes(self, now: Forward) -> dict[str, Any]:
        """What is known of this batch of texts, such as the edits that are meant for each."""
        if now.doubt and self._steering.needs_prompt:
            raise ModelError(f"These positions depend on where the prompt ends, and {now.doubt}.")
        if self not in now.prompts.notes:
            adapter = adapt(now.model())
            prompts = [text.ids for text in self._texts(adapter, now, list(_spans(now, 0)))]
            steerings = self._steering.for_each(len(prompts))
            if self._steering.tests:
                with muted(adapter):  # They run once more, unseen by the waiting pass's hooks.
                    steerings = list(gated(adapter, steerings, prompts, [None] * len(prompts)))
            now.prompts.notes[self] = {"adapter": adapter, "steerings": steerings}
        return now.prompts.notes[self]

    def _labels(self, now: Forward) -> Labels:
        notes, length = self._notes(now), now.mask.shape[1]
        ahead = now.generating and self._steering.counts_only
        if not (ahead and "labels" in notes and notes["labels"].shape[1] >= length):
            notes["labels"] = self._label_rows(now, notes, _AHEAD * ahead)
        return notes["labels"][:, :length]

    def _label_rows(self, now: Forward, notes: dict[str, Any], ahead: int) -> Labels:
        spans = list(_spans(now, ahead))
        texts = self._texts(notes["adapter"], now, spans)
        labels = np.zeros((len(now.mask), now.mask.shape[1] + ahead), np.int64)
        for (row, columns, _), text, steering in zip(spans, texts, notes["steerings"], strict=True):
            if now.prompts.alone and now.targets is None:
                steering.check_reached(text, len(columns))
            labels[row, columns] = self._schedule.labels(steering, text, len(columns))
        return labels

    def _texts(self, adapter: Adapter, now: Forward, spans: Sequence[_Span]) -> list[Tokenized]:
        """Blanks stand in for tokens that go unseen."""
        if self._steering.counts_only and not any(edit.when for edit in self._steering.edits):
            return [Tokenized(adapter, (0,) * min(end, len(c)), end) for _, c, end in spans]
        if now.tokens is None:
            raise ModelError(
                "when=, and tokens that are found by their text, need the token ids, which this "
                "way of running the model does not show. Use steerlens.generate."
            )
        tokens, texts = now.tokens.cpu().numpy(), []
        for row, columns, end in spans:
            ids = tuple(tokens[row, columns[columns < tokens.shape[1]]].tolist())
            given = len(ids) if now.targets is not None and not self._steering.tests else end
            texts.append(Tokenized(adapter, ids[:given], end, None, ids[given:]))
        return texts


def _spans(now: Forward, ahead: int) -> Iterator[_Span]:
    """With labels, a prompt ends at the first position that predicts one."""
    real = np.pad(now.mask.cpu().numpy() > 0, ((0, 0), (0, ahead)), constant_values=True)
    prompt_lengths = (now.prompts.mask.cpu().numpy() > 0).sum(1).tolist()
    trained = None if now.targets is None else now.targets.cpu().numpy() != IGNORED
    packed = now.positions is not None and now.positions.ndim == 2
    starts = np.broadcast_to(now.positions.cpu().numpy() == 0, real.shape) if packed else None  # type: ignore[union-attr]
    for row, prompt_length in enumerate(prompt_lengths):
        columns = np.flatnonzero(real[row])
        cuts: Any = [] if starts is None else np.flatnonzero(starts[row, columns][1:]) + 1
        for own in np.split(columns, cuts):
            end = min(prompt_length, len(own))
            if trained is not None:
                end = int(np.append(trained[row, own[:-1]], [False, True]).argmax()) + 1
            yield _Span(row, own, end)


def _check_heard_in_time(alarm: Alarm, steering: Intervention) -> None:
    for edit in steering.edits:
        if edit.when == alarm and any(place.precedes(alarm.vector.place) for place in edit.places):
            raise InputError(
                f"A pass reaches {edit} before the monitor, too early for the token at which "
                "that fires. Steer at the monitor's block or later, or use steerlens.generate."
            )


def hooks_for(
    steering: Intervention, adapter: Adapter | None, attachments: Sequence[Any] = ()
) -> list[SteeringHook]:
    steerer = Steerer(steering, adapter)
    return [SteeringHook(steerer, place, attachments) for place in steerer.places]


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
