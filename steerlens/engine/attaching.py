"""`attach` and `steering_hooks`: steering for the passes that users run themselves."""

from __future__ import annotations

from steerlens.engine.levels import ready
from steerlens.models import Model, adapt
from steerlens.steering import Attachment, Mode, Positions, Steering, as_intervention
from steerlens.steering.hooks import SteeringHook, hooks_for


def attach(
    model: Model,
    vec: Steering,
    *,
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
    name: str = "default",
) -> Attachment:
    """Steer `model` from now on, replacing any attachment of the same `name`.

    Args:
        vec: One vector, a list, a `VectorSet` or an `Intervention`.
        strength: Rescale to this fraction of the block's residual norm, as `with_strength` does.
        positions, mode: For plain vectors, as in `Intervention`.
    """
    adapter = adapt(model)
    steering = ready(adapter, as_intervention(vec, strength, positions, mode))
    return Attachment(model, name, steering).put_on()


def steering_hooks(
    vec: Steering,
    *,
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
    model: Model | None = None,
) -> list[tuple[str, SteeringHook]]:
    """Return hooks for TransformerLens's `fwd_hooks=`, with the options of `attach`.

    With `model`, the vectors are checked against it. Negative layers, `positions`, `when` and
    sparing massive tokens need it. For the last three, its passes are watched while the hooks live.
    """
    intervention = as_intervention(vec, strength, positions, mode)
    adapter = None if model is None else adapt(model)
    hooks = hooks_for(intervention if adapter is None else ready(adapter, intervention), adapter)
    return [(hook.place.hook, hook) for hook in hooks]
