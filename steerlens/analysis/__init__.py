"""Where a concept lives, which channels carry it, and what it does to the logits."""

from steerlens.analysis.channels import ChannelsResult, rogue_channels
from steerlens.analysis.cosine_law import RetentionResult, retention
from steerlens.analysis.lens import LensResult, logit_lens
from steerlens.analysis.probing import ProbeResult, probe
from steerlens.analysis.replication import Replication, replicate

__all__ = [
    "ChannelsResult",
    "LensResult",
    "ProbeResult",
    "Replication",
    "RetentionResult",
    "logit_lens",
    "probe",
    "replicate",
    "retention",
    "rogue_channels",
]
