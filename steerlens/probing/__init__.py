"""Linear probes: cross-validated by block, kept, and applied to new texts."""

from steerlens.probing.by_block import ProbeResult, probe
from steerlens.probing.fitted import Probe, load_probe
from steerlens.probing.transfer import probe_transfer

__all__ = ["Probe", "ProbeResult", "load_probe", "probe", "probe_transfer"]
