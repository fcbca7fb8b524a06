"""Linear probes: cross-validated by block, kept, and applied to new texts."""

from steerlens.fitting.probing.by_block import probe
from steerlens.fitting.probing.fitted import Probe, load_probe
from steerlens.fitting.probing.result import ProbeResult
from steerlens.fitting.probing.transfer import probe_transfer

__all__ = ["Probe", "ProbeResult", "load_probe", "probe", "probe_transfer"]
