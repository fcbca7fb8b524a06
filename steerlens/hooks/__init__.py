"""Steering as TransformerLens hooks."""

from steerlens.hooks.attachments import (
    Attachment,
    attach,
    attached,
    detach,
    set_aside,
    steering_hooks,
)
from steerlens.hooks.edits import Edit, Mode, Positions, Vectors

__all__ = [
    "Attachment",
    "Edit",
    "Mode",
    "Positions",
    "Vectors",
    "attach",
    "attached",
    "detach",
    "set_aside",
    "steering_hooks",
]
