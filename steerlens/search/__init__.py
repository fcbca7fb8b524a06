"""Find the few signs that steer, and the setting to use them at."""

from steerlens.search.compression import compress
from steerlens.search.tuning import TuneResult, tune

__all__ = ["TuneResult", "compress", "tune"]
