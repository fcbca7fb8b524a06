"""Control conditions: what an effect should be read against."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Literal, get_args

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.data import CONCEPTS, Pairs, builtin_prefixes, check_pairs
from steerlens.data.chat import chat_pairs
from steerlens.data.texts import Text, as_texts, is_templated
from steerlens.engine import in_order, noise_key
from steerlens.engine.pooling import pooled_batches
from steerlens.engine.reading import Pool, pair_readings
from steerlens.errors import InputError, check_choice, check_count
from steerlens.evaluation.scoring import shared_concept
from steerlens.models import Adapter
from steerlens.sites import Place, Site
from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector

Kind = Literal["random", "shuffled", "random_support", "prefix"]
Features = Float[Tensor, "text d_model"]


@dataclass(frozen=True)
class Controls:
    """Which controls a run adds. `controls=True` is `Controls()`.

    Attributes:
        pairs: The pairs behind the vectors. By default, those of the vectors' built-in concept.
        kinds: A "random" direction, the mean difference under "shuffled" labels, and the vector's
            own values on a "random_support", each at its norm; and a prompt "prefix".
        prefixes: The positive and the negative text to put before each prompt, or to make its
            system prompt in a chat. By default, the concept's or the pairs' own.
        pool: Where the shuffled-label vector is read. By default, where the vector was.
        draws: How many of each random control are drawn for each vector.
    """

    pairs: Pairs | None = None
    kinds: Sequence[Kind] = get_args(Kind)
    prefixes: tuple[str, str] | None = None
    pool: Pool | None = None
    draws: int = 5

    def __post_init__(self) -> None:
        for kind in self.kinds:
            check_choice("A control", kind, get_args(Kind))
        check_count("draws", self.draws, 1, 1000)
        if self.pairs is not None:
            check_pairs(self.pairs)
        if self.prefixes is not None and len(as_texts(self.prefixes, "prefix")) != 2:
            raise InputError("prefixes must be two texts: the positive one and the negative one.")

    def interventions(
        self, adapter: Adapter, named: Mapping[str, Intervention], seed: int
    ) -> dict[str, list[Intervention]]:
        """The draws of each control of each of `named`: the same edits, with other vectors."""
        vectors = [vec for steering in named.values() for vec in steering.vectors]

        @cache
        def features(site: Site, stored_pool: str, chat: str) -> dict[Place, Features]:
            pairs, options = self._pairs(vectors), json.loads(chat)
            if options is not None and not is_templated(pairs.positive[0]):
                pairs = chat_pairs(adapter.model, pairs, **options)
            pool = json.loads(stored_pool) if self.pool is None else self.pool
            places = sorted({vec.place for vec in vectors if vec.site == site})
            batches = pooled_batches(adapter, pair_readings(adapter, pairs, pool), places)
            by_text = torch.stack(in_order((batch.indices, batch.values) for batch in batches))
            return dict(zip(places, by_text.unbind(1), strict=True))

        def control(name: str, kind: str, number: int, vec: SteeringVector) -> SteeringVector:
            # One shuffle of the labels serves a whole band, as one labelling made the real one.
            # Vectors at one place each get their own, or else their span would collapse.
            peers = [v for v in named[name].vectors if kind != "shuffled" or v.place == vec.place]
            index = peers.index(vec)
            key = noise_key(seed, f"{name}:{kind}:{index}", number)
            rng = torch.Generator().manual_seed(key % 2**32)
            if kind == "shuffled":
                pool = json.dumps("last" if vec.pool is None else vec.pool)
                read = features(vec.site, pool, json.dumps(vec.chat))[vec.place]
                values = _shuffled_difference(read, self._pairs(vectors), rng)
            elif kind == "random":
                values = torch.randn(vec.d_model, generator=rng, dtype=torch.float32)
            else:
                values = vec.values[torch.randperm(vec.d_model, generator=rng)]
            if vec.norm and not values.any():
                raise InputError("These pairs give no shuffled-label vector. Give more pairs.")
            return vec.replace(
                values=values * (vec.norm and vec.norm / values.norm()),
                kind="mixed" if kind == "random_support" else kind,
                **dict.fromkeys(("method", "split_half", "fingerprint")),
            )

        return {
            f"{name}: {kind}": [
                steering.randomised(partial(control, name, kind, number))
                for number in range(self.draws)
            ]
            for name, steering in named.items()
            for kind in self.kinds
            # An eraser may have many classes, and no pairs to shuffle.
            if kind == "random" or (kind != "prefix" and "erase" not in steering.modes)
        }

    def prompt_prefixes(
        self, vectors: Sequence[SteeringVector], chat: bool
    ) -> tuple[str, str] | None:
        if "prefix" not in self.kinds:
            return None
        if self.prefixes is not None:
            return self.prefixes[0], self.prefixes[1]
        pairs = self._pairs(vectors)
        if pairs.concept in CONCEPTS:
            return builtin_prefixes(pairs.concept, chat=chat)
        first = Text.of(pairs.positive[0]), Text.of(pairs.negative[0])
        plus, minus = (text.system for text in first)
        if not (plus and minus and plus != minus):
            lead = "Answer in the manner of this example: " if chat else ""
            plus, minus = (
                lead + (t.response.strip() or t.question if chat or t.chat else t) for t in first
            )
        return plus, minus

    def _pairs(self, vectors: Sequence[SteeringVector]) -> Pairs:
        if self.pairs is not None:
            return self.pairs
        if (concept := shared_concept(vectors)) is None:
            raise InputError(
                "The shuffled-label and prefix controls need the pairs behind the vectors. "
                "Pass controls=steerlens.Controls(pairs)."
            )
        return Pairs.builtin(concept)


def _shuffled_difference(features: Features, pairs: Pairs, rng: torch.Generator) -> Tensor:
    """Swap the labels of a random half of the texts, so that the concept cancels."""
    plus, minus = features.clone().split([len(pairs.positive), len(pairs.negative)])
    count = round(len(plus) * len(minus) / len(features))
    ours = torch.randperm(len(plus), generator=rng)[:count]
    theirs = ours if pairs.paired else torch.randperm(len(minus), generator=rng)[:count]
    plus[ours], minus[theirs] = minus[theirs], plus[ours]
    return plus.mean(0) - minus.mean(0)
