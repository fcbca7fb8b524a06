"""Load a model by name or from a folder."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path
from weakref import WeakKeyDictionary

import torch

from steerlens.devices import out_of_memory
from steerlens.errors import FileError, InputError, ModelError, SteerlensError
from steerlens.files import PathLike, fetch
from steerlens.models.adapter import Model
from steerlens.models.first_use import adapt
from steerlens.models.gpt1 import load_gpt1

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

    `name` is "gpt1", a Hugging Face Hub name, or a folder. `device` defaults to CUDA if present,
    and "auto" spreads the model over every GPU.
    """
    source = HUB_NAMES.get(str(name)) or local_or_hub(name)
    resolved = DTYPES.get(str(dtype).removeprefix("torch."))
    if resolved is None:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    target = check_device(None if device == "auto" else device)
    if _model_type(source) == "openai-gpt":
        with loading(source, "GPT-1"):
            model = load_gpt1(source, device=target, dtype=resolved)
    else:
        model = _load_bridge(source, "auto" if device == "auto" else target, resolved)
        # Held for good, so that the model's own `generate` is right too.
        model._steerlens_mend = adapt(model).mend_cache()
    anywhere = str(Path(source).resolve()) if Path(source).is_dir() else source
    _loaders[model] = partial(load_model, anywhere, device=device, dtype=resolved)
    return model


def loader_of(model: Model) -> Callable[[], Model] | None:
    """The call that loaded `model`, for another process to repeat, if `load_model` made it."""
    return _loaders.get(model)


def local_or_hub(name: PathLike) -> str:
    """A folder's path with `~` expanded, or a Hub name as it is."""
    return str(Path(name).expanduser()) if str(name).startswith("~") else str(name)


@contextmanager
def loading(source: str, kind: str) -> Iterator[None]:
    """Name the cause of a failure to load. Four libraries take part, each with its own errors."""
    try:
        yield
    except SteerlensError:
        raise
    except Exception as error:
        if out_of_memory(error):
            raise ModelError(
                f"There is not enough memory to load {source}. Free some, or use dtype='bfloat16' "
                "or a larger device."
            ) from error
        reason = str(error).strip().partition("\n")[0][:300]
        raise ModelError(
            f"Cannot load {source} ({type(error).__name__}: {reason}). Check that it is {kind}, "
            "and that its files are complete."
        ) from error


def check_device(device: str | torch.device | None) -> str:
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
    # Not `boot_transformers`, which runs `pip install torchvision` for a multimodal checkpoint.
    from transformer_lens.model_bridge.sources import build_bridge_from_module
    from transformers import AutoModelForCausalLM, AutoTokenizer

    with loading(source, "a causal language model"):
        inner, report = AutoModelForCausalLM.from_pretrained(
            source,
            dtype=dtype,
            device_map=device,
            attn_implementation="eager",  # The bridge's attention hooks need it.
            trust_remote_code=False,
            use_kernels=False,  # transformers 5.27 would otherwise run kernels from the Hub.
            output_loading_info=True,
        )
        tokenizer = AutoTokenizer.from_pretrained(
            source, add_bos_token=True, trust_remote_code=False
        )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{source} lacks {len(missing)} weights, such as {missing[0]}, which would be left "
            "random. Give a complete causal language model."
        )
    architecture, installed = type(inner).__name__, version("transformer-lens")
    with loading(source, f"an architecture ({architecture}) that TransformerLens {installed} has"):
        return build_bridge_from_module(
            inner, architecture, hf_config=inner.config, tokenizer=tokenizer, model_name=source
        )
