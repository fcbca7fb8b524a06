"""One search, for vectors that act as a teacher does: a prompt, a vector, or some pairs."""

from steerlens.fitting.search.compression import compress
from steerlens.fitting.search.distillation import Distillation, distil
from steerlens.fitting.search.training import train
