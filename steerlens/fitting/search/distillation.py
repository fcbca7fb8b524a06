"""What a teacher does, as vectors: `distil`, and `compress`, whose teacher is a vector."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import or_
from typing import Any

import torch

from steerlens.data import Pairs, check_pairs
from steerlens.data.chat import Conversation, prefixed
from steerlens.data.fingerprints import Fingerprint
from steerlens.data.texts import Text
from steerlens.data.tokenizing import encode
from steerlens.drawing import Shown, View
from steerlens.engine import Sampling, Workspace
from steerlens.engine.pooling import resolve_places
from steerlens.errors import InputError, NoEffectError, brief, check_count
from steerlens.fitting.extraction import calibrate
from steerlens.fitting.fine_tunes import base_and_tuned, shared_origin
from steerlens.fitting.search import blocks
from steerlens.fitting.search import samples as sampled
from steerlens.fitting.search.samples import Settings, answers, distinct_prompts
from steerlens.fitting.search.search import PREPARATION, Search, Teacher, share_matched
from steerlens.fitting.search.signs import largest
from steerlens.fitting.search.trials import LEAST_KL, Trials, positions
from steerlens.models import Adapter, Model, adapt
from steerlens.progress import progress
from steerlens.sites import DEFAULT_SITE, Place
from steerlens.stats.intervals import Interval
from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.fitting import as_vectors, fitted
from steerlens.vectors.vector import describe_blocks

_NORM_TEXTS = 32


@dataclass(frozen=True, repr=False)
class Distillation(Shown):
    """What `distil` found. Attach `intervention`, and scale it with `*`."""

    vectors: VectorSet
    matched: Interval
    """On held-out questions, the share of `kl` that the vectors remove."""
    kl: Interval
    """KL(teacher ‖ unsteered) a token, on the teacher's answers to those questions."""
    cut_short: bool = False
    """Whether Ctrl-C ended the search."""

    @property
    def intervention(self) -> Intervention:
        return Intervention(self.vectors)

    def view(self) -> View:
        return View(
            f"Vectors at {describe_blocks(list(self.vectors))} do {self.matched:.0%} of what the "
            f"teacher does, which is a KL of {self.kl.estimate:.2g} on held-out questions.",
            cautions=["The search was cut short, so vectors may do more."] * self.cut_short,
        )


@torch.inference_mode(False)
def distil(
    model: Model | None,
    system: str | tuple[str, str] | Model,
    questions: Iterable[str | Conversation] | None = None,
    *,
    layers: int | Iterable[int] | None = None,
    k: int | None = None,
    chat: bool | None = None,
    template: Mapping[str, Any] | None = None,
    max_new_tokens: int = 40,
    steps: int = 2,
    seed: int = 0,
) -> Distillation:
    """Find vectors under which the model answers as it does under a system prompt, or once tuned.

    Args:
        system: One prompt, or two opposite ones: the positive sign's and the negative sign's. Or
            a fine-tune of the model. For a `PeftModel`, `model` may be None.
        questions: What the model is asked, or on a base model what it continues. By default,
            varied built-in ones. An eighth are held out, and at most 512 are used.
        layers: By default, every block but the first.
        k: Find this many signs in all, of equal magnitude. By default, the vectors are dense.
        chat: Whether to use the chat template, as by default it does if there is one. Without,
            `system` is a prefix.
        template: The template's options, such as `{"enable_thinking": False}`.
        max_new_tokens: The length of the answers that are matched.
        steps: How many times the search goes over those answers.
    """
    tuned = isinstance(system, torch.nn.Module)
    adapter, teaching = base_and_tuned(model, system) if tuned else [adapt(model)] * 2
    settings = Settings(steps, seed, held_out=1 / 8, learning_rate=0.8)
    how = Sampling(max_new_tokens, temperature=1.0, top_p=0.95)
    prompts = distinct_prompts(adapter, questions, chat, template or {}, settings.seed)
    usual = range(min(1, adapter.n_layers - 1), adapter.n_layers)
    trials = Trials.at(
        adapter, resolve_places(adapter, usual if layers is None else layers, DEFAULT_SITE)
    )
    k = None if k is None else check_count("k", k, 1, trials.zeros().numel())
    plain = encode(adapter, prompts, room=max_new_tokens)
    teacher = Teacher([lambda sample: sample], Trials(teaching, (), Workspace(0)))
    if not tuned:
        prompted = [
            encode(adapter, [prefixed(adapter, p, prefix) for p in prompts], room=max_new_tokens)
            for prefix in _systems(system)
        ]
        teacher = Teacher.prompted(trials, [dict(zip(plain, r, strict=True)) for r in prompted])

    with progress(2 + PREPARATION + steps, "Distilling") as bar:
        samples = answers(teaching, teacher.poles, list(dict.fromkeys(plain)), how, settings)
        blank = _blank(adapter, trials, prompts)
        bar.update()
        search = Search(trials, teacher, samples, None, settings, bar.update)
        unmatched = sum(search.objective.losses(samples.searched, None))
        if unmatched < LEAST_KL * positions(samples.searched):
            raise NoEffectError(
                f"This {'fine-tune' if tuned else 'prompt'} hardly changes what the model says. "
                "Try a stronger one, or other questions."
            )
        values = search.find(blocks.norms_of(blank), k)
        matched, kl = share_matched(trials, teacher, samples.held_out, values)
        bar.update()
    kind = "dense" if k is None else "trained"
    vectors = blocks.filled(blank, values, kind=kind, **shared_origin(adapter, teaching))
    return Distillation(vectors, matched, kl, search.cut_short)


def _systems(system: object) -> list[str]:
    systems: list[Any] = list(system) if isinstance(system, tuple | list) else [system]
    if len(systems) not in (1, 2) or not all(isinstance(s, str) and s.strip() for s in systems):
        raise InputError(f"Give one prompt, or two opposite ones, or a model, not {brief(system)}.")
    if len(set(systems)) < len(systems):
        raise InputError("The two system prompts are the same. Give opposite ones, or only one.")
    return systems


def _blank(adapter: Adapter, trials: Trials, prompts: Sequence[str]) -> VectorSet:
    """Zeros that know their blocks' norms, and where they come from."""
    origin: dict[str, Any] = {
        "method": "distilled",
        "chat": Text.of(prompts[0]).chat,
        "fingerprint": Fingerprint.of(prompts).stored(),
    }
    each = zip(trials.places, trials.zeros(), strict=True)
    zeros = VectorSet(SteeringVector(row, place.layer, **origin) for place, row in each)
    return calibrate(adapter.model, zeros, prompts[:_NORM_TEXTS])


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
        samples = sampled.own_samples(adapter, sampled.impartial(adapter, pairs), settings)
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
