"""`train`: the vectors with the most effect within a budget, rehearsed on real generations."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from steerlens.data import Pairs, check_pairs
from steerlens.data.tokenizing import Ids, decode
from steerlens.engine import Request, Sampling, Tick, completions, in_order, noise_key, run
from steerlens.engine.likelihoods import likelihood_slopes
from steerlens.errors import InputError, NoEffectError, check_count, check_nats, warn
from steerlens.evaluation.generating import repetition
from steerlens.evaluation.scoring import Scorer, as_scorers, pair_judge
from steerlens.evaluation.scoring.choosing import Spec
from steerlens.evaluation.tuning import DEFAULT_KL
from steerlens.fitting.extraction import extract
from steerlens.fitting.search import blocks
from steerlens.fitting.search.samples import Examples, Settings, examples, impartial, own_samples
from steerlens.fitting.search.search import PREPARATION, Search, Teacher
from steerlens.fitting.search.signs import largest
from steerlens.fitting.search.trials import BOTH_SIGNS, Trials, Values
from steerlens.models import Adapter, Model, adapt
from steerlens.progress import progress
from steerlens.sites import DEFAULT_SITE, Place, Site
from steerlens.steering import UNSTEERED, Intervention
from steerlens.vectors import VectorSet

_MOST_ROUNDS = 7
_NEAR = 1.2  # Rounds within this factor of a scale say what it costs.
_REACH = 1.3  # how far past a scale that has been tried the next may go
_REPETITION = 0.05  # the most that it may rise
_TRAINED, _MEAN = "trained", "mean_diff"
_FIRST_TRY = 0.15  # a strength for the mean difference, shared out among the blocks
MOST_LUCK = 0.02  # the chance that pairs of noise may have of passing for a concept
FEWEST_PAIRS = 7  # Fewer cannot agree better than that by any test.
_SHUFFLES = 4000


@dataclass(frozen=True)
class Budget:
    """What each sign may cost. A limit that was not given is infinite."""

    nll_cost: float
    kl: float

    @property
    def likely_kl(self) -> float:
        """A first guess at the KL on fixed samples that will use it up."""
        return min(1.1 * self.kl, 0.5 * self.nll_cost)

    @property
    def rounds(self) -> int:
        """How many it takes to know what is spent. An NLL is far noisier than a KL."""
        return 1 if math.isinf(self.nll_cost) else 3


class Rehearsal(NamedTuple):
    effect: float
    """The score that +v adds and −v takes away, with each sign brought to a KL of 1."""
    spent: Sequence[float]
    """The share of the budget that +v takes, and that −v does."""
    loops: bool


class Stage:
    """Tries vectors in rounds. Each round has its own noise, which all the vectors in it share."""

    def __init__(
        self,
        trials: Trials,
        prompts: Sequence[Ids],
        judge: Scorer | None,
        budget: Budget,
        settings: Settings,
        tick: Tick,
    ) -> None:
        self._trials, self._prompts, self._judge = trials, prompts, judge
        self._budget, self._settings, self._tick = budget, settings, tick
        self._unsteered: dict[int, Float[np.ndarray, "1 measure"]] = {}

    def decide(self, finalists: Mapping[str, Values]) -> tuple[str, Values]:
        """The finalist that steers most at equal KL without looping, at the scale it can afford."""
        first = {name: self.rehearse(values, 0) for name, values in finalists.items()}
        winner = max(first, key=lambda name: (not first[name].loops, first[name].effect))

        def trial(scale: float, number: int) -> Rehearsal:
            return self.rehearse(scale * finalists[winner], number) if number else first[winner]

        return winner, affordable_scale(trial, self._budget.rounds) * finalists[winner]

    def rehearse(self, values: Values, number: int) -> Rehearsal:
        """Round `number` under both signs. Without a judge, the effect is NaN."""
        if number not in self._unsteered:
            self._unsteered[number] = self._means([UNSTEERED], number)
        signed = [self._trials.steering(sign * values) for sign in BOTH_SIGNS]
        self._tick(2 * (number < self._budget.rounds))
        scores, nll_costs, kls, repeats = (self._means(signed, number) - self._unsteered[number]).T
        plus, minus = scores / np.sqrt(kls.clip(1e-12))
        spent = np.maximum(nll_costs / self._budget.nll_cost, kls / self._budget.kl)
        return Rehearsal(float(plus - minus), spent.tolist(), bool(repeats.max() > _REPETITION))

    def _means(
        self, steerings: Sequence[Intervention], number: int
    ) -> Float[np.ndarray, "steering measure"]:
        adapter, count = self._trials.adapter, self._settings.rehearsals
        prompts = islice(enumerate(cycle(self._prompts)), number * count, (number + 1) * count)
        requests = [
            Request(ids, steering, noise_key(self._settings.seed, "rehearsal", place))
            for place, ids in prompts
            for steering in steerings
        ]
        found = in_order(run(adapter, requests, completions(Sampling(), costs=True)))
        scores = np.full(len(found), math.nan)
        if self._judge is not None:
            asked = [adapter.tokenizer.decode(r.prompt, skip_special_tokens=True) for r in requests]
            scores = self._judge([decode(adapter, each.tokens) for each in found], asked)
        measures = [
            (score, each.nll, each.kl, repetition(each.tokens))
            for score, each in zip(scores, found, strict=True)
        ]
        return np.array(measures).reshape(count, len(steerings), -1).mean(0)


def affordable_scale(trial: Callable[[float, int], Rehearsal], rounds: int) -> float:
    """The scale at which real generations cost the worse sign its budget, and do not loop.

    `trial(scale, number)` is a round, and it takes `rounds` of them near a scale to know its cost.
    """
    scale, ceiling, fluent = 1.0, math.inf, []
    for number in range(_MOST_ROUNDS):
        found = trial(scale, number)
        if found.loops:
            scale = ceiling = scale / _REACH
            continue
        fluent.append((scale, found))
        near = [(tried, each) for tried, each in fluent if 1 / _NEAR < tried / scale < _NEAR]
        wanted = min(_within(near), ceiling)
        if len(near) >= rounds and 1 / _NEAR < wanted / scale < _NEAR:
            scales = [tried for tried, _ in near]
            # Never go above what was tried, and below it count only on a linear fall in cost.
            scale = min(wanted, max(scales), wanted**2 / min(scales))
            break
        scale = min(wanted, scale * _REACH)
    else:  # The rounds did not settle, so take only what has been seen to be affordable.
        affordable = [tried for tried, each in fluent if max(each.spent) <= 1]
        scale = max(affordable, default=scale / _REACH)
    if sum(found.effect for _, found in fluent) <= 0:
        raise NoEffectError(
            "The best vector does not steer real generations without making them loop. Try "
            "other blocks, more coordinates, or another budget."
        )
    return scale


def _within(rounds: Sequence[tuple[float, Rehearsal]]) -> float:
    """Fit cost = a × scale² to each sign. Over a short range, the true power hardly matters."""
    squares = np.array([scale**2 for scale, _ in rounds])
    worse = (squares @ np.array([found.spent for _, found in rounds])).max() / (squares @ squares)
    return math.sqrt(1 / worse) if worse > 0 else math.inf


@torch.inference_mode(False)
def train(
    model: Model,
    pairs: Pairs,
    layer: int | Iterable[int],
    *,
    max_nll_cost: float | None = None,
    max_kl: float | None = None,
    k: int | None = None,
    site: Site = DEFAULT_SITE,
    scorer: Spec | None = None,
    steps: int = 1,
    seed: int = 0,
) -> Any:
    """Return the vector for `layer` that steers most within a budget, or a set for several blocks.

    It comes at its own scale. If the mean difference steers better at equal KL, that is returned,
    and its `method` says so. Raises `NoEffectError` if nothing steers.

    Args:
        max_nll_cost, max_kl: What each of its two signs may cost, in nats: by default, a KL of 0.1.
        k: Find this many signs in all, of equal magnitude. By default, it is dense.
        scorer: Decides between the search's result and the mean difference, and takes no part in
            the search. By default, it is the pairs' judge.
        steps: How many times the search goes over its samples.
    """
    adapter, settings, budget = adapt(model), Settings(steps, seed), _budget(max_nll_cost, max_kl)
    means = _mean_differences(adapter, pairs, layer, site)
    trials = Trials.at(adapter, blocks.places_of(means))
    k = None if k is None else check_count("k", k, 1, trials.zeros().numel())
    texts, kl = impartial(adapter, pairs), budget.likely_kl
    # The first quarter of the blocks has little to say of meaning.
    teaching = Trials.at(adapter, [*map(Place, range(adapter.n_layers // 4, adapter.n_layers))])
    wanted = pairs_direction(
        teaching, examples(adapter, pairs, texts, settings.seed), settings.seed
    )
    judge = _judge(adapter, pairs, scorer)

    with progress(1 + PREPARATION + steps + 2 * (budget.rounds + 1), "Training") as bar:
        samples = own_samples(adapter, texts, settings)
        teacher = Teacher.steered(teaching, teaching.scaled(samples.few, wanted, kl))
        bar.update()
        search = Search(trials, teacher, samples, kl, settings, bar.update)
        finalists = {_TRAINED: search.find(blocks.norms_of(means), k)}
        if judge is not None and (rival := _rival(means, k)) is not None:
            finalists[_MEAN] = trials.scaled(samples.few, rival, kl)
        prompts = [sample.prompt for sample in samples.held_out + samples.searched]
        stage = Stage(trials, prompts, judge, budget, settings, bar.update)
        winner, values = stage.decide(finalists)

    fields: dict[str, Any] = {"kind": "dense" if k is None else "one_bit"}
    if k is None and len(means) > 1:  # Their proportions were set here, so the set stays joint.
        fields = {"kind": _TRAINED}
    if winner == _TRAINED:
        kind = "dense" if k is None else _TRAINED
        fields = {"kind": kind, "method": _TRAINED, "split_half": None}
    return blocks.as_asked(blocks.filled(means, values, **fields), layer)


def _rival(means: VectorSet, k: int | None) -> Values | None:
    """The mean differences at one strength, or their k largest signs if they have that many."""
    norms = blocks.norms_of(means)[:, None]
    values = F.normalize(blocks.values_of(means)) * norms * _FIRST_TRY / len(means)
    if k is None:
        return values
    return largest(values, k, one_bit=True) if k <= values.count_nonzero() else None


def _budget(max_nll_cost: float | None, max_kl: float | None) -> Budget:
    if max_nll_cost is None and max_kl is None:
        max_kl = DEFAULT_KL
    given = {"max_nll_cost": max_nll_cost, "max_kl": max_kl}
    for name, limit in given.items():
        if limit is not None:
            check_nats(name, limit)
    return Budget(*(math.inf if limit is None else limit for limit in given.values()))


def _mean_differences(
    adapter: Adapter, pairs: Pairs, layer: int | Iterable[int], site: Site
) -> VectorSet:
    check_pairs(pairs)
    if len(pairs) < FEWEST_PAIRS:
        raise InputError(
            f"train needs at least {FEWEST_PAIRS} pairs to tell a concept from noise, not "
            f"{len(pairs)}. Give a dozen or more, or use extract."
        )
    if layer is None:
        raise InputError("train needs a block, such as 9, or several, such as range(5, 10).")
    answered = all(text.prompt and text.response for text in pairs.texts)
    pool: Any = "response" if answered else "last"
    means = extract(adapter.model, pairs, layers=layer, site=site, pool=pool)
    if not blocks.values_of(means).any():
        raise NoEffectError(f"The two sides do not differ at block {min(means)}. Check the pairs.")
    return means


def _judge(adapter: Adapter, pairs: Pairs, scorer: Spec | None) -> Scorer | None:
    if scorer is not None:
        judge, *others = as_scorers(scorer)
        if others:
            raise InputError("train compares its finalists by one scorer. Give only one.")
    else:
        try:
            judge = pair_judge(pairs)
        except InputError as error:
            message = (
                "train has no judge for these pairs, so it cannot check its result against the "
                f"mean difference. Give scorer=, or compare the two with evaluate. Cause: {error}"
            )
            warn(message, stacklevel=4)
            return None
    if judge.follow is not None:
        judge.follow(adapter.device)
    return judge


def pairs_direction(trials: Trials, examples: Examples, seed: int) -> Values:
    """Vectors that favour the positive texts by one nat, with an equal part from each place."""
    texts, count = examples.positive + examples.negative, len(examples.positive)
    slopes = torch.stack(in_order(run(trials.adapter, texts, likelihood_slopes(trials.places))))
    if chance_of_difference(slopes.flatten(1), count, examples.paired, seed) > MOST_LUCK:
        raise NoEffectError(
            "These pairs differ no more than they do with their labels shuffled, so there is "
            "nothing to steer toward. Check the labels, or give pairs that differ in one way."
        )
    gradient = slopes[:count].mean(0) - slopes[count:].mean(0)
    return gradient / gradient.square().sum(1, keepdim=True).clamp(min=1e-30) / len(gradient)


def chance_of_difference(
    rows: Float[Tensor, "text feature"], count: int, paired: bool, seed: int
) -> float:
    """How often the first `count` rows lie as far from the others when labels are shuffled."""
    rng, others = torch.Generator().manual_seed(seed), len(rows) - count
    # At equal spread, a few loud channels cannot drown the others.
    standard = (rows - rows.mean(0)) / rows.std(0).clamp(min=1e-30)
    products = (standard @ standard.T).double()
    weights = products.new_tensor([1 / count] * count + [-1 / others] * others)
    luck = torch.rand(_SHUFFLES, len(rows), generator=rng, dtype=products.dtype, device="cpu")
    if paired:
        shuffled = weights * (luck[:, :count] < 0.5).repeat(1, 2).mul(2).sub(1)
    else:
        shuffled = weights[luck.argsort(1)]
    labellings = torch.cat([weights[None], shuffled])
    distances = ((labellings @ products) * labellings).sum(1)
    return float((distances >= distances[0] * (1 - 1e-5)).double().mean())
