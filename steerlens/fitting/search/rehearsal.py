"""Real generations under a vector, which cost more than fixed samples show: steering compounds."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from steerlens.data.tokenizing import Ids
from steerlens.engine import Request, Sampling, completions, in_order, noise_key, run
from steerlens.evaluation.generating import repetition
from steerlens.models import Adapter
from steerlens.steering import UNSTEERED, Intervention
from steerlens.vectors import SteeringVector

_TEXTS = 96  # for each sign


class Rehearsal(NamedTuple):
    effect: float
    """The mean score of a text under +v, less that under −v. A token counts once in a text."""
    costs: tuple[float, float]
    """The NLL cost of +v, and of −v."""
    repetition: float
    """The larger of the two signs' rises in repetition."""


def rehearse(
    adapter: Adapter,
    vec: SteeringVector,
    prompts: Sequence[Ids],
    scores: Mapping[int, float],
    seed: int,
) -> Rehearsal:
    steerings = [UNSTEERED, *(Intervention(signed).fitted_to(adapter) for signed in (vec, -vec))]
    requests = [
        Request(ids, steering, noise_key(seed, "rehearsal", number))
        for number, ids in enumerate(islice(cycle(prompts), _TEXTS))
        for steering in steerings
    ]
    measures = [
        (sum(scores.get(token, 0) for token in set(tokens)), nll, repetition(tokens))
        for tokens, nll, _ in in_order(run(adapter, requests, completions(Sampling(), costs=True)))
    ]
    means = np.array(measures).reshape(_TEXTS, len(steerings), -1).mean(0)
    score, cost, repeats = (means[1:] - means[0]).T
    return Rehearsal(score[0] - score[1], (cost[0], cost[1]), repeats.max())
