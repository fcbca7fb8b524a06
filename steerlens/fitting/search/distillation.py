"""`distil`: vectors that act as a system prompt does."""

from __future__ import annotations

import math
import random
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import numpy as np
import torch

from steerlens.data.chat import Conversation, chat_prompts, has_template, prefixed
from steerlens.data.concepts import builtin_questions
from steerlens.data.fingerprints import Fingerprint
from steerlens.data.texts import Text, as_list, as_texts, is_templated
from steerlens.data.tokenizing import Ids, encode
from steerlens.drawing import Shown, View
from steerlens.engine import Request, Sampling
from steerlens.engine.completions import own_texts
from steerlens.engine.reading import resolve_places
from steerlens.errors import InputError, NoEffectError, brief, check_count
from steerlens.fitting.extraction import calibrate
from steerlens.fitting.search import blocks
from steerlens.fitting.search.samples import Samples, Settings
from steerlens.fitting.search.search import PREPARATION, Objective, Search, Teacher
from steerlens.fitting.search.trials import LEAST_KL, Trials, Values, positions
from steerlens.models import Adapter, Model, adapt
from steerlens.progress import progress
from steerlens.sites import DEFAULT_SITE
from steerlens.stats.intervals import Interval, Resampler
from steerlens.steering import Intervention
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.vector import describe_blocks

_FEWEST_QUESTIONS, _MOST_QUESTIONS = 10, 512
_NORM_TEXTS = 32


@dataclass(frozen=True, repr=False)
class Distillation(Shown):
    """What `distil` found. Attach `intervention`, and scale it with `*`."""

    vectors: VectorSet
    matched: Interval
    """On held-out questions, the share of `kl` that the vectors remove."""
    kl: Interval
    """KL(prompted ‖ unsteered) a token, on the prompted model's answers to those questions."""

    @property
    def intervention(self) -> Intervention:
        return Intervention(self.vectors)

    def view(self) -> View:
        return View(
            f"Vectors at {describe_blocks(list(self.vectors))} do {self.matched:.0%} of what the "
            f"teacher does, which is a KL of {self.kl.estimate:.2g} on held-out questions."
        )


@torch.inference_mode(False)
def distil(
    model: Model,
    system: str | tuple[str, str],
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
    """Find vectors under which the model answers as it does under a system prompt.

    Args:
        system: One prompt, or two opposite ones: the positive sign's and the negative sign's.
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
    adapter, systems = adapt(model), _systems(system)
    settings = Settings(steps, seed, held_out=1 / 8, learning_rate=0.8)
    how = Sampling(max_new_tokens, temperature=1.0, top_p=0.95)
    prompts = _prompts(adapter, questions, chat, template or {}, settings.seed)
    usual = range(min(1, adapter.n_layers - 1), adapter.n_layers)
    trials = Trials.at(
        adapter, resolve_places(adapter, usual if layers is None else layers, DEFAULT_SITE)
    )
    k = None if k is None else check_count("k", k, 1, trials.zeros().numel())
    plain = encode(adapter, prompts, room=max_new_tokens)
    prompted = [
        encode(adapter, [prefixed(adapter, p, prefix) for p in prompts], room=max_new_tokens)
        for prefix in systems
    ]
    instead = [dict(zip(plain, rows, strict=True)) for rows in prompted]
    teacher = Teacher.prompted(trials, instead)

    with progress(2 + PREPARATION + steps, "Distilling") as bar:
        samples = _answers(adapter, instead, how, settings)
        blank = _blank(adapter, trials, prompts)
        bar.update()
        search = Search(trials, teacher, samples, None, settings, bar.update)
        unmatched = sum(search.objective.losses(samples.searched, None))
        if unmatched < LEAST_KL * positions(samples.searched):
            raise NoEffectError(
                "This prompt hardly changes what the model says. Try a stronger one."
            )
        values = search.find(blocks.norms_of(blank), k)
        matched, kl = _matched(trials, teacher, samples.held_out, values, settings)
        bar.update()
    kind = "dense" if k is None else "trained"
    return Distillation(blocks.filled(blank, values, kind=kind), matched, kl)


def _systems(system: object) -> list[str]:
    systems: list[Any] = list(system) if isinstance(system, tuple | list) else [system]
    if len(systems) not in (1, 2) or not all(isinstance(s, str) and s.strip() for s in systems):
        raise InputError(f"system must be one prompt, or two opposite ones, not {brief(system)}.")
    if len(set(systems)) < len(systems):
        raise InputError("The two system prompts are the same. Give opposite ones, or only one.")
    return systems


def _prompts(
    adapter: Adapter,
    questions: Iterable[str | Conversation] | None,
    chat: bool | None,
    options: Mapping[str, Any],
    seed: int,
) -> list[str]:
    """The distinct questions as the model reads them, in random order."""
    if chat is None:
        chat = has_template(adapter, options)
    if options and not chat:
        raise InputError("template= is for a chat template, and none is in use. Leave it out.")
    asked = builtin_questions(chat) if questions is None else questions
    listed: list[Any] = [asked] if isinstance(asked, str) else as_list(asked, "The questions")
    ready = all(isinstance(question, str) and is_templated(question) for question in listed)
    if options or (chat and not ready):
        listed = chat_prompts(adapter.model, listed, **options)
    prompts = list(dict.fromkeys(as_texts(listed, "question")))
    if len(prompts) < _FEWEST_QUESTIONS:
        raise InputError(
            f"distil needs at least {_FEWEST_QUESTIONS} different questions, so that it can hold "
            f"some out, not {len(prompts)}. Give more, or none for the built-in ones."
        )
    return random.Random(seed).sample(prompts, min(len(prompts), _MOST_QUESTIONS))


def _answers(
    adapter: Adapter, instead: Sequence[dict[Ids, Ids]], how: Sampling, settings: Settings
) -> Samples:
    """The prompted model's, by turns under each prompt. Few questions get several answers each."""
    questions = list(instead[0])
    total = max(len(questions), settings.samples)
    asked = list(islice(cycle(questions), total))
    read = [instead[number % len(instead)][ids] for number, ids in enumerate(asked)]
    answers = own_texts(adapter, read, how, settings.seed)
    samples = [replace(answer, prompt=ids) for ids, answer in zip(asked, answers, strict=True)]
    held_out = set(questions[: math.ceil(settings.held_out * len(questions))])
    return Samples(
        [sample for sample in samples if sample.prompt not in held_out],
        [sample for sample in samples if sample.prompt in held_out],
    )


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


def _matched(
    trials: Trials,
    teacher: Teacher,
    held_out: Sequence[Request],
    values: Values,
    settings: Settings,
) -> tuple[Interval, Interval]:
    """The share of the KL that is removed, and that KL, over the whole vocabulary."""
    rows: list[tuple[float, float, int]] = []
    for first in range(0, len(held_out), 2 * settings.batch):  # Whole tables take much memory.
        some = held_out[first : first + 2 * settings.batch]
        objective = Objective(trials, teacher, some)
        before, after = objective.losses(some, None), objective.losses(some, values)
        rows += zip(before, after, [len(s.continuation) for s in some], strict=True)
    questions = {sample.prompt: number for number, sample in enumerate(held_out)}
    resampler = Resampler([questions[sample.prompt] for sample in held_out])
    before, after, lengths = resampler.means(np.array(rows)).T
    return resampler.interval(1 - after / before, high=1), resampler.interval(before / lengths, 0)
