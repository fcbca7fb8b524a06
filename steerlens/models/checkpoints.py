"""The transformers language model in a checkpoint: whole, under an adapter, or multimodal."""

import copy
import re
import warnings
from typing import Any, NamedTuple

import torch

from steerlens.errors import ModelError
from steerlens.models.first_use import same_logits
from steerlens.models.layout import Layout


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
    tokens = torch.arange(5, 21)[None]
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
