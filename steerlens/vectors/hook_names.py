"""Other tools' names for a place in a model: TransformerLens's hooks and transformers' modules."""

import re
from typing import NamedTuple

MODULE_OUTPUT = "module output"
"""In a vector's `method`: it is from what the MLP or attention module itself returns. Some models
norm or scale that before it joins the stream, which is where `mlp_out` and `attn_out` lie."""

_IN_A_BLOCK = re.compile(r"(?:.*\.)?(?:layers?|blocks?|h)[._](\d+)(?:\.(.+))?")
_SITES = {
    "": "resid_post",
    "out": "resid_post",
    "in": "resid_pre",
    "input": "resid_pre",
    "post_feedforward_layernorm": "mlp_out",
    "attn.z": "z",
    "self_attn.o_proj.input": "z",
}
_MODULES = {"mlp": "mlp_out", "attn": "attn_out", "self_attn": "attn_out", "attention": "attn_out"}


class NamedPlace(NamedTuple):
    """What a name says. `site` may be one that steerlens does not have, and None is unknown."""

    layer: int | None
    site: str | None
    module_output: bool = False


def place_named(name: str) -> NamedPlace | None:
    """Read a name such as `blocks.3.hook_resid_pre`, `model.layers.3.mlp` or `layer_3`."""
    if not (found := _IN_A_BLOCK.fullmatch(name)):
        return None
    within = re.sub(r"hook_|(^|\.)output$", "", found[2] or "")
    if site := _MODULES.get(within.removesuffix(".out")):
        return NamedPlace(int(found[1]), site, module_output=True)
    return NamedPlace(int(found[1]), _SITES.get(within, within))
