"""Batched generation and likelihood."""

from steerlens.engine.api import generate, nll
from steerlens.engine.runner import Completion, Engine, Row
from steerlens.engine.sampling import Sampling, noise_key

__all__ = ["Completion", "Engine", "Row", "Sampling", "generate", "nll", "noise_key"]
