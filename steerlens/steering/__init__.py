"""What is done to a model, and doing it with TransformerLens hooks."""

from steerlens.steering.attachments import Attachment, attach, attached, detach, steering_hooks
from steerlens.steering.erasure import Erase
from steerlens.steering.intervention import UNSTEERED, Intervention, Steering, as_intervention
from steerlens.steering.operations import Mode
from steerlens.steering.positions import Positions
from steerlens.steering.tokens import Tokens

__all__ = [
    "UNSTEERED",
    "Attachment",
    "Erase",
    "Intervention",
    "Mode",
    "Positions",
    "Steering",
    "Tokens",
    "as_intervention",
    "attach",
    "attached",
    "detach",
    "steering_hooks",
]
