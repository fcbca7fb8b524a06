"""Load a model by name or from a folder: whole, under an adapter, or multimodal."""

import copy
import json
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, Literal, NamedTuple
from weakref import WeakKeyDictionary

import torch

from steerlens.devices import out_of_memory
from steerlens.errors import FileError, InputError, ModelError, SteerlensError
from steerlens.files import PathLike, fetch
from steerlens.models.adapter import Model
from steerlens.models.first_use import adapt, same_logits
from steerlens.models.gpt1 import load_gpt1
from steerlens.models.layout import Layout, architecture_name
from steerlens.models.own_generate import mend_generate

HUB_NAMES = {"gpt1": "openai-community/openai-gpt", "gpt2": "openai-community/gpt2"}
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_BASE = "base_model_name_or_path"

_loaders: WeakKeyDictionary[Model, Callable[[], Model]] = WeakKeyDictionary()


class Placement(NamedTuple):
    device: str
    dtype: torch.dtype | None
    """None is the checkpoint's own."""
    bits: int | None

    @property
    def options(self) -> dict[str, Any]:
        """For `from_pretrained`."""
        return {
            "dtype": self.dtype or "auto",
            "device_map": self.device,
            "attn_implementation": "eager",  # for the bridge's own hooks; steerlens uses SDPA
            "trust_remote_code": False,
            "use_kernels": False,  # transformers 5.27 would otherwise run kernels from the Hub.
        }


def language_model(source: str, revision: str | None, where: Placement, whole: bool) -> Any:
    """Unless `whole`, a multimodal checkpoint loads as its text-only class if it has one."""
    import transformers as hf

    config = hf.AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    text_config = config.get_text_config()
    multimodal = (
        text_config is not config and type(config) in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    )
    auto = hf.AutoModelForCausalLM
    if multimodal and (whole or type(config) not in hf.MODEL_FOR_CAUSAL_LM_MAPPING):
        auto = hf.AutoModelForImageTextToText
    options = where.options
    if where.bits:
        options["quantization_config"] = hf.BitsAndBytesConfig(
            load_in_8bit=where.bits == 8,
            load_in_4bit=where.bits == 4,
            bnb_4bit_quant_type="nf4",
            bnb_4bit_compute_dtype=where.dtype or config.dtype or torch.bfloat16,
        )
    model, report = auto.from_pretrained(
        source, revision=revision, output_loading_info=True, **options
    )
    if missing := sorted(report["missing_keys"]):
        raise ModelError(
            f"{source} lacks {len(missing)} weights, such as {missing[0]}, which would be left "
            "random. Give a complete causal language model."
        )
    if any(weight.is_meta for weight in model.parameters()):
        raise ModelError(
            f"{source} does not fit in the devices' memory, so device='auto' would offload some "
            "of its weights, which TransformerLens cannot run. Use dtype='bfloat16', more GPUs, "
            "or device='cpu'."
        )
    return model


def with_adapter(model: Any, source: str, revision: str | None, n_tokens: int) -> Any:
    """Merged where that loses nothing, or where a bridge would otherwise ignore the adapter."""
    try:
        from peft import PeftModel, load_peft_weights
    except ImportError:
        raise ModelError(f"{source} is an adapter. Run `pip install peft` to load it.") from None
    stored = load_peft_weights(source, device="cpu", revision=revision)
    if n_tokens > len(model.get_input_embeddings().weight):  # It may have been padded further.
        tables = (w for w in stored.values() if w.ndim == 2 and n_tokens <= len(w) < n_tokens + 256)
        model.resize_token_embeddings(len(next(tables, range(n_tokens))), mean_resizing=False)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Found missing adapter keys")
        try:
            tuned = PeftModel.from_pretrained(model, source, revision=revision)
        except (UserWarning, ValueError) as missing:
            raise AdapterMismatch(
                f"The adapter {source} does not fit its base model: {str(missing)[:200]}… Load "
                "both with transformers and peft as in training, and give steerlens that model."
            ) from None
    loses_nothing = model.dtype == torch.float32 and not getattr(model, "is_quantized", False)
    if not (loses_nothing or Layout(model).splits_matrices):
        return tuned.get_base_model()
    head = model.get_output_embeddings()
    if head.weight is model.get_input_embeddings().weight:  # Merging must not change the other.
        getattr(head, "base_layer", head).weight = copy.deepcopy(head.weight)
        model.config.tie_word_embeddings = False
    return tuned.merge_and_unload()


class AdapterMismatch(ModelError):
    """An adapter names layers that its base model lacks."""


@torch.no_grad()
def text_part(whole: Any, source: str, where: Placement) -> Any:
    """The decoder and head as a model of their text-only family, if that computes the same."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    if type(whole) is MODEL_FOR_CAUSAL_LM_MAPPING.get(type(whole.config), None) or not hasattr(
        whole.config, "text_config"
    ):
        return whole
    settings = whole.config.get_text_config().to_dict()
    family = settings.pop("model_type")
    if CONFIG_MAPPING[family] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        family = re.sub("_vl|_text", "", family)
    unlike = ModelError(
        f"The language model in {source} ({whole.config.model_type}) has no text-only "
        "counterpart in transformers. Use a text-only checkpoint."
    )
    if family not in CONFIG_MAPPING or CONFIG_MAPPING[family] not in MODEL_FOR_CAUSAL_LM_MAPPING:
        raise unlike
    head = whole.get_output_embeddings()
    settings["tie_word_embeddings"] = head.weight is whole.get_input_embeddings().weight
    config = CONFIG_MAPPING[family](**settings)
    weights = whole.get_decoder().state_dict(prefix="model.") | head.state_dict(prefix="lm_head.")
    tokens = torch.arange(5, 21, device="cpu")[None]
    expected = whole(input_ids=tokens.to(whole.device)).logits
    text = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)].from_pretrained(
        None, config=config, state_dict=weights, **where._replace(dtype=whole.dtype).options
    )
    if not same_logits(
        expected, text(input_ids=tokens.to(text.device)).logits, whole.dtype.itemsize >= 4
    ):
        raise unlike
    text.generation_config = whole.generation_config
    return text


def load_model(
    name: PathLike = "gpt1",
    *,
    device: str | torch.device | None = None,
    dtype: torch.dtype | str | None = None,
    revision: str | None = None,
    bits: Literal[4, 8] | None = None,
) -> Model:
    """Load a causal language model as a TransformerLens model, with its weights unprocessed.

    `name` is "gpt1", a Hugging Face Hub name, or a folder. An adapter comes with its base
    model, and a multimodal checkpoint gives its language model.

    Args:
        device: By default CUDA, if it is present. "auto" spreads the model over every GPU.
        dtype: By default float32 on a CPU, and elsewhere the checkpoint's own.
        revision: A branch, tag or commit on the Hub, such as Pythia's "step1000".
        bits: Quantise the weights with bitsandbytes.
    """
    source = HUB_NAMES.get(str(name)) or local_or_hub(name)
    target = check_device(None if device == "auto" else device)
    resolved = resolve_dtype(dtype, target)
    if bits not in (None, 4, 8):
        raise InputError(f"bits must be 4, 8 or None, not {bits!r}.")
    if revision is not None and Path(source).is_dir():
        raise InputError(f"{source} is a folder, which has no revisions. Leave revision out.")
    config = _config(source, revision)
    if config.get("model_type") == "openai-gpt" and bits is None:
        files = ["*.json", "*.txt", "model.safetensors"]
        weights = source if revision is None else str(fetch(source, files, revision))
        with loading(source, "GPT-1"):
            model = load_gpt1(weights, device=target, dtype=resolved or torch.float32)
    else:
        where = Placement("auto" if device == "auto" else target, resolved, bits)
        model = _load_bridge(source, revision, config, where)
        # Held for good, so that the model's own `generate` is right too.
        model._steerlens_mend = mend_generate(adapt(model))
    anywhere = str(Path(source).resolve()) if Path(source).is_dir() else source
    _loaders[model] = partial(
        load_model, anywhere, device=device, dtype=adapt(model).dtype, revision=revision, bits=bits
    )
    return model


def resolve_dtype(dtype: torch.dtype | str | None, device: str) -> torch.dtype | None:
    """None is the checkpoint's own."""
    if dtype is None:
        return torch.float32 if device == "cpu" else None
    if (name := str(dtype).removeprefix("torch.")) not in DTYPES:
        raise InputError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}.")
    return DTYPES[name]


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
            raise _no_memory(source) from error
        raise ModelError(
            f"Cannot load {source} ({_reason(error)}). Check that it is {kind}, and that its "
            "files are complete."
        ) from error


def _no_memory(source: str) -> ModelError:
    return ModelError(
        f"There is not enough memory to load {source}. Free some, or use dtype='bfloat16' or a "
        "larger device."
    )


def _reason(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line[:300]}"


def check_device(device: str | torch.device | None) -> str:
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    try:
        torch.empty(0, device=device)
    except (AssertionError, RuntimeError) as error:
        raise InputError(f"The device {device!r} is not available. Use 'cpu'.") from error
    return str(device)


def _config(source: str, revision: str | None) -> dict[str, Any]:
    """The checkpoint's settings or, if it is only an adapter, the adapter's."""
    folder = fetch(source, ["config.json", "adapter_config.json"], revision)
    for name, key in (("config.json", "model_type"), ("adapter_config.json", _BASE)):
        with suppress(OSError, ValueError, KeyError, TypeError):
            config = json.loads((folder / name).read_bytes())
            if config[key]:
                return config
    raise FileError(
        f"{source} has no readable config.json. Give a model saved in transformers' layout, or "
        "an adapter whose adapter_config.json names its base model."
    )


def _load_bridge(
    source: str, revision: str | None, config: dict[str, Any], where: Placement
) -> Model:
    # Not `boot_transformers`, which runs `pip install torchvision` for a multimodal checkpoint.
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    is_adapter = "model_type" not in config
    base, base_revision = source, revision
    if is_adapter:
        base, base_revision = config[_BASE], config.get("revision")
        _config(base, base_revision)  # says plainly if it is absent, gated or out of reach
    with loading(source, "a causal language model"):
        model_at = partial(language_model, base, base_revision, where)
        files = fetch(source, ["tokenizer_config.json"], revision)
        if (files / "tokenizer_config.json").exists():  # An adapter may bring tokens or a template.
            base, base_revision = source, revision
        tokenizer = _tokenizer(base, base_revision)
        inner = model_at(whole=False)
        try:
            inner = with_adapter(inner, source, revision, len(tokenizer)) if is_adapter else inner
        except AdapterMismatch:  # It may have been trained on the whole of a multimodal model.
            inner = with_adapter(model_at(whole=True), source, revision, len(tokenizer))
        inner = text_part(inner, source, where)
    absent = [name for name, part in vars(inner.base_model).items() if part is None]
    architecture, installed = architecture_name(inner), version("transformer-lens")
    try:
        bridge = build_bridge_from_module(
            inner, architecture, hf_config=inner.config, tokenizer=tokenizer, model_name=source
        )
    except Exception as error:  # Each of its adapters fails in its own way.
        if out_of_memory(error):
            raise _no_memory(source) from error
        unknown = str(error).startswith("Unsupported architecture")
        cause = "has no support for" if unknown else f"fails ({_reason(error)}) on"
        raise ModelError(
            f"Cannot load {source}: TransformerLens {installed} {cause} its architecture, "
            f"{architecture}. Load it with transformers, and give steerlens that model."
        ) from error
    # TransformerLens wraps even a part that is left out, as GraniteMoeHybrid's RoPE may be.
    for name in inner.base_model._modules.keys() & absent:
        setattr(inner.base_model, name, None)
    return bridge


def _tokenizer(source: str, revision: str | None) -> Any:
    from transformers import AutoTokenizer

    load = partial(
        AutoTokenizer.from_pretrained, source, revision=revision, trust_remote_code=False
    )
    try:
        return load(add_bos_token=True)
    except Exception:  # tokenizers cannot add a BOS with a colon in it, and `encode` adds its own.
        return load()
