"""GPT-1 as a TransformerLens model, with the tokenizer it was trained with."""

from steerlens.models.gpt1.model import GPT1
from steerlens.models.gpt1.weights import from_transformers, load_gpt1
