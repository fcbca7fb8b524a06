"""What the pairs ask for: the gradient of their likelihood, once it is known not to be noise."""

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.engine import in_order, run
from steerlens.engine.slopes import likelihood_slopes
from steerlens.errors import NoEffectError
from steerlens.fitting.search.samples import Examples
from steerlens.fitting.search.trials import Trials, Values

MOST_LUCK = 0.02  # the chance that pairs of noise may have of passing for a concept
FEWEST_PAIRS = 7  # Fewer cannot agree better than that by any test.
_SHUFFLES = 4000


def pairs_direction(trials: Trials, examples: Examples, seed: int) -> Values:
    """Vectors that favour the positive texts by one nat, with an equal part from each place."""
    texts, count = examples.positive + examples.negative, len(examples.positive)
    slopes = torch.stack(in_order(run(trials.adapter, texts, likelihood_slopes(trials.places))))
    if chance_of_difference(slopes.flatten(1), count, examples.paired, seed) > MOST_LUCK:
        raise NoEffectError(
            "These pairs differ no more than they do with their labels shuffled, so there is "
            "nothing to steer toward. Check the labels, or give pairs that differ in one way."
        )
    gradient = slopes[:count].mean(0) - slopes[count:].mean(0)
    return gradient / gradient.square().sum(1, keepdim=True).clamp(min=1e-30) / len(gradient)


def chance_of_difference(
    rows: Float[Tensor, "text feature"], count: int, paired: bool, seed: int
) -> float:
    """How often the first `count` rows lie as far from the others when labels are shuffled."""
    rng, others = torch.Generator().manual_seed(seed), len(rows) - count
    # At equal spread, a few loud channels cannot drown the others.
    standard = (rows - rows.mean(0)) / rows.std(0).clamp(min=1e-30)
    products = (standard @ standard.T).double()
    weights = products.new_tensor([1 / count] * count + [-1 / others] * others)
    luck = torch.rand(_SHUFFLES, len(rows), generator=rng, dtype=products.dtype)
    if paired:
        shuffled = weights * (luck[:, :count] < 0.5).repeat(1, 2).mul(2).sub(1)
    else:
        shuffled = weights[luck.argsort(1)]
    labellings = torch.cat([weights[None], shuffled])
    distances = ((labellings @ products) * labellings).sum(1)
    return float((distances >= distances[0] * (1 - 1e-5)).double().mean())
