"""Find the few signs that steer, and the setting to use them at."""

from steerlens.search.compression import compress
from steerlens.search.training import train
from steerlens.search.tune_result import TuneResult
from steerlens.search.tuning import tune

__all__ = ["TuneResult", "compress", "train", "tune"]
