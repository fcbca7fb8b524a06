"""Llamas of real shapes with random weights, which need no network."""

import random

import torch
import transformers as hf
from tokenizers import Tokenizer, models, pre_tokenizers

import steerlens as sl


def shape(blocks, width, mlp, heads, kv_heads, vocabulary):
    return hf.LlamaConfig(
        num_hidden_layers=blocks,
        hidden_size=width,
        intermediate_size=mlp,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        vocab_size=vocabulary,
        max_position_embeddings=8192,
        bos_token_id=0,
        eos_token_id=1,
    )


SHAPES = {
    "tiny": shape(32, 64, 128, 4, 2, 1000),
    "small": shape(2, 64, 128, 4, 2, 1000),
    "1B": shape(16, 2048, 8192, 32, 8, 128_256),
    "8B": shape(32, 4096, 14_336, 32, 8, 128_256),
}
LOGIT_SPREAD = 3.5  # The nucleus then has some dozens of tokens, as a trained model's has.


def llama(name, device, dtype):
    config = SHAPES[name]
    torch.manual_seed(0)
    with torch.device(device):
        model = hf.AutoModelForCausalLM.from_config(config, dtype=dtype).eval()
    model.lm_head.weight.data.normal_(0, LOGIT_SPREAD / config.hidden_size**0.5)
    model.lm_head.weight.data[config.eos_token_id] = 0  # so that no text ends early
    words = Tokenizer(models.WordLevel({f"w{n}": n for n in range(config.vocab_size)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    model.tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=words)
    return model


def texts(count, shortest, longest, seed=0):
    rng = random.Random(seed)
    lengths = [rng.randint(shortest, longest) for _ in range(count)]
    return [" ".join(f"w{rng.randrange(3, 1000)}" for _ in range(length)) for length in lengths]


def vector(model, seed=0):
    """For the middle block."""
    config, rng = model.config, torch.Generator().manual_seed(seed)
    values = torch.randn(config.hidden_size, generator=rng)
    return sl.SteeringVector(values, config.num_hidden_layers // 2, resid_norm=float(values.norm()))
