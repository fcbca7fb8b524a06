"""Steering vectors, sets of them, and their files."""

from steerlens.vectors.checks import held_out
from steerlens.vectors.loading import load_vectors
from steerlens.vectors.sae import load_sae_feature
from steerlens.vectors.vector import SteeringVector
from steerlens.vectors.vector_set import VectorSet
