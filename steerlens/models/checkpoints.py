"""The transformers language model in a checkpoint: whole, under an adapter, or multimodal."""

import re
from typing import Any

import torch

from steerlens.errors import ModelError
from steerlens.models.first_use import same_logits


def language_model(source: str, revision: str | None, device: str, dtype: torch.dtype) -> Any:
    from transformers import (
        MODEL_FOR_CAUSAL_LM_MAPPING,
        AutoConfig,
        AutoModelForCausalLM,
        AutoModelForImageTextToText,
    )

    config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    multimodal = type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING and hasattr(config, "text_config")
    auto = AutoModelForImageTextToText if multimodal else AutoModelForCausalLM
    model, report = auto.from_pretrained(
        source,
        revision=revision,
        dtype=dtype,
        device_map=device,
        attn_implementation="eager",  # The bridge's attention hooks need it.
        trust_remote_code=False,
        use_kernels=False,  # transformers 5.27 would otherwise run kernels from the Hub.
        output_loading_info=True,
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
    return _text_part(model, source, device) if multimodal else model


def with_adapter(model: Any, source: str, revision: str | None) -> Any:
    """Merged into the weights, since a bridge would ignore an adapter on a fused matrix."""
    try:
        from peft import PeftModel
    except ImportError:
        raise ModelError(f"{source} is an adapter. Run `pip install peft` to load it.") from None
    return PeftModel.from_pretrained(model, source, revision=revision).merge_and_unload()


@torch.no_grad()
def _text_part(whole: Any, source: str, device: str) -> Any:
    """The decoder and head as a model of their text-only family, if that computes the same."""
    from transformers import CONFIG_MAPPING, MODEL_FOR_CAUSAL_LM_MAPPING

    settings = whole.config.get_text_config().to_dict()
    family = re.sub("_vl|_text", "", settings.pop("model_type"))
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
        None,
        config=config,
        state_dict=weights,
        dtype=whole.dtype,
        device_map=device,
        attn_implementation="eager",
        use_kernels=False,
    )
    if not same_logits(expected, text(input_ids=tokens.to(text.device)).logits):
        raise unlike
    text.generation_config = whole.generation_config
    return text
