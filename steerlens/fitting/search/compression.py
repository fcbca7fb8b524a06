"""`compress`: the k signs that do most of what a vector does, for the same KL."""

import math
from collections.abc import Iterable, Sequence
from functools import reduce
from operator import or_
from typing import Any

import torch

from steerlens.data import Pairs, check_pairs
from steerlens.data.fingerprints import Fingerprint
from steerlens.engine.reading import resolve_places
from steerlens.errors import InputError, check_count
from steerlens.fitting.extraction import calibrate
from steerlens.fitting.search import blocks
from steerlens.fitting.search.samples import Settings, impartial, own_samples
from steerlens.fitting.search.search import PREPARATION, Search, Teacher
from steerlens.fitting.search.signs import largest
from steerlens.fitting.search.trials import LEAST_KL, Trials
from steerlens.models import Adapter, Model, adapt
from steerlens.progress import progress
from steerlens.sites import Place
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.fitting import as_vectors, fitted


@torch.inference_mode(False)
def compress(
    model: Model,
    vec: SteeringVector | VectorSet,
    pairs: Pairs,
    k: int,
    *,
    layers: int | Iterable[int] | None = None,
    one_bit: bool = True,
    steps: int = 2,
    seed: int = 0,
) -> Any:
    """Return exactly `k` non-zero coordinates that steer as `vec` does: a vector, or a set.

    Their worse sign has the KL that `vec`'s has, so give `vec` at the strength you mean to use.
    Only `pairs` and the model's own samples are used: no scorer, and no prompts of yours.

    Args:
        layers: The blocks in which the coordinates may lie. By default, those of `vec`.
        one_bit: Give the coordinates equal magnitudes. If False, their values are fitted too.
        steps: How many times the search goes over its samples.
    """
    adapter, settings = adapt(model), Settings(steps, seed)
    dense = _checked(adapter, vec, pairs)
    site = blocks.places_of(dense)[0].site
    places = resolve_places(adapter, list(dense) if layers is None else layers, site)
    teaching, trials = Trials.at(adapter, blocks.places_of(dense)), Trials.at(adapter, places)
    k = check_count("k", k, 1, trials.zeros().numel())

    with progress(1 + PREPARATION + steps, "Compressing") as bar:
        samples = own_samples(adapter, impartial(adapter, pairs), settings)
        budget = teaching.kl(samples.held_out, blocks.values_of(dense))
        if not LEAST_KL < budget < math.inf:
            raise InputError(
                "This vector has no measurable effect to keep. Give it at a strength that steers, "
                "as in vec.with_strength(0.25)."
            )
        bar.update()
        like = _at(adapter, places, dense, pairs)
        own = blocks.values_of(like)
        rivals = [largest(own, k, one_bit)] if k <= own.count_nonzero() else []
        rivals = [trials.scaled(samples.few, rival, budget) for rival in rivals]
        teacher = Teacher.steered(teaching, blocks.values_of(dense))
        search = Search(trials, teacher, samples, budget, settings, bar.update)
        values = search.sparse(k, one_bit, rivals)

    records = [Fingerprint.parse(vector.fingerprint) for vector in dense.values()]
    seen = reduce(or_, records, Fingerprint.of(pairs.texts)).stored()
    found = blocks.filled(like, values, kind="compressed", split_half=None, fingerprint=seen)
    return blocks.as_asked(found, vec if layers is None else layers)


def _checked(adapter: Adapter, vec: SteeringVector | VectorSet, pairs: Pairs) -> VectorSet:
    if not isinstance(vec, SteeringVector | VectorSet) or not any(v.norm for v in as_vectors(vec)):
        raise InputError("compress takes a non-zero SteeringVector, such as vectors[9], or a set.")
    check_pairs(pairs)
    for vector in as_vectors(vec):
        if vector.concept and pairs.concept and vector.concept != pairs.concept:
            raise InputError(
                f"The vector is for {vector.concept}, not {pairs.concept}. Give its own pairs."
            )
    return VectorSet((fitted(adapter, vector) for vector in as_vectors(vec)), adapter.n_layers)


def _at(adapter: Adapter, places: Sequence[Place], dense: VectorSet, pairs: Pairs) -> VectorSet:
    """For each place, the vector that `dense` has there, or else zeros with that block's norm."""
    vectors = [dense[layer] for layer, _ in places if layer in dense]
    blank = 0 * next(iter(dense.values()))
    if others := [blank.replace(layer=layer) for layer, _ in places if layer not in dense]:
        vectors += calibrate(adapter.model, VectorSet(others), pairs).values()
    return VectorSet(vectors, adapter.n_layers)
