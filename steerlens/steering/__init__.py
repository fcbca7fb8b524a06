"""What is done to a model, and doing it with TransformerLens hooks."""

from steerlens.steering.attachments import Attachment, attach, attached, detach, steering_hooks
from steerlens.steering.edit import Edit
from steerlens.steering.intervention import (
    Intervention,
    Steering,
    as_intervention,
    load_intervention,
)
from steerlens.steering.modes import Mode
from steerlens.steering.positions import Positions

__all__ = [
    "Attachment",
    "Edit",
    "Intervention",
    "Mode",
    "Positions",
    "Steering",
    "as_intervention",
    "attach",
    "attached",
    "detach",
    "load_intervention",
    "steering_hooks",
]
