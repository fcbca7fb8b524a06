"""Which edits apply at each token, as a label, and the taps that carry all of them out at once."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.devices import to_device
from steerlens.models.adapter import Resid, Tap, Taps
from steerlens.sites import Place
from steerlens.steering.edit import Edit, Step
from steerlens.steering.intervention import Intervention
from steerlens.steering.kernels import Labelling, Rows, Shifts
from steerlens.steering.operations import Hold, Span
from steerlens.steering.tokens import ALL, Tokenized

Labels = Int[np.ndarray, " token"]
Unsteered = Callable[[Place, Rows], Rows]
"""What the tokens of a pass have at a place when nothing is steered."""


class Schedule:
    """A label stands for a sequence of edits. Label 0 is none."""

    def __init__(self) -> None:
        self._labels: dict[tuple[Step, ...], int] = {(): 0}
        self._steps: dict[Place, dict[int, list[Step]]] = {}
        self._stages: dict[tuple[Place, torch.device], list[_Stage]] = {}
        self._known: dict[tuple[int, int, int], tuple[Intervention, Labels]] = {}

    def labels(self, steering: Intervention, text: Tokenized, length: int) -> Labels:
        """The label of each of a text's first `length` positions."""
        key = (id(steering), text.prompt_length, length)
        if key in self._known and self._known[key][0] is steering:
            return self._known[key][1]
        acting = [edit for edit in steering.edits if edit.when is None]
        choices = [edit.tokens or ALL for edit in acting]
        masks = {tokens: tokens.chosen(text, length) for tokens in dict.fromkeys(choices)}
        labels = np.zeros(length, np.int64)
        if masks:
            active = np.stack([masks[tokens] for tokens in choices], 1)
            active &= np.arange(length)[:, None] >= [edit.start or 0 for edit in acting]
            changes = np.flatnonzero((active[1:] != active[:-1]).any(1)) + 1
            for start, stop in zip([0, *changes], [*changes, length], strict=True):
                labels[start:stop] = self.label(list(compress(acting, active[start])))
        if steering.counts_only:
            self._known[key] = steering, labels  # Held, so that its id is not used again.
        return labels

    def label(self, edits: Sequence[Edit]) -> int:
        steps = tuple(step for edit in edits for step in edit.steps)
        if (label := self._labels.get(steps)) is None:
            label = self._labels[steps] = len(self._labels)
            for step in steps:
                _append(self._steps.setdefault(step.place, {}).setdefault(label, []), step)
            self._stages.clear()
        return label

    def taps(
        self, labels: Labels, device: torch.device, unsteered: Unsteered | None = None
    ) -> Taps:
        """What to do at each place, to tokens that have these labels when flattened."""
        present = np.unique(labels).tolist()
        places = [
            place for place, steps in self._steps.items() if not steps.keys().isdisjoint(present)
        ]
        if not places:
            return {}
        on_device = to_device(labels, device)
        return {p: partial(self._apply, p, labels, on_device, unsteered) for p in places}

    def tap(self, place: Place, labels: Labels, device: torch.device) -> Tap:
        """What to do at one place."""
        if place not in self._steps:
            return lambda resid: resid
        return partial(self._apply, place, labels, to_device(labels, device), None)

    def held_places(self) -> set[Place]:
        """Where some label needs the unsteered activations."""
        return {
            step.place
            for steps in self._labels
            for step in steps
            if isinstance(step.operation, Hold)
        }

    def shifts(self, place: Place) -> Float[Tensor, "label width"] | None:
        """What each label adds at `place`, provided that this is all that any of them does."""
        if self._steps.keys() != {place}:
            return None
        stages = self._stages_at(place, torch.device("cpu"))
        tables = [stage.shifts for stage in stages if stage.shifts is not None]
        return torch.stack(tables).sum(0) if len(tables) == len(stages) else None

    def _apply(
        self, place: Place, labels: Labels, on_device: Tensor, unsteered: Any, resid: Resid
    ) -> Resid:
        x = resid.reshape(-1, resid.shape[-1])
        if len(x) < len(labels):  # The later tokens have yet to join the pass.
            labels, on_device = labels[: len(x)], on_device[: len(x)]
        tokens = Labelling(on_device.to(resid.device), labels, lambda x: unsteered(place, x))
        for stage in self._stages_at(place, resid.device):
            x = stage(x, tokens)
        return x.view_as(resid)

    def _stages_at(self, place: Place, device: torch.device) -> list["_Stage"]:
        if (place, device) not in self._stages:
            listed = [self._steps[place].get(label, []) for label in range(len(self._labels))]
            with torch.inference_mode(False):  # A later pass may need gradients.
                self._stages[place, device] = [
                    _Stage([steps[n] if n < len(steps) else None for steps in listed], device)
                    for n in range(max(map(len, listed)))
                ]
        return self._stages[place, device]


class _Stage:
    """At most one step for each label."""

    def __init__(self, steps: Sequence[Step | None], device: torch.device) -> None:
        operations = [step and step.operation for step in steps]
        self._kernels = [
            kernel([op if op and op.kernel is kernel else None for op in operations], device)
            for kernel in dict.fromkeys(op.kernel for op in operations if op)
        ]
        keeps = np.array([bool(step and step.keep_norm) for step in steps])
        self._keeps_norm = to_device(keeps[:, None], device) if keeps.any() else None
        ceilings = np.array([step.ceiling if step else np.inf for step in steps], np.float32)
        self._ceilings = to_device(ceilings[:, None], device) if ceilings.min() < np.inf else None

    @property
    def shifts(self) -> Float[Tensor, "label width"] | None:
        kernel, *others = self._kernels
        only_adds = isinstance(kernel, Shifts) and not others and self._keeps_norm is None
        return kernel.table if only_adds else None  # type: ignore[attr-defined]

    def __call__(self, x: Rows, tokens: Labelling) -> Rows:
        edited = x
        for kernel in self._kernels:
            edited = kernel(edited, tokens).to(x.dtype)
        if self._keeps_norm is not None:
            unit = F.normalize(edited.float(), dim=-1, eps=1e-30)
            rescaled = unit * x.float().norm(dim=-1, keepdim=True)
            edited = torch.where(self._keeps_norm.index_select(0, tokens.labels), rescaled, edited)
        if self._ceilings is not None:
            norms = torch.linalg.vector_norm(x.detach().float(), dim=-1, keepdim=True)
            edited = torch.where(norms > self._ceilings.index_select(0, tokens.labels), x, edited)
        return edited.to(x.dtype)


def _append(steps: list[Step], step: Step) -> None:
    """Add a step to those at its place, joined with the last one if the two form a span."""
    alike = steps and (steps[-1].keep_norm, steps[-1].ceiling) == (step.keep_norm, step.ceiling)
    if alike and (span := Span.joining(steps[-1].operation, step.operation)):
        steps[-1] = step._replace(operation=span)
    else:
        steps.append(step)
