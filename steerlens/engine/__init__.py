"""Batched generation and likelihood, under many interventions at once."""

from steerlens.engine.engine import Engine
from steerlens.engine.generation import generate, nll, stream
from steerlens.engine.paths import EnginePath, engine_path
from steerlens.engine.requests import Completion, Likelihood, Request
from steerlens.engine.sampling import Sampling, noise_key

__all__ = [
    "Completion",
    "Engine",
    "EnginePath",
    "Likelihood",
    "Request",
    "Sampling",
    "engine_path",
    "generate",
    "nll",
    "noise_key",
    "stream",
]
