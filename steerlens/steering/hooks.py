"""An `Intervention` as hook functions, for the passes that users run themselves."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int

from steerlens.errors import InputError, ModelError
from steerlens.models import Adapter, adapt
from steerlens.models.adapter import Resid, tapped
from steerlens.models.passes import Forward, current, own_pass
from steerlens.models.user_hooks import muted
from steerlens.models.watching import IGNORED, watch
from steerlens.sites import Place
from steerlens.steering.intervention import Intervention, gated
from steerlens.steering.schedule import Labels, Schedule
from steerlens.steering.tokens import ALL, Tokenized

_AHEAD = 128  # While generating, this many positions are labelled at once.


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
        if self not in now.notes:  # Every place of one pass has the same labels.
            labels = self._labels(now)[:, -(count // len(now.mask)) :].flatten()
            now.notes[self] = self._schedule.taps(labels, resid.device)
        tap = now.notes[self].get(place)
        return resid if tap is None else tap(resid)

    def _labels(self, now: Forward) -> Labels:
        notes, length = now.prompts.notes.setdefault(self, {}), now.mask.shape[1]
        ahead = now.generating and self._steering.counts_only
        if not (ahead and "labels" in notes and notes["labels"].shape[1] >= length):
            notes["labels"] = self._label_rows(now, notes, _AHEAD * ahead)
        return notes["labels"][:, :length]

    def _label_rows(self, now: Forward, notes: dict[str, Any], ahead: int) -> Labels:
        if now.doubt and self._steering.needs_prompt:
            raise ModelError(f"These positions depend on where the prompt ends, and {now.doubt}.")
        if "adapter" not in notes:
            notes["adapter"] = adapt(now.model())
        adapter, spans = notes["adapter"], list(_spans(now, ahead))
        texts = self._texts(adapter, now, spans)
        if "steerings" not in notes:
            steerings = self._steering.for_each(len(texts))
            if self._steering.tests:
                with muted(
                    adapter
                ):  # The prompts run once more, unseen by the waiting pass's hooks.
                    prompts = [text.ids for text in texts]
                    steerings = list(gated(adapter, steerings, prompts, [None] * len(texts)))
            notes["steerings"] = steerings
        labels = np.zeros((len(now.mask), now.mask.shape[1] + ahead), np.int64)
        for (row, columns, _), text, steering in zip(spans, texts, notes["steerings"], strict=True):
            if now.prompts.alone and now.targets is None:
                steering.check_reached(text, len(columns))
            labels[row, columns] = self._schedule.labels(steering, text, len(columns))
        return labels

    def _texts(self, adapter: Adapter, now: Forward, spans: Sequence[_Span]) -> list[Tokenized]:
        """Blanks stand in for tokens that go unseen."""
        if self._steering.counts_only and not self._steering.tests:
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


def hooks_for(
    steering: Intervention, adapter: Adapter | None, attachments: Sequence[Any] = ()
) -> list[SteeringHook]:
    steerer = Steerer(steering, adapter)
    return [SteeringHook(steerer, place, attachments) for place in sorted(steering.places)]
