"""An `Intervention` as TransformerLens hook functions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from transformer_lens.hook_points import HookPoint

from steerlens.data.tokenizing import Ids
from steerlens.errors import InputError, ModelError
from steerlens.models import Adapter, adapt
from steerlens.models.adapter import Resid, own_pass, tapped
from steerlens.models.call_stack import model_running
from steerlens.models.user_hooks import muted
from steerlens.sites import Place
from steerlens.steering.intervention import Intervention, gated
from steerlens.steering.schedule import Labels, Schedule
from steerlens.steering.tokens import ALL, Tokenized
from steerlens.steering.tracking import Located, locate


class SteeringHook:
    """Applies what `steerer` does at one place. `attachments` put it on the model, if any did."""

    def __init__(self, steerer: "Steerer", place: Place, attachments: Sequence[Any]) -> None:
        self.steerer, self.place, self.attachments = steerer, place, attachments
        self.mend: object = None

    def __call__(self, resid: Resid, hook: HookPoint) -> Resid:
        if self.attachments and own_pass.get():
            return resid
        return tapped(self.place, lambda x: self.steerer.steer(x, self.place, hook), resid)


class Steerer:
    """Works out, from inside a forward pass, which edits apply at each of its tokens."""

    def __init__(self, steering: Intervention, adapter: Adapter | None) -> None:
        self._steering, self._adapter, self._schedule = steering, adapter, Schedule()
        self._everywhere = all(edit.tokens == ALL and not edit.when for edit in steering.edits)
        needs_model = any(edit.tokens not in (None, ALL) or edit.when for edit in steering.edits)
        if adapter is None and (needs_model or any(place.layer < 0 for place in steering.places)):
            raise InputError(
                "A hook alone sees neither the model's depth nor its padding and cache. "
                "Pass model=model to use a negative layer, positions or when."
            )
        self._label = self._schedule.label(steering.edits)
        self._widths = {
            place: vector.d_model
            for edit in steering.edits
            for vector in edit.operation.vectors
            for place in edit.places
        }

    def steer(self, resid: Resid, place: Place, hook: HookPoint) -> Resid:
        if resid.shape[-1] != self._widths.get(place, resid.shape[-1]):
            raise ModelError(
                f"This vector has width {self._widths[place]}, but {hook.name} has "
                f"{resid.shape[-1]}. Extract a vector from this model."
            )
        if self._everywhere:
            labels = np.full(resid.shape[:-1].numel(), self._label)
        else:
            labels = self._labels(resid, place, hook)
        return self._schedule.tap(place, labels, resid.device)(resid)

    def _labels(self, resid: Resid, place: Place, hook: HookPoint) -> Labels:
        if self._adapter is None:  # Only the model can tell whether to spare its first token.
            self._adapter = adapt(model_running(hook))
            self._steering = self._steering.fitted_to(self._adapter)
        now = locate(self._adapter.model, (self, place), place, resid)
        notes = now.prompts.notes.setdefault(self, {})
        if notes.get("mask") != now.mask.shape:  # Every place of one pass has the same labels.
            if "steerings" not in notes:
                notes["steerings"] = self._for_each_prompt(self._adapter, now)
            notes["labels"] = self._label_rows(self._adapter, now, notes["steerings"])
            notes["mask"] = now.mask.shape
        return notes["labels"][:, -resid.shape[1] :].flatten()

    def _for_each_prompt(self, adapter: Adapter, now: Located) -> Sequence[Intervention]:
        steerings = self._steering.for_each(len(now.mask))
        if not self._steering.tests:
            return steerings
        prompts = [prompt for prompt, _ in self._texts(now, needed=True)]
        # The prompts run once more, unseen by the hooks of the pass that is waiting.
        with muted(adapter):
            return gated(adapter, steerings, prompts, [None] * len(prompts))

    def _label_rows(
        self, adapter: Adapter, now: Located, steerings: Sequence[Intervention]
    ) -> np.ndarray:
        texts = self._texts(now, needed=not all(steering.counts_only for steering in steerings))
        real = now.mask.cpu().numpy() > 0
        labels = np.zeros(real.shape, np.int64)
        for row, (steering, (prompt, later)) in enumerate(zip(steerings, texts, strict=True)):
            text, length = Tokenized(adapter, prompt, len(prompt), None, later), real[row].sum()
            if now.prompts.alone:
                steering.check_reached(text, length)
            labels[row, real[row]] = self._schedule.labels(steering, text, length)
        return labels

    @staticmethod
    def _texts(now: Located, needed: bool) -> list[tuple[Ids, Ids]]:
        """Each row's prompt and what follows it. Blanks stand in for tokens that go unseen."""
        lengths = now.prompts.mask.sum(-1).tolist()
        if now.tokens is None:
            if needed:
                raise ModelError(
                    "when=, and tokens that are found by their text, need the token ids, which "
                    "this way of running the model does not show. Use steerlens.generate."
                )
            return [((0,) * length, ()) for length in lengths]
        rows = zip(now.tokens.cpu(), now.mask.cpu().bool(), strict=True)
        whole = [tuple(ids[real].tolist()) for ids, real in rows]
        return [(ids[:length], ids[length:]) for ids, length in zip(whole, lengths, strict=True)]


def hooks_for(
    steering: Intervention, adapter: Adapter | None, attachments: Sequence[Any] = ()
) -> list[SteeringHook]:
    steerer = Steerer(steering, adapter)
    return [SteeringHook(steerer, place, attachments) for place in sorted(steering.places)]
