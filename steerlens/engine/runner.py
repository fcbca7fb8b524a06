"""The generation loop, and the choice of decoder and batch size."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
from transformer_lens.hook_points import HookPoint

from steerlens.engine.decoder import Decoder, Row
from steerlens.engine.fused import FusedDecoder
from steerlens.engine.hooked import HookedDecoder
from steerlens.engine.sampling import Sampling, sample
from steerlens.errors import check_count
from steerlens.hooks import Edit
from steerlens.models import Adapter, abilities
from steerlens.models.batching import halving, memory_budget
from steerlens.models.soundness import same_logits, trial_tokens
from steerlens.models.text import Ids
from steerlens.models.weights import Weights, read_weights

_MAX_ROWS = {"cpu": 512}  # Matrix products gain nothing past this; other devices get 4,096.


@dataclass(frozen=True)
class Completion:
    """The tokens generated for a row, with the one that ended it, and their unsteered NLL."""

    tokens: Ids
    nll: float | None


class Engine:
    """Generates from a model as it stands now. Make a new one after changing weights or hooks."""

    def __init__(self, adapter: Adapter, how: Sampling, batch_size: int | None = None) -> None:
        self.adapter, self.how = adapter, how
        self._batch_size = None if batch_size is None else check_count("batch_size", batch_size)
        self._weights = faithful_weights(adapter)

    @property
    def fused(self) -> bool:
        """Whether the fast decoder is in use."""
        return self._weights is not None

    def run(
        self,
        rows: Sequence[Row],
        edits: Sequence[Edit],
        *,
        scored: bool = False,
        tick: Callable[[float], object] = lambda _rows: None,
    ) -> Iterator[tuple[Sequence[int], list[Completion]]]:
        """Yield batches of row indices and their completions. `tick` hears of progress, in rows.

        Neighbouring rows share a batch, so list rows with the same prompt and key together.
        """
        shortest = min(len(row.prompt) for row in rows)
        for edit in edits:
            edit.check_reach(shortest, shortest + self.how.max_new_tokens - 1)

        def complete(indices: Sequence[int]) -> list[Completion]:
            return self._complete([rows[i] for i in indices], edits, scored, tick)

        for group in self._groups(rows):
            length = max(len(rows[i].prompt) for i in group) + self.how.max_new_tokens
            yield from halving(
                complete, group, self._batch_size or self._fitting(length, edits, scored)
            )

    def _groups(self, rows: Sequence[Row]) -> list[list[int]]:
        """Keep very unequal prompts apart, and all unequal ones if the model cannot pad."""
        pads = self.fused or abilities(self.adapter).pads_left

        def size(index: int) -> int:
            length = len(rows[index].prompt)
            return (length // 32).bit_length() if pads else length

        return [list(group) for _, group in groupby(sorted(range(len(rows)), key=size), size)]

    def _fitting(self, length: int, edits: Sequence[Edit], scored: bool) -> int:
        adapter, cfg = self.adapter, self.adapter.model.cfg
        layers = adapter.n_layers
        if self.fused:  # Blocks above the first edit keep a steered and an unsteered cache.
            layers += scored * (
                layers - 1 - min((edit.layer for edit in edits), default=layers - 1)
            )
        kv_width = (getattr(cfg, "n_key_value_heads", None) or cfg.n_heads) * cfg.d_head
        per_token = 2 * layers * kv_width
        if not self.fused:  # The model's own prefill holds a block's activations for every token.
            per_token += 16 * adapter.d_model + 3 * cfg.n_heads * length
        per_row = length * per_token * adapter.dtype.itemsize + 12 * abilities(adapter).d_vocab
        most = _MAX_ROWS.get(adapter.device.type, 4096)
        return max(1, min(most, memory_budget(adapter.device) // per_row))

    @torch.no_grad()
    def _complete(
        self,
        rows: Sequence[Row],
        edits: Sequence[Edit],
        scored: bool,
        tick: Callable[[float], object],
    ) -> list[Completion]:
        steps = self.how.max_new_tokens
        decoder: Decoder
        if self._weights is None:
            decoder = HookedDecoder(self.adapter, rows, edits)
        else:
            decoder = FusedDecoder(self._weights, rows, edits, steps, scored)
        keys, stops = torch.tensor([row.key for row in rows]), self.adapter.stop_ids
        outputs: list[Ids] = [()] * len(rows)
        live, suffixes = list(range(len(rows))), [row.prompt for row in rows]
        for step in range(steps):
            if live:
                logits = decoder.advance(live, suffixes)
                tokens = sample(logits, keys[live].to(logits.device), step, self.how)
                decoder.record(tokens)
                for row, token in zip(live, tokens.tolist(), strict=True):
                    outputs[row] += (token,)
                live = [row for row in live if outputs[row][-1] not in stops]
                suffixes = [outputs[row][-1:] for row in live]
            tick(len(rows) / steps)
        losses = decoder.nll(outputs) if scored else [None] * len(rows)
        return [Completion(ids, loss) for ids, loss in zip(outputs, losses, strict=True)]


def has_hooks(adapter: Adapter) -> bool:
    """Whether anyone but the libraries themselves has a hook on the model."""
    for module in adapter.modules():
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values()):
            package = str(getattr(getattr(hook, "func", hook), "__module__", "")).partition(".")[0]
            if isinstance(module, HookPoint) or package not in (
                "transformer_lens",
                "transformers",
                "steerlens",
            ):
                return True
    return False


@torch.no_grad()
def faithful_weights(adapter: Adapter) -> Weights | None:
    """The model's weights, if the fused decoder gets the model's own logits from them."""
    if has_hooks(adapter):
        return None
    tokens = trial_tokens(adapter)
    prompt = tuple(tokens[0].tolist())
    try:
        weights = read_weights(adapter)
        if weights is None:
            return None
        fused = FusedDecoder(weights, [Row(prompt, 0)], [], 1, scored=False).advance([0], [prompt])
    except (
        AttributeError,
        RuntimeError,
    ):  # Its modules are not the usual ones, or do not fit twice.
        return None
    own = adapter.logits(tokens, torch.ones_like(tokens), keep=1)[:, 0]
    return weights if own.shape == fused.shape and same_logits(own, fused) else None
