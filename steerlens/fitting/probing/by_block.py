"""`probe` and `probe_transfer`: how well a linear model reads the labels at each place."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import compress
from numbers import Real
from typing import Any, Literal, NamedTuple

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from sklearn.feature_extraction.text import CountVectorizer

from steerlens.data import Labelled, Pairs
from steerlens.data.relations import Codes, Flags, Relations
from steerlens.engine.gates import Readout
from steerlens.engine.levels import ready
from steerlens.engine.pooling import Layers, resolve_places
from steerlens.engine.reading import Pool, Reading
from steerlens.errors import InputError, check_count, warn
from steerlens.fitting.extraction import LabelledActivations, labelled_activations, with_norm_of
from steerlens.fitting.probing import metrics
from steerlens.fitting.probing import validation as fits
from steerlens.fitting.probing.fitted import Probe, ProbeKey, ProbeResult
from steerlens.fitting.probing.metrics import ClassMetrics, NumberMetrics
from steerlens.fitting.probing.validation import Linear, Recipe, Validated, Validation
from steerlens.models import Model, adapt
from steerlens.progress import progress
from steerlens.sites import DEFAULT_SITE, Site
from steerlens.stats.folds import Fold
from steerlens.stats.intervals import discoveries, unseen_share
from steerlens.steering import UNSTEERED, Erase, Intervention, Steering, as_intervention
from steerlens.vectors import SteeringVector, held_out

Penalty = float | Iterable[float] | Literal["auto"] | None

_FEWEST_OF_A_CLASS, _FEWEST_GROUPS = 5, 2


class Scoring:
    """For all the probes of one call. If they choose a penalty, so does the words' probe."""

    def __init__(
        self, data: Labelled, validation: Validation, readings: Sequence[Reading], recipe: Recipe
    ) -> None:
        self._classes, self._targets = data.classes, validation.targets
        self._choosing = len(recipe.penalties) > 1
        kind: Any = NumberMetrics if data.classes is None else ClassMetrics
        ties = metrics.FOLDS_THAT_SELECT if any(recipe.sizes) else metrics.FOLDS
        self._real = kind(validation.related, validation.targets, ties)
        self._control = kind(validation.related, validation.control_targets)
        on_words = Recipe(recipe.class_count, fits.USUAL_PENALTIES if self._choosing else (1,))
        (scores,) = validation.held_out_scores(on_words, _words(readings))
        self.words = kind(validation.related, validation.targets).intervals(scores)

    def columns(self, validated: Validated) -> dict[str, float]:
        control, columns = self._control.estimates(validated.control_scores), {}
        for name, interval in self._real.intervals(validated.scores).items():
            columns.update(interval.columns(name))
            columns[f"control_{name}"] = control[name]
            columns[f"words_{name}"] = self.words[name].estimate
        if self._choosing:
            columns["penalty"] = validated.linear.penalty
        return columns | {"p_value": self._real.p_value(validated.scores)}

    def limits(self, folds: Sequence[Fold]) -> str:
        """Why the figures may be lower than they seem to deserve."""
        trained, groups = np.mean([fold.train for fold in folds]), self._real.resampler.fewest
        said = f"Each fold's probe is fitted on {trained:.0%} of the texts."
        if (room := unseen_share(groups)) < 0.1 or self._classes is None:
            return said
        return (
            f"{said} With {groups} groups, a kind of group that fails may have gone undrawn, so no "
            f"lower bound is above {1 - room:.2f}."
        )

    def contrast(self, features: Float[np.ndarray, "text width"]) -> dict[str, float]:
        """More columns, if there are two classes."""
        if len(self._classes or ()) != 2:
            return {}
        return metrics.contrast(features, self._targets == 1, self._real.resampler).columns(
            "contrast"
        )

    def confusion(self, validated: Validated) -> Callable[[], pd.DataFrame]:
        """Few of a call's matrices are looked at, so each is worked out when it is asked for."""
        predicted = validated.scores.argmax(1), validated.control_scores.argmax(1)
        return partial(self._confusion, *predicted)

    def _confusion(self, predicted: Codes, control_predicted: Codes) -> pd.DataFrame:
        share, low, high = self._real.confusion(predicted)
        control = self._control.confusion(control_predicted)[0]
        matrices = {"share": share, "low": low, "high": high, "control": control}
        axes = [pd.Index(self._classes, name=name) for name in ("true", "predicted")]
        return pd.concat({name: pd.DataFrame(m, *axes) for name, m in matrices.items()}, axis=1)


def _words(readings: Sequence[Reading]) -> fits.Inputs:
    """Which tokens each text has, up to the last one read.

    A token that no training text has gets no weight, so the vocabulary leaks nothing.
    """
    counter = CountVectorizer(analyzer=list, binary=True, dtype=np.float64)
    return counter.fit_transform([reading.seen for reading in readings])


class _Part(NamedTuple):
    """What one probe reads: a whole place, or one head's coordinates there."""

    index_of_place: int
    head: int | None
    columns: slice


def probe(
    model: Model,
    data: Labelled | Pairs,
    *,
    layers: Layers = None,
    site: Site = DEFAULT_SITE,
    pool: Pool = "last",
    k: int | Iterable[int] | None = None,
    penalty: Penalty = None,
    steering: Steering | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> ProbeResult:
    """Cross-validate a standardised logistic or ridge regression on each block's activations.

    Pairs, twins, duplicates and groups, such as a template's, are held out whole.

    Args:
        site: At "z", each head has its own probe.
        pool: The tokens to read, as in `extract`.
        k: Read only this many coordinates, chosen within each fold. Several give a curve.
        penalty: The L2 penalty. A list, or "auto", is chosen from within each fold. By default it
            is 1 for classes, and "auto" for numbers.
        steering: Read the model under this, such as an `eraser`. Attachments are ignored.
        seed: It draws the folds and the shuffled labels.
    """
    adapter, labelled = adapt(model), Labelled.of(data)
    check_count("seed", seed, 0)
    if not isinstance(data, Pairs):
        fewest = _FEWEST_OF_A_CLASS if data.groups is None else _FEWEST_GROUPS
        data.check_classes(fewest, "A probe")
    width = adapter.width(resolve_places(adapter, layers, site)[0])
    heads = adapter.n_heads if site == "z" else None
    recipe = recipe_for(labelled, width // (heads or 1), k, penalty)
    edits = UNSTEERED if steering is None else ready(adapter, as_intervention(steering))
    read = labelled_activations(
        model, labelled, layers=layers, site=site, pool=pool, steering=edits, batch_size=batch_size
    )
    return probe_activations(read, seed, recipe, heads, _was_erased(labelled, edits))


def recipe_for(
    data: Labelled, width: int, k: int | Iterable[int] | None = None, penalty: Penalty = None
) -> Recipe:
    """From `probe`'s arguments, for probes that may read `width` coordinates."""
    class_count = None if data.classes is None else len(data.classes)
    if penalty is None:
        penalty = 1 if class_count else "auto"
    recipe = Recipe(class_count, _penalties(penalty))
    if k is None:
        return recipe
    if not (sizes := {check_count("k", size, 1, width) for size in _listed(k)}):
        raise InputError("k is empty. Give some numbers of coordinates, or None for all.")
    return replace(recipe, sizes=tuple(sorted(sizes)))


def probe_activations(
    read: LabelledActivations,
    seed: int = 0,
    recipe: Recipe | None = None,
    heads: int | None = None,
    erased: bool = False,
) -> ProbeResult:
    """`probe`, for activations that are already at hand."""
    data, width = read.data, read.values.shape[-1]
    recipe = recipe or recipe_for(data, width)
    validation = Validation(data, read.readings, recipe, seed)
    scoring = Scoring(data, validation, read.readings, recipe)
    sides, parts = _sides(data), list(_parts(len(read.places), width, heads))
    finished: dict[ProbeKey, tuple[dict[str, float], Probe]] = {}
    confusions = {}

    def add(part: _Part, mapper: fits.Mapper) -> None:
        features = read.values[:, part.index_of_place, part.columns].double().numpy()
        differences = np.stack([features[s].mean(0) - features[~s].mean(0) for s in sides])
        contrast = scoring.contrast(features)
        where = {"layer": read.layers[part.index_of_place]}
        if part.head is not None:
            where["head"] = part.head
        by_size = validation.run(recipe, features, mapper)
        for size, validated in zip(recipe.sizes, by_size, strict=True):
            names = where if size is None else where | {"k": size}
            key = _key(names if len(by_size) > 1 else where)
            row = names | scoring.columns(validated) | contrast
            finished[key] = row, _kept(read, part, validated.linear, differences)
            confusions[key] = scoring.confusion(validated)

    def so_far() -> ProbeResult:
        table = pd.DataFrame([row for row, _ in finished.values()])
        table["clear"] = discoveries(table.pop("p_value"))
        return ProbeResult(
            table,
            scoring.words,
            _held_out(data, validation.related),
            _token_gap(read.readings, sides) if _reads_one_token(read.readings) else 0.0,
            {key: kept for key, (_, kept) in finished.items()},
            confusions,
            read.n_layers,
            erased,
            scoring.limits(validation.folds),
        )

    sharing = fits.side_by_side(validation.fit_count, len(data) * width // (heads or 1))
    try:
        with sharing as mapper, progress(len(parts), "Probing") as bar:
            for part in parts:
                add(part, mapper)
                bar.update()
    except KeyboardInterrupt as stop:
        vars(stop)["result"] = so_far() if finished else None
        stop.add_note("The finished blocks are in its .result: see sys.last_value.result.")
        raise
    for caution in (result := so_far()).cautions:
        warn(caution, stacklevel=3)
    return result


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, Iterable) and not isinstance(given, str) else [given]


def _penalties(penalty: Penalty) -> tuple[float, ...]:
    if isinstance(penalty, str) and penalty == "auto":
        return fits.USUAL_PENALTIES
    listed = _listed(penalty)
    if not (listed and all(isinstance(p, Real) and 0 < float(p) < math.inf for p in listed)):
        raise InputError(
            f'penalty must be a positive number, a list of them or "auto", not {penalty!r}.'
        )
    return tuple(sorted(set(map(float, listed))))


def _was_erased(data: Labelled, steering: Intervention) -> bool:
    """Whether an eraser in `steering` was fitted on some of these texts."""
    erasers = [edit.operation for edit in steering.edits if isinstance(edit.operation, Erase)]
    sources = [vector for operation in erasers for vector in operation.vectors]
    return bool(sources) and False in held_out(data, sources)


def _parts(places: int, width: int, heads: int | None) -> Iterator[_Part]:
    each = width // (heads or 1)
    for index in range(places):
        for number in range(heads or 1):
            columns = slice(number * each, (number + 1) * each)
            yield _Part(index, number if heads else None, columns)


def _key(where: dict[str, int]) -> ProbeKey:
    return tuple(where.values()) if len(where) > 1 else where["layer"]


def _sides(data: Labelled) -> list[Flags]:
    """The texts that each direction points to: each class's, or those with the larger numbers."""
    targets = data.targets
    if data.classes is None:
        return [targets > targets.mean()]
    return [targets == code for code in range(len(data.classes))]


def _kept(
    read: LabelledActivations,
    part: _Part,
    linear: Linear,
    differences: Float[np.ndarray, "output column"],
) -> Probe:
    """A head's probe has the whole site's width, with zeros for the other heads."""
    width, place = read.values.shape[-1], read.places[part.index_of_place]
    centre, weights = np.zeros(width), np.zeros((len(differences), width))
    centre[part.columns], weights[:, part.columns] = linear.scaler.mean_, linear.unscaled_weights
    toward = weights - weights.mean(0) if len(weights) > 1 else weights
    whole = part.head is None and isinstance(linear.columns, slice)
    directions = tuple(
        SteeringVector(
            values,
            place.layer,
            site=place.site,
            resid_norm=read.block_norms[part.index_of_place],
            method="probe",
            kind="dense" if whole or not values.any() else "mixed",
            **read.origin,
        )
        for values in with_norm_of(torch.from_numpy(toward), torch.from_numpy(differences))
    )
    readout = Readout.of(centre, weights, linear.intercepts)
    answered = all(text.prompt and text.response for text in read.data.texts)
    on_answers = answered and directions[0].pool == "response"
    return Probe(read.data.classes, directions, readout, on_answers)


def _held_out(data: Labelled, related: Relations) -> str:
    if not (factors := len(related.factors)):
        return "pairs" if data.paired else "texts"
    return "whole groups" if factors == 1 else f"whole groups of {factors} factors"


def _reads_one_token(readings: Sequence[Reading]) -> bool:
    """A mean over whole answers is meant to cover the words that differ."""
    return all(len(reading.span) == 1 for reading in readings)


def _token_gap(readings: Sequence[Reading], sides: Sequence[Flags]) -> float:
    """The mean total variation distance between the tokens of one side and of the other texts."""
    everywhere, gaps = Counter(reading.tokens for reading in readings), []
    for side in sides:
        inside = Counter(reading.tokens for reading in compress(readings, side))
        ours = np.array([inside[tokens] for tokens in everywhere])
        theirs = np.array(list(everywhere.values())) - ours
        gaps.append(np.abs(ours / ours.sum() - theirs / theirs.sum()).sum() / 2)
    return float(np.mean(gaps))


def probe_transfer(
    model: Model,
    data: Mapping[str, Labelled | Pairs],
    layer: int,
    *,
    site: Site = DEFAULT_SITE,
    pool: Pool = "last",
    seed: int = 0,
) -> pd.DataFrame:
    """Return the balanced accuracy, or R², for each `train` and `test` set, with its interval.

    Where the two are the same set, it is cross-validated. At site "z" each head has its rows.
    """
    if not isinstance(data, Mapping) or len(data) < 2:
        raise InputError("Give a dict of two or more Pairs or Labelled, each under its name.")
    block, rows = adapt(model).resolve_layer(layer), []
    for train, examples in data.items():
        result = probe(model, examples, layers=block, site=site, pool=pool, seed=seed)
        name = "r2" if result.classes is None else "accuracy"
        for row, fitted in zip(
            result.table.to_dict("records"), result.probes.values(), strict=True
        ):
            head = {"head": row["head"]} if "head" in row else {}
            for test, other in data.items():
                if test == train:
                    score = {key: row[key] for key in (name, f"{name}_low", f"{name}_high")}
                else:
                    score = fitted.score(model, other, pool=pool).columns(name)
                rows.append({"train": train, "test": test, **head, **score})
    return pd.DataFrame(rows)
