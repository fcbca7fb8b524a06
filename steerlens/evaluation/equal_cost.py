"""The effect that a vector has at a given fluency cost, between the strengths that were run."""

import numpy as np
from jaxtyping import Float

Curves = Float[np.ndarray, "draw point 2"]
"""A cost and a value at each of a vector's strengths, from the weakest to the strongest."""


def at_cost(curves: Curves, cost: float) -> Float[np.ndarray, " draw"]:
    """The value where straight lines from (0, 0) through the points first reach `cost`.

    A resampled curve that falls short of it gives its last value.
    """
    points = np.pad(curves, ((0, 0), (1, 0), (0, 0)))
    reached = points[..., 0] >= cost
    after = np.where(reached.any(1), reached.argmax(1), points.shape[1] - 1)
    (low, below), (high, above) = (
        points[np.arange(len(points)), at].T for at in (after - 1, after)
    )
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(
            reached.any(1), below + (above - below) * (cost - low) / (high - low), above
        )
