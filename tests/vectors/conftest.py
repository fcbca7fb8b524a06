import pytest
import torch

from steerlens.vectors import SteeringVector, VectorSet


@pytest.fixture
def make():
    """Builds a vector with every field set, from values seeded by its block."""

    def build(layer=9, width=16, **fields):
        generator = torch.Generator().manual_seed(abs(layer))
        defaults = {
            "values": torch.randn(width, generator=generator),
            "std": torch.rand(width, generator=generator),
            "resid_norm": 20.1 + abs(layer),
            "model": "gpt1",
            "architecture": "openai-gpt",
            "method": "pca",
            "concept": "sentiment",
            "split_half": 0.9,
            "read_at": "last token",
        }
        return SteeringVector(layer=layer, **(defaults | fields))

    return build


@pytest.fixture
def vec(make):
    return make()


@pytest.fixture
def vectors(make):
    return VectorSet([make(10).one_bit(3), make(2), make(9, std=None, resid_norm=None)], 12)
