"""The blocks above a given one, on whole sequences and with gradients."""

import torch
import torch.nn.functional as F

from steerlens.engine.kernels import Queries, Store, run_block
from steerlens.engine.runner import faithful_weights
from steerlens.models import Adapter
from steerlens.models.adapter import Mask, Resid, Tokens
from steerlens.models.weights import Rows


class UpperBlocks:
    """Runs from the weights where it can, because a bridge cannot skip its lower blocks."""

    def __init__(self, adapter: Adapter, layer: int) -> None:
        self._adapter, self._layer, self._weights = adapter, layer, faithful_weights(adapter)

    def __call__(self, tokens: Tokens, mask: Mask, resid: Resid) -> Resid:
        """What reaches the unembedding if the block's output is `resid`, padded on the right."""
        weights, (batch, length) = self._weights, tokens.shape
        if weights is None:
            return self._adapter.hidden_from(tokens, mask, self._layer, resid)

        def attend(q: Queries, k: Store, v: Store) -> Rows:
            q, k, v = (part.unflatten(0, (batch, length)).transpose(1, 2) for part in (q, k, v))
            mixed = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
            return mixed.transpose(1, 2).reshape(batch * length, -1)

        positions = torch.arange(length, device=resid.device).repeat(batch)
        angles = None if weights.rotary is None else weights.rotary(positions)
        x = resid.flatten(0, 1)
        for layer in range(self._layer + 1, len(weights.blocks)):
            x = run_block(weights, layer, x, attend, angles)
        return (x if weights.final_norm is None else weights.final_norm(x)).view_as(resid)
