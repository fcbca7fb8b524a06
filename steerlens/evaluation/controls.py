"""Control conditions: what an effect should be read against."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import product
from typing import Any, Literal, get_args

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from steerlens.data import CONCEPTS, Pairs, builtin_prefixes, check_pairs
from steerlens.data.chat import chat_pairs
from steerlens.data.texts import Text, as_texts, is_templated
from steerlens.engine import Request, in_order, noise_key, run
from steerlens.engine.levels import all_ready
from steerlens.engine.likelihoods import costs, scale_for
from steerlens.engine.pooling import pooled_batches
from steerlens.engine.reading import Pool, pair_readings
from steerlens.errors import InputError, check_choice, check_count
from steerlens.evaluation.scoring.choosing import shared_concept
from steerlens.models import Adapter, has_place
from steerlens.sites import Component, Place
from steerlens.steering import Intervention
from steerlens.steering.operations import KnockOut
from steerlens.vectors import SteeringVector

Kind = Literal["random", "shuffled", "random_support", "unrelated", "prefix"]
Features = Float[Tensor, "text d_model"]
Among = Bool[Tensor, " width"]
Source = Callable[[SteeringVector, torch.Generator], Float[Tensor, " width"]]
"""The mean difference at a vector's place, under shuffled labels or for another concept."""


@dataclass(frozen=True)
class Controls:
    """Which controls a run adds. `controls=True` is `Controls()`.

    Attributes:
        pairs: The pairs behind the vectors. By default, those of the vectors' built-in concept.
        kinds: A "random" direction, the mean difference under "shuffled" labels, and the vector's
            own values on a "random_support", each at its norm; an "unrelated" concept's vector,
            at its KL; and a prompt "prefix".
        prefixes: The positive and the negative text to put before each prompt, or to make its
            system prompt in a chat. By default, the concept's or the pairs' own.
        pool: Where the shuffled-label vector is read. By default, where the vector was.
        draws: How many of each random control are drawn for each vector.
        unrelated: The other concept's pairs. By default, the least aligned built-in ones.
        equal_kl: Give the random controls the vector's KL too, and not its norm.
    """

    pairs: Pairs | None = None
    kinds: Sequence[Kind] = get_args(Kind)
    prefixes: tuple[str, str] | None = None
    pool: Pool | None = None
    draws: int = 5
    unrelated: Pairs | None = None
    equal_kl: bool = False

    def __post_init__(self) -> None:
        for kind in self.kinds:
            check_choice("A control", kind, get_args(Kind))
        check_count("draws", self.draws, 1, 1000)
        for pairs in (self.pairs, self.unrelated):
            if pairs is not None:
                check_pairs(pairs)
        if self.prefixes is not None and len(as_texts(self.prefixes, "prefix")) != 2:
            raise InputError("prefixes must be two texts: the positive one and the negative one.")

    def interventions(
        self,
        adapter: Adapter,
        named: Mapping[str, Intervention],
        seed: int,
        cost_texts: Callable[[], list[Request]],
        strength: float | None,
    ) -> tuple[dict[str, Intervention], dict[str, str], list[str]]:
        """The controls of `named`, the pool of each draw, and those that share a vector's KL.

        Each is the same procedure with other vectors. KLs are on `cost_texts`, at this `strength`.
        """
        vectors = [vec for steering in named.values() for vec in steering.vectors]
        reader, texts = _Reader(adapter, vectors), cache(cost_texts)

        def shuffled(vec: SteeringVector, rng: torch.Generator) -> Tensor:
            pairs, pool = self._pairs(vectors), vec.pool if self.pool is None else self.pool
            return _shuffled_difference(reader.features(pairs, vec, pool), pairs, rng)

        controls, pools, matched = {}, dict[str, str](), {}
        for (name, steering), kind in product(named.items(), self.kinds):
            # Other pairs or coordinates can stand in only for what is made of directions alone.
            operations = (edit.operation for edit in steering.edits)
            only_vectors = all(0 < len(each.vectors) == len(each.tensors()) for each in operations)
            if kind == "prefix" or not (kind == "random" or only_vectors):
                continue
            source: Source = shuffled
            labels = [f"{name}: {kind}"]
            if kind == "unrelated":
                source = reader.unrelated(steering.vectors[0], self.unrelated)
            else:
                pool = f"{name}: {kind}" + " at equal KL" * self.equal_kl
                labels = [f"{pool} #{number + 1}" for number in range(self.draws)]
                pools |= dict.fromkeys(labels, pool)
            for number, label in enumerate(labels):
                draw = RandomDraw(adapter, steering, kind, (seed, name, number), source)
                controls[label] = steering.randomised(draw)
                if steering.scales and (self.equal_kl or kind == "unrelated"):
                    matched[label] = steering
        controls = dict(zip(controls, all_ready(adapter, controls.values()), strict=True))
        kl_of = cache(lambda steering: _worse_kl(adapter, texts(), steering))
        for label, steering in matched.items():
            real, control = (
                each if strength is None else each.with_strength(strength)
                for each in (steering, controls[label])
            )
            controls[label] = _at_kl(control, kl_of(real), kl_of)
        return controls, pools, list(matched)

    def prompt_prefixes(
        self, vectors: Sequence[SteeringVector], chat: bool
    ) -> tuple[str, str] | None:
        if "prefix" not in self.kinds:
            return None
        if self.prefixes is not None:
            return self.prefixes[0], self.prefixes[1]
        if not vectors and self.pairs is None:  # Nothing says what a prompt should ask for.
            return None
        pairs = self._pairs(vectors)
        if pairs.concept in CONCEPTS:
            return builtin_prefixes(pairs.concept, chat=chat)
        plus, minus = (Text.of(side[0]).system for side in (pairs.positive, pairs.negative))
        if plus and minus and plus != minus:
            return plus, minus
        return as_example(pairs.positive[0], chat), as_example(pairs.negative[0], chat)

    def _pairs(self, vectors: Sequence[SteeringVector]) -> Pairs:
        if self.pairs is not None:
            return self.pairs
        if (concept := shared_concept(vectors)) is None:
            raise InputError(
                "The shuffled-label and prefix controls need the pairs behind the vectors. "
                "Pass controls=steerlens.Controls(pairs)."
            )
        return Pairs.builtin(concept)


class _Reader:
    """Reads pairs at the places of some vectors, and as those were read."""

    def __init__(self, adapter: Adapter, vectors: Sequence[SteeringVector]) -> None:
        self._adapter, self._places = adapter, sorted({vec.place for vec in vectors})
        self._read: dict[object, dict[Place, Features]] = {}

    def features(self, pairs: Pairs, vec: SteeringVector, pool: Pool | None) -> Features:
        if (key := (pairs, vec.site, repr(pool), repr(vec.chat))) not in self._read:
            adapter, places = self._adapter, [p for p in self._places if p.site == vec.site]
            if vec.chat is not None and not is_templated(pairs.positive[0]):
                pairs = chat_pairs(adapter.model, pairs, **vec.chat)
            read = pair_readings(adapter, pairs, "last" if pool is None else pool)
            batches = pooled_batches(adapter, read, places)
            by_text = torch.stack(in_order((batch.indices, batch.values) for batch in batches))
            self._read[key] = dict(zip(places, by_text.unbind(1), strict=True))
        return self._read[key][vec.place]

    def unrelated(self, first: SteeringVector, given: Pairs | None) -> Source:
        def difference(pairs: Pairs, vec: SteeringVector) -> Tensor:
            read = self.features(pairs, vec, "response" if vec.pool == "response" else None)
            return read[: len(pairs.positive)].mean(0) - read[len(pairs.positive) :].mean(0)

        def alignment(pairs: Pairs) -> float:
            return abs(float(torch.cosine_similarity(difference(pairs, first), first.values, 0)))

        others = (Pairs.builtin(name)[::7] for name in CONCEPTS if name != first.concept)
        chosen = given or min(others, key=alignment)
        return lambda vec, rng: difference(chosen, vec)


def _worse_kl(adapter: Adapter, texts: Sequence[Request], steering: Intervention) -> float:
    signs = [steering, -steering] if steering.signed else [steering]
    steerings = [each.on_any_text() for each in signs]
    requests = [replace(text, steering=each) for each in steerings for text in texts]
    kls = [found.kl for found in in_order(run(adapter, requests, costs()))]
    return float(np.reshape(kls, (len(signs), -1)).mean(1).max())


def _at_kl(control: Intervention, kl: float, kl_of: Callable[[Any], float]) -> Intervention:
    """Its strength stays that of the vector it stands for, so that any strength scales both."""
    factor = scale_for(kl, lambda scale: kl_of(scale * control)) if kl > 0 else 1.0

    def scaled(part: Any) -> Any:
        if not getattr(part, "resid_norm", None):
            return part * factor
        return (part * factor).replace(resid_norm=part.resid_norm * factor)

    return control.scaled(scaled)


def as_example(text: str, chat: bool) -> str:
    """One side of a pair, as the prefix that shows a model what is wanted."""
    side, lead = Text.of(text), "Answer in the manner of this example: " if chat else ""
    return lead + (side.response.strip() or side.question if chat or side.chat else side)


def _shuffled_difference(features: Features, pairs: Pairs, rng: torch.Generator) -> Tensor:
    """Swap the labels of a random half of the texts, so that the concept cancels."""
    plus, minus = features.clone().split([len(pairs.positive), len(pairs.negative)])
    count = round(len(plus) * len(minus) / len(features))
    ours = torch.randperm(len(plus), generator=rng, device="cpu")[:count]
    theirs = (
        ours if pairs.paired else torch.randperm(len(minus), generator=rng, device="cpu")[:count]
    )
    plus[ours], minus[theirs] = minus[theirs], plus[ours]
    return plus.mean(0) - minus.mean(0)


class RandomDraw:
    """One draw of a `kind` for `steering`. `which` is the seed, its name and the draw's number."""

    def __init__(
        self,
        adapter: Adapter,
        steering: Intervention,
        kind: str,
        which: tuple[int, str, int],
        source: Source,
    ) -> None:
        self._adapter, self._steering, self._kind = adapter, steering, kind
        self._which, self._source = which, source
        self._rng, self._tensors = self._generator("others"), dict[int, Tensor]()
        operations = [edit.operation for edit in steering.edits]
        self._taken = {each.part for each in operations if isinstance(each, KnockOut)}

    def vector(self, vec: SteeringVector) -> SteeringVector:
        # One shuffle of the labels serves a whole band, as one labelling made the real one.
        # Vectors at one place each get their own, or else their span would collapse.
        shuffles = self._kind in ("shuffled", "unrelated")
        peers = [each for each in self._steering.vectors if not shuffles or each.place == vec.place]
        rng, by_head = self._generator(peers.index(vec)), vec.values.view(vec.n_heads or 1, -1)
        # The coordinates of the heads in which it acts. At other sites than "z", that is all.
        used = (by_head.any(1, keepdim=True) | (vec.norm == 0)).expand_as(by_head).flatten()
        values = torch.zeros_like(vec.values)
        if shuffles:
            values[used] = self._source(vec, rng).float()[used]
        elif self._kind == "random":
            noise = torch.randn(int(used.sum()), generator=rng, dtype=torch.float32, device="cpu")
            values[_other_heads(vec, used, rng)] = noise
        else:
            order = torch.randperm(int(used.sum()), generator=rng, device="cpu")
            values[_other_heads(vec, used, rng)] = vec.values[used][order]
        if vec.norm and not values.any():
            raise InputError(f"The pairs give no vector for the {self._kind} control. Give others.")
        return vec.replace(
            values=values * (vec.norm and vec.norm / values.norm()),
            kind=self._kind if used.all() and self._kind != "random_support" else "mixed",
            **dict.fromkeys(("method", "split_half", "fingerprint")),
        )

    def tensor(self, like: Tensor) -> Tensor:
        """Each row points anywhere, and keeps its norm."""
        if id(like) not in self._tensors:
            noise = torch.randn(like.shape, generator=self._rng, device="cpu").to(like)
            self._tensors[id(like)] = F.normalize(noise, dim=-1) * like.norm(dim=-1, keepdim=True)
        return self._tensors[id(like)]

    def component(self, part: Component) -> Component:
        """Another of its kind, anywhere in the model."""
        heads = [None] if part.head is None else range(self._adapter.n_heads)
        alike = [Component(part.kind, n, h) for n in range(self._adapter.n_layers) for h in heads]
        present = [other for other in alike if has_place(self._adapter, other.place)]
        if not (free := [other for other in present if str(other) not in self._taken]):
            raise InputError(
                f"The model has too few other {part.kind}s for a control of as many. Knock out "
                "fewer, or leave controls out."
            )
        chosen = free[int(torch.randint(len(free), (), generator=self._rng, device="cpu"))]
        self._taken.add(str(chosen))
        return chosen

    def _generator(self, purpose: object) -> torch.Generator:
        seed, name, number = self._which
        key = noise_key(seed, f"{name}:{self._kind}:{purpose}", number)
        return torch.Generator().manual_seed(key % 2**32)


def _other_heads(vec: SteeringVector, used: Among, rng: torch.Generator) -> Among:
    """As many heads as are `used`, and others as far as there are any."""
    if used.all():
        return used
    by_head = used.view(vec.n_heads or 1, -1)
    order = (torch.rand(len(by_head), generator=rng, device="cpu") + by_head[:, 0]).argsort()
    chosen = torch.zeros_like(by_head)
    chosen[order[: by_head[:, 0].sum()]] = True
    return chosen.flatten()
