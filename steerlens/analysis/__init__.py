"""Where a direction fires, which channels carry it, and what it does to the logits."""

from steerlens.analysis.channels import ChannelsResult, rogue_channels
from steerlens.analysis.cosine_law import RetentionResult, retention
from steerlens.analysis.lens import LensResult, logit_lens
from steerlens.analysis.projection import Projection, project

__all__ = [
    "ChannelsResult",
    "LensResult",
    "Projection",
    "RetentionResult",
    "logit_lens",
    "project",
    "retention",
    "rogue_channels",
]
