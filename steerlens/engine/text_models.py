"""A transformers model that reads whole texts: a classifier or a sentence encoder."""

from collections.abc import Callable, Sequence
from itertools import chain, groupby
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor

from steerlens.engine.batching import Members, in_batches, padded_token_bytes
from steerlens.engine.engine import in_order
from steerlens.engine.products import quick_products
from steerlens.files import PathLike, fetch
from steerlens.models.loading import check_device, loading, local_or_hub

Outputs = Float[Tensor, "text feature"]


class TextModel:
    """It is float32 on a CPU. Without a `device` of its own, it follows the steered model."""

    def __init__(self, auto: Any, name: PathLike, kind: str, device: str | None) -> None:
        from transformers import AutoTokenizer

        self.name, self._placed = local_or_hub(name), device is not None
        fetch(self.name, ["config.json"])  # says plainly if it is absent, gated or out of reach
        with loading(self.name, kind):
            self.tokenizer = AutoTokenizer.from_pretrained(self.name, trust_remote_code=False)
            self.network, report = auto.from_pretrained(
                self.name, trust_remote_code=False, use_kernels=False, output_loading_info=True
            )
        self.missing: list[str] = sorted(report["missing_keys"])
        self.config, self._dtype = self.network.eval().config, self.network.dtype
        self.limit: int = min(
            self.tokenizer.model_max_length, getattr(self.config, "max_position_embeddings", 10**9)
        )
        self._move(torch.device(check_device(device or "cpu")))

    def follow(self, device: torch.device) -> None:
        if not self._placed:
            self._move(device)

    def run(
        self,
        rows: Sequence[Sequence[int]],
        read: Callable[[Any, Int[Tensor, "text token"]], Outputs],
    ) -> Outputs:
        """`read(output, mask)` for each row of token ids, in float32 on the CPU."""
        device, pad = self.network.device, getattr(self.config, "pad_token_id", None)

        @torch.no_grad()
        def work(batch: Members) -> Outputs:
            width = max(len(rows[i]) for i in batch)
            gaps = [(list(rows[i]), width - len(rows[i])) for i in batch]
            tokens = torch.tensor([ids + [pad] * gap for ids, gap in gaps], device=device)
            mask = torch.tensor([[1] * len(ids) + [0] * gap for ids, gap in gaps], device=device)
            with quick_products(device, self.network.dtype):
                return read(self.network(input_ids=tokens, attention_mask=mask), mask).float().cpu()

        def size(batch: Members) -> int:
            width, config = len(rows[batch[-1]]), self.config
            needed = 160 * config.hidden_size + 10 * config.num_attention_heads * width
            return len(batch) * width * padded_token_bytes(needed, device)

        # A model that knows no pad token cannot find the ends of padded texts.
        most = 1 if pad is None else None
        order = sorted(range(len(rows)), key=lambda index: len(rows[index]))
        alike = groupby(order, lambda index: (len(rows[index]) // 32).bit_length())
        batches = (in_batches(work, list(group), size, [device], most) for _, group in alike)
        return torch.stack(in_order(chain.from_iterable(batches)))

    def _move(self, device: torch.device) -> None:
        self.network.to(device, torch.float32 if device.type == "cpu" else self._dtype)
