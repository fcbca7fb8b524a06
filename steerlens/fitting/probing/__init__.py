"""Linear probes: cross-validated by block, kept, and applied to new texts."""

from steerlens.fitting.probing.by_block import probe, probe_transfer
from steerlens.fitting.probing.fitted import Probe, load_probe
from steerlens.fitting.probing.result import ProbeResult
