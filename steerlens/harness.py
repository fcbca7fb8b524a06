"""A steered model for lm-evaluation-harness, which must be installed to import this."""

import json
from collections.abc import Sequence
from contextlib import ExitStack
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from lm_eval.models.huggingface import HFLM

from steerlens.devices import to_device
from steerlens.engine import Batch, Read, Request, in_order
from steerlens.engine.generation import as_it_stands, attach
from steerlens.engine.pooling import with_progress
from steerlens.errors import InputError, ModelError
from steerlens.models import Model, adapt
from steerlens.steering import Steering
from steerlens.storage.identity import ModelRecord, function_record


class SteeredLM(HFLM):
    """The harness's `HFLM`, under `steering` and whatever is attached. `options` are its own.

    A request's context is the prompt, and the scored or generated text is the response.
    """

    def __init__(self, model: Model, steering: Steering | None = None, **options: Any) -> None:
        adapter = adapt(model)
        if adapter.inner is None:
            raise ModelError("The harness needs a transformers model, or a bridge around one.")
        self._steered, self._steering = model, steering
        # HFLM would tie a real model's weights again, which undoes a bridge's processing.
        stand_in = SimpleNamespace(
            config=adapter.inner.config, device=adapter.device, generate=self._generate
        )
        super().__init__(stand_in, **{"tokenizer": adapter.tokenizer, "batch_size": 8} | options)

    def set_cache_hook(self, cache_hook: Any) -> None:
        """The harness knows a stored answer only by its request, so a cache is for one steering."""
        super().set_cache_hook(cache_hook)
        if (stored := cache_hook.dbdict) is None:
            return
        if stored.get("steerlens", None if len(stored) else self._identity) != self._identity:
            raise InputError(
                "This use_cache holds the answers of another model or steering. Give each its own."
            )
        stored["steerlens"] = self._identity

    @property
    def _identity(self) -> str:
        adapter = adapt(self._steered)
        edits = as_it_stands(adapter, self._steering)
        facts = (
            ModelRecord.of(adapter).weights,
            edits.to_dict(),
            function_record(edits, adapter.device),
        )
        return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())

    def _generate(self, **arguments: Any) -> Any:
        with ExitStack() as attached:
            if self._steering is not None:
                attached.enter_context(attach(self._steered, self._steering, name="harness"))
            return adapt(self._steered).inner.generate(**arguments)

    def _detect_batch_size(self, *_arguments: Any, **_options: Any) -> int:
        return self.max_batch_size

    def _loglikelihood_tokens(
        self, requests: Sequence[Any], *_arguments: Any, **_options: Any
    ) -> list[tuple[float, bool]]:
        adapter = adapt(self._steered)
        edits = as_it_stands(adapter, self._steering)
        ours = [
            Request(
                tuple(context[len(ending) - self.max_length - 1 :]),
                edits,
                continuation=tuple(ending),
            )
            for _, context, ending in requests
        ]
        read = Read(_scores, logits=True, last_token=False)
        return in_order(with_progress(adapter, ours, read, None))


def _scores(batch: Batch) -> list[tuple[float, bool]]:
    """Each continuation's log-probability, and whether it is the greedy one."""
    found = []
    for row, request in enumerate(batch.requests):
        positions = np.arange(len(request.prompt) - 1, len(request.ids) - 1)
        (logits,) = batch.logits((np.full_like(positions, row), positions))
        log_probs = logits.values().log_softmax(-1, dtype=torch.float32)
        wanted = to_device(np.array(request.continuation), log_probs.device)
        is_greedy = torch.equal(log_probs.argmax(-1), wanted)
        found.append((float(log_probs.gather(1, wanted[:, None]).sum()), is_greedy))
    return found
