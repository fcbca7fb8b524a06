"""Interventions that are ready to run: fitted to the model, with every level measured."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from steerlens.engine.batch import Batch
from steerlens.engine.pooling import ordinary_readings, with_progress, with_witness
from steerlens.engine.reading import Reading, pooled, readings, requests_for
from steerlens.engine.requests import Read
from steerlens.errors import InputError
from steerlens.models import Adapter
from steerlens.sites import Place
from steerlens.steering import UNSTEERED, Intervention
from steerlens.steering.edit import Edit
from steerlens.steering.operation import Reference
from steerlens.steering.operations import KnockOut
from steerlens.steering.tokens import AllButFirst
from steerlens.vectors import SteeringVector


def ready(adapter: Adapter, steering: Intervention) -> Intervention:
    return all_ready(adapter, [steering])[0]


def all_ready(adapter: Adapter, steerings: Iterable[Intervention]) -> list[Intervention]:
    """All that measure their levels on the same texts share one pass of the unsteered model."""
    fitted = [steering.fitted_to(adapter) for steering in steerings]
    waiting: dict[Reference, list[Edit]] = defaultdict(list)
    for edit in (edit for steering in fitted for edit in steering.edits):
        if reference := edit.unmeasured:
            waiting[reference].append(edit)
    measured = {
        id(edit): done
        for reference, edits in waiting.items()
        for edit, done in zip(edits, _measured(adapter, edits, reference), strict=True)
    }
    return [
        Intervention.of((measured.get(id(edit), edit) for edit in steering.edits), steering.band)
        for steering in fitted
    ]


def _measured(adapter: Adapter, edits: Sequence[Edit], reference: Reference) -> list[Edit]:
    directions: dict[Place, list[SteeringVector]] = defaultdict(list)
    for edit in edits:
        for place in edit.places:
            directions[place] += edit.operation.vectors
    whole = readings(adapter, reference.texts, None)
    read = [pooled(adapter, text, AllButFirst()) for text in whole if len(text.ids) > 1]
    if reference.spans is not None:
        each = zip(whole, reference.spans, strict=True)
        read = [replace(text, span=list(span), pool=AllButFirst()) for text, span in each]
    if not read:
        raise InputError("These texts have one token each, which shows no level. Give sentences.")
    take = partial(_summaries, read, directions, reference.quantile is not None)
    places = with_witness(adapter, directions, read)
    batches = with_progress(adapter, requests_for(read, UNSTEERED), Read(take, places), None)
    parts = [found for _, found in batches]
    tables = {place: torch.cat([part[place] for part in parts]) for place in directions}

    def mean(place: Place) -> Float[Tensor, " width"]:
        total = tables[place].sum(0)
        return total[:-1] / total[-1]

    def level(place: Place, vec: SteeringVector) -> float:
        if reference.quantile is None:
            return float(mean(place) @ vec.unit.double())
        column = tables[place][:, directions[place].index(vec)]
        return float(np.quantile(column.double().numpy(), reference.quantile))

    def completed(edit: Edit) -> Edit:
        operation: Any = edit.operation
        if isinstance(operation, KnockOut):
            return replace(edit, operation=operation.replace(mean=mean(operation.place).float()))
        levels = {place.layer: level(place, operation.vector) for place in edit.places}
        return replace(edit, operation=operation.with_levels(levels))

    return list(map(completed, edits))


def _summaries(
    read: Sequence[Reading],
    directions: Mapping[Place, Sequence[SteeringVector]],
    by_token: bool,
    batch: Batch,
) -> dict[Place, Float[Tensor, "row column"]]:
    """Each ordinary token's projections or, in one row, their activations' sum and their number."""
    found = {}
    for place, own in ordinary_readings(batch, read, list(directions)).items():
        x = batch.activations(place, batch.spots([each.span for each in own])).values().float()
        if by_token:
            units = torch.stack([vec.unit for vec in directions[place]], 1)
            found[place] = (x @ units.to(x.device)).cpu()
        else:
            found[place] = F.pad(x.sum(0).cpu().double(), (0, 1), value=len(x))[None]
    return found
