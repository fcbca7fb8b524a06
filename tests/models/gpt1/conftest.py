import pytest
import torch
from transformers import OpenAIGPTConfig, OpenAIGPTLMHeadModel

from steerlens.files import fetch
from steerlens.models.gpt1 import from_transformers
from steerlens.models.gpt1.tokenizer import TOKENIZER_FILES, read_tokenizer


@pytest.fixture(scope="session")
def make_reference():
    """Builds a small transformers GPT-1 with no parameter left at a neutral value."""

    def make(vocab_size=50, **settings):
        torch.manual_seed(0)
        config = OpenAIGPTConfig(
            vocab_size=vocab_size, n_positions=24, n_embd=12, n_layer=3, n_head=3, **settings
        )
        model = OpenAIGPTLMHeadModel(config).eval().requires_grad_(False)
        for parameter in model.parameters():
            parameter.add_(0.3 * torch.randn_like(parameter))
        return model

    return make


@pytest.fixture
def reference(make_reference):
    return make_reference()


@pytest.fixture
def small(reference):
    return from_transformers(reference)


@pytest.fixture
def ids():
    return torch.randint(50, (3, 7), generator=torch.Generator().manual_seed(1))


@pytest.fixture(scope="session")
def vocabulary_folder():
    return fetch("openai-community/openai-gpt", TOKENIZER_FILES)


@pytest.fixture(scope="session")
def original_tokenizer(vocabulary_folder):
    return read_tokenizer(vocabulary_folder, 24)


@pytest.fixture
def speaking(make_reference, original_tokenizer):
    """A small random model with the real vocabulary."""
    return from_transformers(make_reference(len(original_tokenizer)), original_tokenizer)
