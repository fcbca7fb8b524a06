"""`diff`: what a fine-tune moved."""

from dataclasses import replace
from typing import Any

import torch

from steerlens.data.fingerprints import Fingerprint
from steerlens.engine import pooling, reading
from steerlens.engine.activations import Texts, listed_texts
from steerlens.engine.pooling import Layers, pooled_batches
from steerlens.engine.reading import Pool
from steerlens.errors import ModelError
from steerlens.fitting.extraction import Moments, vectors_of
from steerlens.models import Adapter, Model, abilities, adapt
from steerlens.models.copies import Copy
from steerlens.models.massive import witness
from steerlens.sites import DEFAULT_SITE, Site
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.tokens import ALL, AllButFirst
from steerlens.vectors import SteeringVector, VectorSet


def diff(
    tuned: Model,
    base: Model | None,
    texts: Texts,
    *,
    layers: Layers = None,
    site: Site = DEFAULT_SITE,
    pool: Pool | None = None,
    joint: bool = False,
) -> VectorSet:
    """Return the mean activation of `tuned` less that of `base`, at each of `layers`.

    Args:
        base: For a `PeftModel`, None is that model with its adapter off.
        pool: The tokens to average in each text, as in `extract`. By default, all but the first
            and the massive ones.
        joint: Give each block only what is still missing once the earlier ones are added, at a
            pass for each. The set is then one steering, which gives `base` the means of `tuned`.
    """
    before, after = base_and_tuned(base, tuned)
    places, listed = pooling.resolve_places(before, layers, site), listed_texts(before, texts)
    pool = AllButFirst() if pool is None else pool
    read = reading.readings(before, listed, pool)
    labels = shared_origin(before, after) | {
        "method": "joint diff" if joint else "diff",
        "n_heads": before.n_heads,
        "pool": reading.stored_pool(pool, read),
        "chat": listed[0].chat,
        "fingerprint": Fingerprint.of(listed).stored(),
    }
    # Both models read the same tokens: those that are not massive in the base.
    for batch in pooled_batches(before, list(read), [witness(before)]):
        for index, ordinary in zip(batch.indices, batch.readings, strict=True):
            read[index] = replace(ordinary, pool=ALL)
    rows, found = torch.arange(2 * len(read), device="cpu"), list[SteeringVector]()
    for some in [[place] for place in places] if joint else [places]:
        added = Intervention(found).fitted_to(before) if found else UNSTEERED
        shape, norms = (len(some), before.width(some[0])), list[torch.Tensor]()
        moments = Moments(rows < len(read), rows % len(read) % 2, shape)
        for batch in pooled_batches(after, read, some):
            moments.add(batch.indices, batch.values)
        for batch in pooled_batches(before, read, some, steering=added, norms=True):
            moments.add([len(read) + index for index in batch.indices], batch.values)
            norms += batch.token_norms
        found += vectors_of(some, moments.difference, moments, pooling.block_norms(norms), labels)
    return VectorSet(found, before.n_layers)


def base_and_tuned(base: Model | None, tuned: Model) -> tuple[Adapter, Adapter]:
    """Two models that can be compared. PEFT puts its adapter into the base that it is given."""
    after = adapt(tuned)
    if base is None or base is after.inner:
        base = _without_adapter(tuned)
    before = adapt(base)
    shapes = [(each.n_layers, each.d_model, abilities(each).d_vocab) for each in (before, after)]
    if shapes[0] != shapes[1]:
        raise ModelError(
            f"The base's blocks, width and vocabulary are {shapes[0]}, and the tuned model's are "
            f"{shapes[1]}. Give the model that it was tuned from, with any added tokens."
        )
    fewer, more = sorted((each.tokenizer.get_vocab().items() for each in (before, after)), key=len)
    if not fewer <= more:
        raise ModelError(
            "The two models have different tokenizers, so they would not read the same text. "
            "Give the model that this one was tuned from."
        )
    return before, after


def shared_origin(base: Adapter, tuned: Adapter) -> dict[str, Any]:
    """For vectors that may steer either model."""
    same = base.name == tuned.name
    return {"model": base.name if same else None, "architecture": base.architecture}


def _without_adapter(tuned: Model) -> Model:
    layers: list[Any] = getattr(tuned, "get_layer_status", list)()
    if not layers or any(layer.merged_adapters for layer in layers):
        raise ModelError(
            "There is no base to compare with: only a PeftModel whose adapter is not merged has "
            "one inside it. Load the base model again, and give that."
        )
    base = Copy(tuned, frozen=True).root
    base.base_model.disable_adapter_layers()
    return base
