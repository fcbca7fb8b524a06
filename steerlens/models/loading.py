"""Load a model by name or from a folder."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from steerlens.errors import FileError, InputError, ModelError
from steerlens.files import PathLike, fetch
from steerlens.gpt1 import load_gpt1
from steerlens.models.adapter import Model
from steerlens.models.soundness import adapt

HUB_NAMES = {"gpt1": "openai-community/openai-gpt", "gpt2": "openai-community/gpt2"}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}

_loaders: WeakKeyDictionary[Model, Callable[[], Model]] = WeakKeyDictionary()


def load_model(
    name: PathLike = "gpt1",
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | str = torch.float32,
) -> Model:
    """Load a causal language model as a TransformerLens model, with its weights unprocessed.

    `name` is "gpt1", a Hugging Face Hub name, or a folder. `device` defaults to CUDA if present.
    """
    source = HUB_NAMES.get(str(name), str(name))
    resolved = DTYPES.get(str(dtype).removeprefix("torch."))
    if resolved is None:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    target = _device(device)
    if _model_type(source) == "openai-gpt":
        model = load_gpt1(source, device=target, dtype=resolved)
    else:
        model = _load_bridge(source, target, resolved)
        adapt(model)
    anywhere = str(Path(source).resolve()) if Path(source).is_dir() else source
    _loaders[model] = partial(load_model, anywhere, device=device, dtype=resolved)
    return model


def loader_of(model: Model) -> Callable[[], Model] | None:
    """The call that loaded `model`, for another process to repeat, if `load_model` made it."""
    return _loaders.get(model)


def _device(device: str | torch.device | None) -> str:
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise InputError(f"The device {device!r} is not available. Use 'cpu'.") from error
    return str(device)


def _model_type(source: str) -> str:
    config = fetch(source, ["config.json"]) / "config.json"
    try:
        return json.loads(config.read_bytes())["model_type"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise FileError(
            f"{source} has no readable config.json. Give a model saved in transformers' layout."
        ) from error


def _load_bridge(source: str, device: str, dtype: torch.dtype) -> Model:
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import AutoModelForCausalLM

    try:
        inner, report = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype,
            attn_implementation="eager",  # The bridge's attention hooks need it.
            trust_remote_code=False,
            use_kernels=False,  # transformers 5.27 would otherwise run kernels from the Hub.
            output_loading_info=True,
        )
        model = TransformerBridge.boot_transformers(
            source, hf_model=inner.to(device), device=device, dtype=dtype
        )
    except Exception as error:  # Four libraries take part, each with its own errors.
        reason = str(error).strip().partition("\n")[0]
        raise ModelError(
            f"Cannot load {source}: {reason} Check that it is a causal language model that "
            "TransformerLens supports, and that its files are complete."
        ) from error
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{source} lacks {len(missing)} weights, such as {missing[0]}, which would be left "
            "random. Give a complete causal language model."
        )
    return model
