"""What is done to a model, and doing it with TransformerLens hooks."""

from steerlens.steering.attachments import Attachment, attached, detach
from steerlens.steering.intervention import UNSTEERED, Intervention, Steering, as_intervention
from steerlens.steering.operations import Erase, Mode
from steerlens.steering.tokens import Positions, Tokens
