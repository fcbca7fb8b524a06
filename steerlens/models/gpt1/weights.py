"""Load GPT-1 from the Hub, a folder or a transformers model."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from safetensors import safe_open
from torch import Tensor
from transformers import OpenAIGPTTokenizer, PreTrainedTokenizerBase

from steerlens.errors import FileError, InputError, ModelError, check_count, warn
from steerlens.files import PathLike, fetch, readable_file, reported_as_damage
from steerlens.models.gpt1.blocks import GPT1Config
from steerlens.models.gpt1.model import GPT1
from steerlens.models.gpt1.tokenizer import TOKENIZER_FILES, WHOLE_TOKENIZER, read_tokenizer

_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)
_SAME_MODEL = "Use files from one and the same model."
# Our name in a block, and transformers' name for a tensor of the same shape.
_COPIED = {
    "attn.b_O": "attn.c_proj.bias",
    "mlp.W_in": "mlp.c_fc.weight",
    "mlp.b_in": "mlp.c_fc.bias",
    "mlp.W_out": "mlp.c_proj.weight",
    "mlp.b_out": "mlp.c_proj.bias",
    **{f"ln{n}.{kind[0]}": f"ln_{n}.{kind}" for n in (1, 2) for kind in ("weight", "bias")},
}

# Gives the tensor that transformers knows by a name, which must have the given shape.
Reader = Callable[[str, tuple[int, ...]], Tensor]


def load_gpt1(
    source: PathLike = "openai-community/openai-gpt",
    *,
    device: str | torch.device = "cpu",
    dtype: torch.dtype = torch.float32,
) -> GPT1:
    """Load GPT-1 and its original tokenizer from a Hub repository or a folder."""
    _check_placement(device, dtype)
    folder = fetch(source, ["config.json", "model.safetensors", *TOKENIZER_FILES])
    if not (folder / TOKENIZER_FILES[0]).exists():
        folder = fetch(source, [WHOLE_TOKENIZER])
    config = readable_file(folder / "config.json", 2**20)
    with reported_as_damage(config, "a JSON object"):
        settings = dict(json.loads(config.read_bytes()))
    cfg = _config(settings, device, dtype)
    weights = readable_file(folder / "model.safetensors", None)
    with reported_as_damage(weights, "safetensors"), safe_open(weights, "pt") as file:
        names = set(file.keys())
    if (depth := sum(name.endswith(".ln_1.weight") for name in names)) != cfg.n_layers:
        implied = f"config.json implies {cfg.n_layers}"
        raise FileError(f"{weights} holds {depth} blocks, but {implied}. {_SAME_MODEL}")
    tokenizer = read_tokenizer(folder, cfg.n_ctx)
    return _build(cfg, tokenizer, partial(_read_tensor, weights), settings)


def from_transformers(hf_model: Any, tokenizer: PreTrainedTokenizerBase | None = None) -> GPT1:
    """Copy an `OpenAIGPTLMHeadModel` of any size, keeping its device and dtype."""
    if isinstance(tokenizer, OpenAIGPTTokenizer):
        warn(
            "transformers' tokenizer for GPT-1 is not the one it was trained with: it splits "
            '"don\'t" in three and drops line breaks. Use load_gpt1, which has the original.'
        )
    settings = hf_model.config.to_dict()
    cfg = _config(settings, hf_model.device, hf_model.dtype)
    state = {key.removeprefix("transformer."): t for key, t in hf_model.state_dict().items()}
    return _build(cfg, tokenizer, lambda name, shape: state[name], settings)


def _check_placement(device: str | torch.device, dtype: torch.dtype) -> None:
    if dtype not in _DTYPES:
        raise InputError(f"dtype must be one of {', '.join(map(str, _DTYPES))}, not {dtype!r}.")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError) as error:  # A build without CUDA asserts.
        raise InputError(
            f"The device {device!r} is unknown or not available here. Use device='cpu'."
        ) from error


def _config(settings: dict[str, Any], device: str | torch.device, dtype: torch.dtype) -> GPT1Config:
    """Translate transformers' configuration."""
    kind, activation = settings.get("model_type"), settings.get("afn")
    if (kind, activation) != ("openai-gpt", "gelu"):
        raise ModelError(
            f"This is not GPT-1: its configuration has model_type {kind!r} and afn {activation!r}. "
            "Give a model with 'openai-gpt' and 'gelu'."
        )
    d_model, n_heads, n_layers, n_ctx, d_vocab = (
        check_count(f"{key} in the model's configuration", settings.get(key))
        for key in ("n_embd", "n_head", "n_layer", "n_positions", "vocab_size")
    )
    if d_model % n_heads:
        raise ModelError(f"n_head ({n_heads}) must divide n_embd ({d_model}). Check config.json.")
    return GPT1Config(
        d_model=d_model,
        d_head=d_model // n_heads,
        d_mlp=4 * d_model,
        d_vocab=d_vocab,
        d_vocab_out=d_vocab,
        n_heads=n_heads,
        n_layers=n_layers,
        n_ctx=n_ctx,
        eps=settings.get("layer_norm_epsilon", 1e-5),
        device=str(device),
        dtype=dtype,
    )


def _read_tensor(path: Path, name: str, shape: tuple[int, ...]) -> Tensor:
    # Opening the file for each tensor frees its mapped pages, so memory holds one copy.
    with reported_as_damage(path, "GPT-1's weights"), safe_open(path, "pt") as file:
        names, prefixed = file.keys(), f"transformer.{name}"
        tensor = file.get_tensor(prefixed if prefixed in names else name)
    if tensor.shape != shape:
        found = f"{name} in {path} has shape {tuple(tensor.shape)}"
        raise FileError(f"{found}, but config.json implies {shape}. {_SAME_MODEL}")
    if not tensor.sum(dtype=torch.float32).isfinite():
        raise FileError(f"{name} in {path} holds NaN or infinity. Download the file again.")
    return tensor


@torch.no_grad()
def _build(cfg: GPT1Config, tokenizer: Any, read: Reader, settings: dict[str, Any]) -> GPT1:
    if tokenizer is not None and len(tokenizer) > cfg.d_vocab:
        raise ModelError(
            f"The tokenizer has {len(tokenizer):,} tokens and the model only {cfg.d_vocab:,}. "
            "Use the model's own tokenizer."
        )
    model = GPT1(cfg, tokenizer)
    for name, tensor in _converted(model, read, settings.get("tie_word_embeddings", True)):
        model.get_parameter(name).copy_(tensor)
    return model.eval()


def _converted(model: GPT1, read: Reader, tied: bool) -> Iterator[tuple[str, Tensor]]:
    """Yield every parameter in turn, under HookedTransformer's name and in its shape."""
    cfg = model.cfg
    d, table = cfg.d_model, (cfg.d_vocab, cfg.d_model)
    yield "embed.W_E", read("tokens_embed.weight", table)
    yield "unembed.W_U", read("tokens_embed.weight" if tied else "lm_head.weight", table).T
    yield "unembed.b_U", torch.zeros(cfg.d_vocab)
    yield "pos_embed.W_pos", read("positions_embed.weight", (cfg.n_ctx, d))
    for layer in range(cfg.n_layers):
        ours, theirs = f"blocks.{layer}.", f"h.{layer}."
        for name, source in _COPIED.items():
            yield ours + name, read(theirs + source, tuple(model.get_parameter(ours + name).shape))
        fused = read(theirs + "attn.c_attn.weight", (d, 3 * d))
        weights = rearrange(fused, "m (qkv head d) -> qkv head m d", qkv=3, head=cfg.n_heads)
        biases = read(theirs + "attn.c_attn.bias", (3 * d,)).reshape(3, cfg.n_heads, -1)
        for letter, weight, bias in zip("QKV", weights, biases, strict=True):
            yield f"{ours}attn.W_{letter}", weight
            yield f"{ours}attn.b_{letter}", bias
        output = read(theirs + "attn.c_proj.weight", (d, d))
        yield ours + "attn.W_O", output.reshape(cfg.n_heads, cfg.d_head, d)
