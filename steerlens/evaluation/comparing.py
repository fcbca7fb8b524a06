"""An evaluation's rows: the margin of each pair, and the KL divergence on each neutral text."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from steerlens.data import Pairs
from steerlens.data.chat import REQUEST, prefixed, template_options, templated
from steerlens.data.concepts import neutral_texts
from steerlens.data.texts import Text, as_texts, is_templated
from steerlens.data.tokenizing import Ids, common_start, encode, prompt_lengths
from steerlens.engine import Request, Tick, check_reached, likelihoods, run
from steerlens.engine.likelihoods import costs
from steerlens.errors import InputError, brief, warn
from steerlens.evaluation.controls import as_example
from steerlens.models import Adapter
from steerlens.stats.intervals import sampled_factors
from steerlens.steering import Intervention
from steerlens.storage.conditions import KEY, PREFIX, conditions_in
from steerlens.storage.folder import Manifest, RunKind, migrated_facts

COLUMNS = KEY | {"margin": "float64", "kl": "float64"}


class Item(NamedTuple):
    """A prompt and what follows it: both sides of a pair, or one neutral text."""

    prompt: Ids
    continuations: tuple[Ids, ...]
    shared: int = 0
    """How many tokens after the prompt both sides begin with."""


@dataclass(frozen=True)
class ComparisonJob:
    keys: pd.DataFrame
    items: list[Item]
    requests: list[list[Request]]
    """For each row, one for each of its item's continuations."""

    def run(self, adapter: Adapter, batch_size: int | None, tick: Tick) -> Iterator[pd.DataFrame]:
        if unmeasured := [row for row, requests in enumerate(self.requests) if not requests]:
            yield self._table(unmeasured)
        for sides in (2, 1):
            rows = [row for row, requests in enumerate(self.requests) if len(requests) == sides]
            if not rows:
                continue
            requests = [request for row in rows for request in self.requests[row]]
            read: Any = likelihoods(precise=True) if sides == 2 else costs()
            found = np.full((len(rows), sides), np.nan)
            for batch, measured in run(adapter, requests, read, batch_size):
                for index, likelihood in zip(batch, measured, strict=True):
                    if sides == 2:
                        shared = self.items[rows[index // sides]].shared
                        found.flat[index] = sum(likelihood.log_probs[shared:])
                    else:
                        found.flat[index] = likelihood.kl
                tick(len(batch) / sides)
                # A batch may end between the two sides of a pair.
                begun = np.unique(np.array(batch) // sides)
                done = begun[~np.isnan(found[begun]).any(1)]
                values = {"kl": found[done, 0]} if sides == 1 else {"margin": found[done] @ [1, -1]}
                if len(done):
                    yield self._table(np.array(rows)[done], **values)

    def _table(self, rows: Any, **values: Any) -> pd.DataFrame:
        return self.keys.iloc[rows].assign(**values).reindex(columns=[*COLUMNS]).astype(COLUMNS)


class Comparing:
    """The task of an evaluation. Each item's key is a hash of its tokens."""

    kind: RunKind = "evaluation"

    def __init__(self, adapter: Adapter, pairs: Pairs, neutral: Iterable[str] | bool) -> None:
        if not pairs.paired:
            raise InputError(
                "evaluate compares the two sides of each pair, and these texts are unpaired. "
                "Give pairs, or use probe or sweep."
            )
        self._adapter, self._suffix = adapter, pairs.unread_suffix
        sides = list(zip(pairs.texts[: len(pairs)], pairs.texts[len(pairs) :], strict=True))
        items, seen = self._pair_items(sides), Counter[Item]()
        self._texts: dict[str, tuple[Text, ...]] = {}
        self._items: dict[tuple[str, int], Item] = {}
        self._examples: set[str] = set()
        keys, unscorable = {}, []
        for number, (texts, item) in enumerate(zip(sides, items, strict=True)):
            if item.prompt:
                seen[item] += 1
                keys[number] = self._add("pair", texts, item, seen[item])
            else:
                unscorable.append(texts[0])
        _report_unscorable(unscorable, len(pairs))
        self.facts, self._count = pair_facts(pairs, keys), len(pairs)
        self._numbers = {key: number for number, key in keys.items()}
        given = _neutral(adapter, neutral, sides[0][0])
        for text, item in zip(given, self._neutral_items(given), strict=True):
            self._add("neutral", (text,), item, 1)
        self.keys, self.chat = dict.fromkeys(self._texts, 1), is_templated(sides[0][0])
        self._costed = given or _neutral(adapter, True, sides[0][0])

    def cost_texts(self) -> list[Request]:
        items = self._neutral_items(self._costed)
        return [Request(item.prompt, continuation=item.continuations[0]) for item in items]

    @property
    def longest(self) -> int:
        items = self._items.values()
        return max(len(item.prompt + ids) for item in items for ids in item.continuations)

    def check(self, steerings: Iterable[Intervention]) -> None:
        requests = []
        for steering in steerings:
            each = steering.for_each(self._count)
            for key, number in self._numbers.items():
                sides = self._requests(key, self._items[key, 0], each[number])
                longer = max(sides, key=lambda side: len(side.ids))  # enough to reach a position
                requests += [longer] if each[number].counts_only else sides
        check_reached(self._adapter, requests, likelihoods())

    def add_prefixes(self, prefixes: tuple[str, str]) -> None:
        """The prompting control. The pair that is its example would be copied, so is left out."""
        pairs = {key: self._texts[key] for key in self.facts}
        examples = ((key, as_example(t, is_templated(t))) for key in pairs for t in pairs[key])
        self._examples = {key for key, example in examples if example in prefixes}
        for sign, prefix in zip((1, -1), prefixes, strict=True):
            led = [[prefixed(self._adapter, t, prefix) for t in pair] for pair in pairs.values()]
            items = self._pair_items(led)
            self._items |= {(key, sign): item for key, item in zip(self.facts, items, strict=True)}

    def job(self, keys: pd.DataFrame, manifest: Manifest) -> ComparisonJob:
        conditions = conditions_in(keys)
        steerings = {c: c.steering(manifest.interventions) for c in set(conditions)}
        on_pairs = {c: steering.for_each(self._count) for c, steering in steerings.items()}
        on_neutral = {c: steering.on_any_text() for c, steering in steerings.items()}
        items, requests = [], []
        for key, condition in zip(keys["prompt"].tolist(), conditions, strict=True):
            item = self._items[key, 0]
            if condition.vector == PREFIX:
                item = self._items.get((key, condition.sign), item)
            items.append(item)
            number = self._numbers.get(key)
            steering = on_neutral[condition] if number is None else on_pairs[condition][number]
            copied = condition.vector == PREFIX and key in self._examples
            requests.append([] if copied else self._requests(key, item, steering))
        return ComparisonJob(keys, items, requests)

    @staticmethod
    def agrees(stored: pd.DataFrame, again: pd.DataFrame, tolerance: float) -> bool:
        first, second = (rows[["margin", "kl"]].fillna(0) for rows in (stored, again))
        return np.allclose(first, second, rtol=0, atol=4 * tolerance)

    def _requests(self, key: str, item: Item, steering: Intervention) -> list[Request]:
        sides = zip(item.continuations, self._texts[key], strict=True)
        return [Request(item.prompt, steering, continuation=ids, text=text) for ids, text in sides]

    def _add(self, kind: str, texts: tuple[Text, ...], item: Item, copy: int) -> str:
        key = f"{kind} {hashlib.sha256(repr((*item, copy)).encode()).hexdigest()[:16]}"
        self._texts[key], self._items[key, 0] = texts, item
        return key

    def _pair_items(self, sides: Sequence[Sequence[Text]]) -> list[Item]:
        texts = [pair[side].without(self._suffix) for side in (0, 1) for pair in sides]
        rows, count = encode(self._adapter, texts), len(sides)
        starts, items = prompt_lengths(self._adapter, texts, rows, paired=True), []
        for index, start in enumerate(starts[:count]):
            (plus, minus), (a, b) = texts[index::count], rows[index::count]
            if plus.prompt != minus.prompt or not (plus.response and minus.response):
                raise InputError(
                    f"{brief(plus)} and its negative are not two answers to one prompt, so their "
                    "probabilities cannot be compared. Give both sides the same prompt."
                )
            items.append(Item(a[:start], (a[start:], b[start:]), common_start(a, b) - start))
        return items

    def _neutral_items(self, texts: Sequence[Text]) -> list[Item]:
        """A text without a prompt has its first half for one."""
        rows = encode(self._adapter, texts) if texts else []
        if any(len(ids) < 2 for ids in rows):
            raise InputError("A neutral text needs at least two tokens. Give whole sentences.")
        lengths = zip(prompt_lengths(self._adapter, texts, rows), map(len, rows), strict=True)
        starts = [prompt if prompt < whole else whole // 2 for prompt, whole in lengths]
        return [Item(ids[:start], (ids[start:],)) for ids, start in zip(rows, starts, strict=True)]


def _neutral(adapter: Adapter, neutral: Iterable[str] | bool, like: Text) -> list[Text]:
    """Beside chat data, plain neutral texts become answers too."""
    if neutral is False:
        return []
    texts = map(Text.of, neutral_texts() if neutral is True else as_texts(neutral, "neutral text"))
    turns, options = [{"role": "user", "content": REQUEST}], template_options(like)
    plain = like.chat is None
    return [t if plain or is_templated(t) else templated(adapter, turns, t, options) for t in texts]


def _report_unscorable(texts: Sequence[str], count: int) -> None:
    if texts:
        message = (
            f"{len(texts):,} of {count:,} pairs, such as {brief(texts[0])}, differ in their first "
            "token, which has no probability in a model without BOS. Begin both sides alike."
        )
        if len(texts) == count:
            raise InputError(message)
        warn(f"{message} They are left out.", stacklevel=4)


def pair_facts(pairs: Pairs, keys: Mapping[int, str]) -> dict[str, dict[str, Any]]:
    """The facts of the pairs with these numbers, under their keys.

    A question, or a label of a sampled factor, is named by the key of its first pair. Unlike a
    number, that stays apart from those of other pairs in the same folder.
    """

    def named(labels: Iterable[Hashable]) -> dict[int, str]:
        listed = list(labels)
        firsts: dict[Hashable, str] = {}
        return {number: firsts.setdefault(listed[number], key) for number, key in keys.items()}

    factors = list(map(named, sampled_factors(pairs.with_template_groups().relations())))
    questions, digests = named(pairs.questions or ()), pairs.digests
    return {
        key: {
            "pair": number,
            "question_key": questions[number],
            "factors": [factor[number] for factor in factors],
            "digests": digests[number],
            "answer": pairs.letters[number] if pairs.letters else None,
        }
        for number, key in keys.items()
    }


def facts_table(facts: Mapping[str, Mapping[str, Any]]) -> pd.DataFrame:
    """A row for each pair, by its key."""
    current = {key: migrated_facts(record) for key, record in facts.items()}
    table = pd.DataFrame.from_dict(current, orient="index")
    # A folder may hold several sets of pairs, whose numbers would clash.
    return table if table["pair"].is_unique else table.assign(pair=range(len(table)))
