"""Control conditions: what an effect should be read against."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, get_args

import torch

from steerlens.errors import InputError, check_choice
from steerlens.evaluation.scorers import shared_concept
from steerlens.extraction import Pool, extract
from steerlens.models import Model
from steerlens.pairs import CONCEPTS, Pairs, builtin_prefixes
from steerlens.vectors import SteeringVector

Kind = Literal["random", "shuffled", "random_support", "prefix"]


@dataclass(frozen=True)
class Controls:
    """Which controls a sweep adds. `controls=True` is `Controls()`.

    Attributes:
        pairs: The pairs behind the vectors. By default, those of the vectors' built-in concept.
        kinds: A "random" direction, the mean difference under "shuffled" labels, and the vector's
            own values on a "random_support", each at its norm; and a prompt "prefix".
        prefixes: The positive and the negative text to put before each prompt. By default, the
            built-in concept's, or else the first pair.
        pool: Where the shuffled-label vector is read, as for `extract`.
    """

    pairs: Pairs | None = None
    kinds: Sequence[Kind] = get_args(Kind)
    prefixes: tuple[str, str] | None = None
    pool: Pool = "last"

    def __post_init__(self) -> None:
        for kind in self.kinds:
            check_choice("A control", kind, get_args(Kind))

    def vectors(
        self, model: Model, named: Mapping[str, SteeringVector], seed: int
    ) -> dict[str, SteeringVector]:
        """Return the control vectors for each of `named`."""
        if "shuffled" in self.kinds:
            layers = [vec.layer for vec in named.values()]
            shuffled = extract(
                model, _shuffled(self._pairs(named), seed), layers=layers, pool=self.pool
            )
        controls = {}
        for name, vec in named.items():
            rng = torch.Generator().manual_seed(seed)
            made = {
                "random": torch.randn(vec.d_model, generator=rng),
                "random_support": vec.values[torch.randperm(vec.d_model, generator=rng)],
            }
            if "shuffled" in self.kinds:
                made["shuffled"] = shuffled[vec.layer].with_strength(1).values
            for kind in filter(made.__contains__, self.kinds):
                controls[f"{name}: {kind}"] = vec.replace(
                    values=made[kind] * (vec.norm / made[kind].norm()),
                    kind="mixed" if kind == "random_support" else kind,
                    method=None,
                    split_half=None,
                )
        return controls

    def prompt_prefixes(self, named: Mapping[str, SteeringVector]) -> tuple[str, str] | None:
        if "prefix" not in self.kinds or self.prefixes is not None:
            return self.prefixes if "prefix" in self.kinds else None
        pairs = self._pairs(named)
        if pairs.concept in CONCEPTS:
            return builtin_prefixes(pairs.concept)
        return pairs.positive[0], pairs.negative[0]

    def _pairs(self, named: Mapping[str, SteeringVector]) -> Pairs:
        if self.pairs is not None:
            return self.pairs
        if (concept := shared_concept(named.values())) is None:
            raise InputError(
                "The shuffled-label and prefix controls need the pairs behind the vectors. "
                "Pass controls=steerlens.Controls(pairs)."
            )
        return Pairs.builtin(concept)


def _shuffled(pairs: Pairs, seed: int) -> Pairs:
    """Swap the labels of a random half of the texts, so that the concept cancels."""
    positive, negative, rng = list(pairs.positive), list(pairs.negative), random.Random(seed)
    count = round(len(positive) * len(negative) / (len(positive) + len(negative)))
    ours = rng.sample(range(len(positive)), count)
    theirs = ours if pairs.paired else rng.sample(range(len(negative)), count)
    for i, j in zip(ours, theirs, strict=True):
        positive[i], negative[j] = negative[j], positive[i]
    return Pairs(
        positive,
        negative,
        paired=pairs.paired,
        prompts=pairs.prompts,
        unread_suffix=pairs.unread_suffix,
    )
