"""Real generations under a vector, which cost more than fixed samples show: steering compounds."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import NamedTuple

import numpy as np

from steerlens.data.tokenizing import Ids
from steerlens.engine import Engine, Request, Sampling, noise_key
from steerlens.engine.engine import in_order
from steerlens.engine.requests import UNSTEERED
from steerlens.evaluation.generating import repetition
from steerlens.models import Adapter
from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector

_TEXTS = 96  # for each sign


class Rehearsal(NamedTuple):
    effect: float
    """The mean score of a text under +v, less that under −v. A token counts once in a text."""
    cost: float
    """The NLL cost of +v, or the mean of both signs' if that is more."""
    repetition: float
    """The larger of the two signs' rises in repetition."""


def rehearse(
    adapter: Adapter,
    vec: SteeringVector,
    prompts: Sequence[Ids],
    scores: Mapping[int, float],
    seed: int,
) -> Rehearsal:
    steerings = [UNSTEERED, *(Intervention(own).fitted_to(adapter) for own in (vec, -vec))]
    requests = [
        Request(ids, steering, noise_key(seed, "rehearsal", number))
        for number, ids in enumerate(islice(cycle(prompts), _TEXTS))
        for steering in steerings
    ]
    measures = [
        (sum(scores.get(token, 0) for token in set(tokens)), nll, repetition(tokens))
        for tokens, nll, _ in in_order(
            Engine(adapter, requests, Sampling()).completions(scored=True)
        )
    ]
    means = np.array(measures).reshape(_TEXTS, len(steerings), -1).mean(0)
    score, cost, repeats = (means[1:] - means[0]).T
    return Rehearsal(score[0] - score[1], max(cost[0], cost.mean()), repeats.max())
