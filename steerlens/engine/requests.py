"""What the engine is asked, what it answers, and which edits that means at each token."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import numpy as np
import torch
from jaxtyping import Int
from torch import Tensor

from steerlens.data.tokenizing import Ids
from steerlens.models.adapter import Logits, Resid, Taps
from steerlens.sites import Place
from steerlens.steering import Edit, Intervention
from steerlens.steering.positions import is_steered

UNSTEERED = Intervention.of([])

Index = Int[Tensor, " row"]
Choose = Callable[[Sequence[int], Logits, Index], Index]
"""Given some requests, logits, and the row of the logits for each, returns their next tokens."""


@dataclass(frozen=True)
class Request:
    """A prompt to continue under an intervention that is fitted to the model."""

    prompt: Ids
    steering: Intervention = UNSTEERED
    key: int = 0
    """Its `noise_key`, if the continuation is to be sampled."""
    continuation: Ids = ()
    """The continuation, if that is given and its likelihood is wanted."""

    @property
    def given(self) -> Ids:
        """The tokens that are known before anything runs. Nothing reads the very last one."""
        return self.prompt + self.continuation[:-1]


class Completion(NamedTuple):
    """The tokens generated, with the one that ended them, and their mean unsteered NLL and KL."""

    tokens: Ids
    nll: float | None = None
    kl: float | None = None


class Likelihood(NamedTuple):
    """Each given token's log-probability, and the mean KL(unsteered ‖ steered) over them."""

    log_probs: list[float]
    divergence: float | None

    @property
    def nll(self) -> float:
        return -float(np.mean(self.log_probs))


class Decoder(Protocol):
    """Generates for one batch of requests."""

    def step(self, live: Sequence[int], suffixes: Sequence[Ids], choose: Choose) -> list[int]:
        """Append the prompts, or one token, to the requests that have not stopped, and choose."""
        ...

    def costs(self, continuations: Sequence[Ids]) -> list[tuple[float, float]]:
        """Return each continuation's mean unsteered NLL, and mean KL(steered ‖ unsteered)."""
        ...


class Schedule:
    """Labels each position of each request by the edits that apply there. 0 means none."""

    def __init__(self) -> None:
        self._labels: dict[tuple[Edit, ...], int] = {(): 0}
        self._known: dict[tuple[int, int, int], tuple[Intervention, list[int]]] = {}

    def labels(self, request: Request, length: int) -> list[int]:
        steering, prompt_length = request.steering, len(request.prompt)
        key = (id(steering), prompt_length, length)
        if key not in self._known:
            where = torch.arange(length), torch.tensor(prompt_length)
            gates = [is_steered(edit.positions, *where).tolist() for edit in steering.edits]
            patterns = list(zip(*gates, strict=True)) or [()] * length
            names = {own: self._label(steering, own) for own in dict.fromkeys(patterns)}
            self._known[key] = steering, [names[own] for own in patterns]
        return self._known[key][1]

    def taps(self, labels: Sequence[int], device: torch.device) -> Taps:
        """What to do at each place, to tokens that have these labels when flattened."""
        array, edits = np.asarray(labels), list(self._labels)
        plan: dict[Place, list[tuple[Edit, Index]]] = defaultdict(list)
        for label in np.unique(array[array > 0]):
            rows = torch.from_numpy(np.flatnonzero(array == label)).to(device)
            for edit in edits[label]:
                for place in edit.places:
                    plan[place].append((edit, rows))
        return {place: partial(_apply, own) for place, own in plan.items()}

    def additions(self, labels: Sequence[int], place: Place) -> list[list[Edit]] | None:
        """Each label's edits, provided that all they do is add a vector at `place`."""
        edits = list(self._labels)
        chosen = [list(edits[label]) for label in labels]
        manners = {(e.mode, e.keep_norm, *e.places) for own in chosen for e in own}
        return chosen if manners == {("add", False, place)} else None

    def _label(self, steering: Intervention, pattern: Sequence[bool]) -> int:
        active = tuple(edit for edit, on in zip(steering.edits, pattern, strict=True) if on)
        return self._labels.setdefault(active, len(self._labels))


def _apply(edits: Sequence[tuple[Edit, Index]], resid: Resid) -> Resid:
    flat = resid.flatten(0, -2).clone()
    for edit, rows in edits:
        own = rows.to(flat.device)
        flat.index_copy_(0, own, edit.apply(flat.index_select(0, own)))
    return flat.view_as(resid)
