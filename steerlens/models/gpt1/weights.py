"""Load GPT-1 from the Hub, a folder or a transformers model."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from einops import rearrange
from safetensors import SafetensorError, safe_open
from torch import Tensor
from transformers import OpenAIGPTTokenizer, PreTrainedTokenizerBase

from steerlens.errors import FileError, InputError, ModelError, check_count, warn
from steerlens.files import PathLike, fetch, readable_file
from steerlens.models.gpt1.blocks import GPT1Config
from steerlens.models.gpt1.model import GPT1
from steerlens.models.gpt1.tokenizer import TOKENIZER_FILES, WHOLE_TOKENIZER, read_tokenizer

_MAX_CONFIG_BYTES = 2**20
_MAX_WEIGHT_BYTES = 2**35
_DTYPES = (torch.float32, torch.float64, torch.bfloat16, torch.float16)

# Our name in a block, transformers' name, and the shape both have.
_COPIED = (
    ("attn.b_O", "attn.c_proj.bias", ["d_model"]),
    ("ln1.w", "ln_1.weight", ["d_model"]),
    ("ln1.b", "ln_1.bias", ["d_model"]),
    ("mlp.W_in", "mlp.c_fc.weight", ["d_model", "d_mlp"]),
    ("mlp.b_in", "mlp.c_fc.bias", ["d_mlp"]),
    ("mlp.W_out", "mlp.c_proj.weight", ["d_mlp", "d_model"]),
    ("mlp.b_out", "mlp.c_proj.bias", ["d_model"]),
    ("ln2.w", "ln_2.weight", ["d_model"]),
    ("ln2.b", "ln_2.bias", ["d_model"]),
)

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
    settings = _read_settings(folder / "config.json")
    cfg = _config(settings, device, dtype)
    weights = readable_file(folder / "model.safetensors", _MAX_WEIGHT_BYTES)
    _check_depth(weights, cfg.n_layers)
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


def _read_settings(path: Path) -> dict[str, Any]:
    content = readable_file(path, _MAX_CONFIG_BYTES).read_bytes()
    try:
        return dict(json.loads(content))
    except (ValueError, TypeError) as error:
        raise FileError(f"{path} is not a JSON object ({error}). Download it again.") from error


def _config(
    settings: Mapping[str, Any], device: str | torch.device, dtype: torch.dtype
) -> GPT1Config:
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


@contextmanager
def _open_weights(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise FileError(f"{path} is damaged or incomplete ({error}). Download it again.") from error


def _check_depth(path: Path, n_layers: int) -> None:
    with _open_weights(path) as file:
        names = file.keys()
    stored = sum(name.endswith(".ln_1.weight") for name in names)
    if stored != n_layers:
        raise FileError(
            f"{path} holds {stored} blocks, but config.json implies {n_layers}. "
            "Use files from one and the same model."
        )


def _read_tensor(path: Path, name: str, shape: tuple[int, ...]) -> Tensor:
    # Opening the file for each tensor frees its mapped pages, so memory holds one copy.
    with _open_weights(path) as file:
        names, prefixed = file.keys(), f"transformer.{name}"
        tensor = file.get_tensor(prefixed if prefixed in names else name)
    if tensor.shape != shape:
        raise FileError(
            f"{name} in {path} has shape {tuple(tensor.shape)}, but config.json implies {shape}. "
            "Use files from one and the same model."
        )
    if not tensor.sum(dtype=torch.float32).isfinite():
        raise FileError(f"{name} in {path} holds NaN or infinity. Download the file again.")
    return tensor


@torch.no_grad()
def _build(
    cfg: GPT1Config,
    tokenizer: PreTrainedTokenizerBase | None,
    read: Reader,
    settings: Mapping[str, Any],
) -> GPT1:
    if tokenizer is not None and len(tokenizer) > cfg.d_vocab:
        raise ModelError(
            f"The tokenizer has {len(tokenizer):,} tokens and the model only {cfg.d_vocab:,}. "
            "Use the model's own tokenizer."
        )
    model = GPT1(cfg, tokenizer)
    for name, tensor in _converted(cfg, read, settings.get("tie_word_embeddings", True)):
        model.get_parameter(name).copy_(tensor)
    return model.eval()


def _converted(cfg: GPT1Config, read: Reader, tied: bool) -> Iterator[tuple[str, Tensor]]:
    """Yield every parameter in turn, under HookedTransformer's name and in its shape."""
    d, table = cfg.d_model, (cfg.d_vocab, cfg.d_model)
    yield "embed.W_E", read("tokens_embed.weight", table)
    yield "unembed.W_U", read("tokens_embed.weight" if tied else "lm_head.weight", table).T
    yield "unembed.b_U", torch.zeros(cfg.d_vocab)
    yield "pos_embed.W_pos", read("positions_embed.weight", (cfg.n_ctx, d))
    for layer in range(cfg.n_layers):
        ours, theirs = f"blocks.{layer}.", f"h.{layer}."
        for name, source, axes in _COPIED:
            yield ours + name, read(theirs + source, tuple(getattr(cfg, axis) for axis in axes))
        fused = read(theirs + "attn.c_attn.weight", (d, 3 * d))
        weights = rearrange(fused, "m (qkv head d) -> qkv head m d", qkv=3, head=cfg.n_heads)
        biases = read(theirs + "attn.c_attn.bias", (3 * d,)).reshape(3, cfg.n_heads, -1)
        for letter, weight, bias in zip("QKV", weights, biases, strict=True):
            yield f"{ours}attn.W_{letter}", weight
            yield f"{ours}attn.b_{letter}", bias
        output = read(theirs + "attn.c_proj.weight", (d, d))
        yield ours + "attn.W_O", output.reshape(cfg.n_heads, cfg.d_head, d)
