"""Find the vector, or the few signs, that steer most for a cost."""

from steerlens.fitting.search.compression import compress
from steerlens.fitting.search.training import train

__all__ = ["compress", "train"]
