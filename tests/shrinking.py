"""Any architecture of transformers at a tiny size, from the names of its config's fields."""

import dataclasses
import re

import torch
import transformers as hf

from tests import tiny

LAYERS = 4
WINDOW = 20
"""Longer than steerlens's trial passes, as a real model's is, so that those do not reach it."""
MOST_PARAMETERS = 20_000_000

# The first pattern that matches a field's name gives its size.
_SIZES = {
    r"(unpadded_|decoder_|output_)?vocab_size(_per_layer_input)?": tiny.VOCAB,
    r".*vocab_size_base|.*group_vocab": 64,
    r"(num|n)_((hidden|encoder|decoder)_)?layers?|(en|de)coder_layers|num_blocks|depth": LAYERS,
    r"num_kv_shared_layers|.*every_n_layers|.*layer_period|.*_pattern|layer_group_size": 2,
    r"no_rope_layer_interval|max_window_layers|n_(input|output)_layers": 2,
    r"first_k_dense_replace|.*layer_offset|n_groups?|topk_group|o_groups": 1,
    r"indexer_kv_heads": 1,
    r".*(key_value|kv)(_n)?_heads|indexer_compress_ratio": 2,
    r"mamba_(n|num)_heads": 8,
    r"index_n_heads": 32,  # With few, an indexer's scores tie at zero, and its choice is arbitrary.
    r"(.*_)?heads|n_head": 4,
    r"qk_(rope|nope)_head_dim|rotary_dim": 4,
    r".*head_(dim|size)|dim_head|kv_channels|.*d_state|.*state_size|.*_rank|.*lowrank": 8,
    r"(.*_)?(intermediate|ffn|feed_forward).*_(size|dim)(_mlp)?|dff|dim_ff|d_inner|mlp_dim": 48,
    r"hidden_size_per_layer_input|router_hidden_size": 8,
    r"(.*_)?hidden_size(_global)?|d_model|n_embd|emb_dim|(.*_)?embedding_size": tiny.WIDTH,
    r"adapter_(in_dim|out_dim|input_size)|(shape|pronunciation)_embed_dim": tiny.WIDTH,
    r"mamba_d_ssm": 2 * tiny.WIDTH,
    r".*experts_per_tok|moe_(top_?)?k": 2,
    r"(moe_)?(num|n)_(local_|routed_)?experts|zero_expert_num": 4,
    r"sliding_window(_size)?|(attention|keep)_window_size|local_attention|window_size": WINDOW,
    r"attention_chunk_size|floor_scale|index_topk|indexer_budget|log_scaling_n_floor": WINDOW,
    r"(mamba_)?chunk_size": 8,
    r"max_position_embeddings|n_positions|n_ctx|max_seq_len|context_length": tiny.CONTEXT,
    r"(bos|eos|pad|decoder_start|forced_eos)_token_id": 0,
}
# Fields that default to None, though some models need a number there.
_UNSET = r"head_dim|num_key_value_heads|num_experts_per_tok|n_routed_experts|indexer_.*"
# Latent attention gives every head its own keys, and rotates a part of each.
_LATENT = {"num_key_value_heads": 4}
_ATTENTIONS = ("full_attention", "sliding_attention")
_ROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
# What the patterns cannot know. A name covers its `_text` variant too.
_SPECIAL = {
    "bamba": {"attn_layer_indices": [1, 3]},
    "cohere_compass": {"rope_parameters": dict.fromkeys(_ATTENTIONS, _ROPE)},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}},
    # Past its window, transformers' own result for a position depends on the text's length.
    "doge": {"keep_window_size": tiny.CONTEXT},
    "dots1": {"n_shared_experts": 1},
    "gemma4": {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "kolibri1_1": {"head_dim": 16, "index_head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def shrunk(full):
    """A config like `full` with tiny sizes, which keeps each kind of layer that it has."""
    depth = getattr(full, "num_hidden_layers", None)
    settings = {}
    for field in dataclasses.fields(full):
        name, value = field.name, vars(full).get(field.name)
        if isinstance(value, hf.PreTrainedConfig):
            settings[name] = shrunk(value)
        elif isinstance(value, list | tuple) and len(value) == depth and "token" not in name:
            kinds = list(dict.fromkeys(value))
            settings[name] = [kinds[layer % len(kinds)] for layer in range(LAYERS)]
        elif (type(field.default) is int and field.default > 0) or re.fullmatch(_UNSET, name):
            sizes = (size for pattern, size in _SIZES.items() if re.fullmatch(pattern, name))
            settings[name] = next(sizes, field.default)
        elif name == "rope_parameters" and "original_max_position_embeddings" in (value or ()):
            settings[name] = value | {"original_max_position_embeddings": WINDOW}
        elif name == "is_decoder":
            settings[name] = True
    if "kv_lora_rank" in settings:
        settings |= _LATENT | ({"head_dim": 4} if "head_dim" in settings else {})
    return type(full)(**settings | _SPECIAL.get(full.model_type.removesuffix("_text"), {}))


def random_model(model_type):
    """With every weight random, since some families start theirs at zero or leave them empty."""
    config = shrunk(hf.CONFIG_MAPPING[model_type]())
    multimodal = type(config) in hf.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and config.sub_configs
    auto = hf.AutoModelForImageTextToText if multimodal else hf.AutoModelForCausalLM
    with torch.device("meta"):
        count = auto.from_config(config).num_parameters()
    if count > MOST_PARAMETERS:
        raise MemoryError(f"It still has {count:,} parameters.")
    torch.manual_seed(0)
    model = auto.from_config(config)
    for weight in model.parameters():
        if weight.ndim == 1:
            weight.data += 0.1 * torch.randn_like(weight)
        else:
            weight.data.normal_(std=0.15)
    return model
