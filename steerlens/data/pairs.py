"""`Pairs`: the texts that define a concept."""

import hashlib
import warnings
from collections.abc import Hashable, Iterable, Sequence, Set
from dataclasses import dataclass, field
from itertools import compress
from numbers import Real
from typing import Any, Self

import numpy as np

from steerlens.data.concepts import fill_templates
from steerlens.data.entries import Entry, unread_suffix
from steerlens.data.layouts import Columns, one_table, two_files
from steerlens.data.relations import Flags, Relations
from steerlens.data.table import Table, check_rows
from steerlens.data.table_files import FileOptions, read_table
from steerlens.data.templates import template_groups
from steerlens.data.texts import Text, as_list, check_whole
from steerlens.errors import InputError, SteerlensWarning, brief, check_count
from steerlens.files import PathLike

_FINGERPRINT = 256  # texts


@dataclass(frozen=True, init=False, repr=False)
class Pairs:
    """Texts with a concept (`positive`) and without it (`negative`). Immutable.

    Attributes:
        paired: whether row i of both sides belong together, as they do by default.
        prompts: for each pair, the start of both texts, if they share it. The rest of a text is
            its response. Give one for each text, the positive ones first, if they do not.
        groups: for each pair, or each text if unpaired, one label per factor (say context and
            adjective), so that whole groups can be held out.
        concept: the name of the built-in set, if this is one.
        unread_suffix: an ending that extraction leaves out, such as the ")" of "(A)".
        conflicts: the texts that are on both sides.
    """

    positive: tuple[str, ...]
    negative: tuple[str, ...]
    paired: bool
    prompts: tuple[str, ...] | None
    groups: tuple[tuple[Hashable, ...], ...] | None
    concept: str | None
    unread_suffix: str
    conflicts: tuple[str, ...] = field(init=False)

    def __init__(
        self,
        positive: Iterable[str],
        negative: Iterable[str],
        *,
        paired: bool | None = None,
        prompts: Iterable[str] | None = None,
        groups: Iterable[Any] | None = None,
        concept: str | None = None,
        unread_suffix: str = "",
        _places: tuple[Sequence[str], Sequence[str]] | None = None,
    ) -> None:
        sides = _texts("positive", positive), _texts("negative", negative)
        paired = paired is None or bool(paired)
        if paired and len(sides[0]) != len(sides[1]):
            raise InputError(
                f"There are {len(sides[0]):,} positive texts and {len(sides[1]):,} negative ones. "
                "Give one of each per pair, or pass paired=False if the rows are unrelated."
            )
        if prompts is not None:
            sides = _prompted(_texts("prompts", prompts), *sides, paired)
        starts = [tuple(Text.of(text).prompt for text in side) for side in sides]
        rows = len(sides[0]) if paired else len(sides[0] + sides[1])
        if not isinstance(unread_suffix, str):
            raise InputError(f"unread_suffix must be a string, not {brief(unread_suffix)}.")
        vars(self).update(
            positive=sides[0],
            negative=sides[1],
            paired=paired,
            prompts=starts[0] if paired and starts[0] == starts[1] and all(starts[0]) else None,
            groups=None if groups is None else _groups(groups, rows, paired),
            concept=concept,
            unread_suffix=unread_suffix,
            conflicts=_conflicts(*sides),
        )
        if self.conflicts:
            message = self._describe_conflicts(_places)
            warnings.warn(message, SteerlensWarning, stacklevel=4 if _places else 2)

    @classmethod
    def builtin(cls, name: str = "sentiment") -> Self:
        """One of `CONCEPTS`: 200 pairs, as 20 contexts × 10 contrasts, with their groups."""
        positive, negative, groups = fill_templates(name)
        return cls(positive, negative, groups=groups, concept=name)

    @classmethod
    def read(
        cls,
        path: PathLike,
        negative_path: PathLike | None = None,
        *,
        positive: str | None = None,
        negative: str | None = None,
        text: str | None = None,
        label: str | None = None,
        positive_label: str | int | None = None,
        prompt: str | None = None,
        group: str | None = None,
        key: str | None = None,
        encoding: str = "utf-8",
        escapes: bool | None = None,
    ) -> Self:
        """Read CSV, TSV, Excel, JSON, JSON Lines or Parquet, or one file per side (text too).

        The columns are as for `from_table`. `key` chooses one of several lists or sheets, and
        `escapes` says whether a backslash and n in a text file stand for a line break.
        """
        columns = Columns(positive, negative, text, label, positive_label, prompt, group)
        how = FileOptions(encoding, key, escapes)
        if negative_path is not None:
            return cls._of(*two_files((path, negative_path), columns, how))
        return cls._of(*one_table(read_table(path, [*columns.headers.values()], how), columns))

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        positive: str | None = None,
        negative: str | None = None,
        text: str | None = None,
        label: str | None = None,
        positive_label: str | int | None = None,
        prompt: str | None = None,
        group: str | None = None,
    ) -> Self:
        """Pairs from a DataFrame, a `datasets.Dataset` or a list of dicts.

        The table has `positive` and `negative` columns, or `text` with a two-valued `label`, and
        may have a `prompt`. The arguments of those names choose other columns, and `group` names
        one whose rows are held out together. A cell holds a text or messages. `positive_label` is
        needed unless the positive side's label is 1, true or positive.
        """
        rows = Table.of(table)
        check_rows(rows.source, len(rows.rows))
        columns = Columns(positive, negative, text, label, positive_label, prompt, group)
        return cls._of(*one_table(rows, columns))

    @classmethod
    def _of(cls, positive: list[Entry], negative: list[Entry], paired: bool) -> Self:
        groups = [entry.group for entry in (positive if paired else positive + negative)]
        return cls(
            [entry.text for entry in positive],
            [entry.text for entry in negative],
            paired=paired,
            groups=groups if any(groups) else None,
            unread_suffix=unread_suffix(positive + negative),
            _places=([entry.place for entry in positive], [entry.place for entry in negative]),
        )

    @property
    def texts(self) -> list[Text]:
        """The positive texts and then the negative ones, each with its prompt and response."""
        return [Text.of(text) for text in self.positive + self.negative]

    @property
    def digests(self) -> list[str]:
        """A short hash of each of `texts`, which a chat template does not change."""
        said = (f"{text.question}\0{text.response.strip()}".encode() for text in self.texts)
        return [hashlib.blake2b(own, digest_size=5).hexdigest() for own in said]

    @property
    def fingerprint(self) -> str:
        """The lowest `digests`: a sample by which to tell later whether other pairs overlap."""
        return " ".join(sorted(set(self.digests))[:_FINGERPRINT])

    def split(self, fraction: float, seed: int = 0) -> tuple[Self, Self]:
        """Return (train, test), with about `fraction` in test, and nothing related on both sides.

        Pairs, duplicates, twins, groups and answers to one question stay together. Where factors
        cross, a pair that would share a label with both parts is left out.
        """
        if not (isinstance(fraction, Real) and 0 < fraction < 1):
            raise InputError(f"fraction is the test part's share, from 0 to 1, not {fraction!r}.")
        if (parts := self.divide(fraction, check_count("seed", seed, 0))) is None:
            raise InputError(
                "These texts cannot be split, because a part would be empty. Give more texts, "
                "in more groups, or pass paired=False if texts recur from pair to pair."
            )
        if left_out := int((~parts[0] & ~parts[1]).sum()):
            message = f"{left_out:,} texts share a group with both parts, and are in neither."
            warnings.warn(message, SteerlensWarning, stacklevel=2)
        grouped = self.with_template_groups() if left_out else self
        return grouped.select(parts[0]), grouped.select(parts[1])

    def divide(self, fraction: float, seed: int = 0) -> tuple[Flags, Flags] | None:
        """Which of `texts` are in each part of `split`, or None if it cannot be done."""
        # A recovered template may be too sparse to hold out. Groups that the caller gave must hold.
        for candidate in (self.with_template_groups(), self):
            if parts := candidate.relations().divide(fraction, np.random.default_rng(seed)):
                return parts
        return None

    def relations(self, identities: Sequence[Hashable] | None = None) -> Relations:
        return Relations.of(self.positive, self.negative, self.paired, self.groups, identities)

    def select(self, chosen: Flags) -> Self:
        """These pairs with only the `chosen` ones of `texts`."""
        return self.with_texts(
            compress(self.positive, chosen),
            compress(self.negative, chosen[len(self.positive) :]),
            self.groups and compress(self.groups, chosen),
        )

    def with_texts(
        self, positive: Iterable[str], negative: Iterable[str], groups: Iterable[Any] | None
    ) -> Self:
        """Other texts, of the same concept and to be read in the same way."""
        with warnings.catch_warnings(action="ignore", category=SteerlensWarning):  # said before
            return type(self)(
                positive,
                negative,
                paired=self.paired,
                groups=groups,
                concept=self.concept,
                unread_suffix=self.unread_suffix,
            )

    def with_template_groups(self) -> Self:
        """A copy grouped by context (the shared words) and contrast (the differing ones).

        Returns these same pairs if they already have groups, or do not form such a grid.
        """
        if self.groups is not None or not self.paired:
            return self
        groups = template_groups(self.positive, self.negative)
        if groups is None:
            return self
        return self.with_texts(self.positive, self.negative, groups)

    def __len__(self) -> int:
        """The number of pairs or, when unpaired, of texts on the smaller side."""
        return min(len(self.positive), len(self.negative))

    def __repr__(self) -> str:
        size = f"{len(self):,} pair{'s' * (len(self) != 1)}"
        if not self.paired:
            size = f"{len(self.positive):,} positive, {len(self.negative):,} negative, unpaired"
        name = f"{self.concept}, " if self.concept else ""
        return (
            f"Pairs({name}{size}: {brief(self.positive[0], 32)} vs {brief(self.negative[0], 32)})"
        )

    def _describe_conflicts(self, places: tuple[Sequence[str], Sequence[str]] | None) -> str:
        examples = []
        for text in self.conflicts[:3]:
            i, j = self.positive.index(text), self.negative.index(text)
            where = [places[0][i], places[1][j]] if places else [f"positive[{i}]", f"negative[{j}]"]
            examples.append(f"{brief(text)} ({' and '.join(dict.fromkeys(where))})")
        count = len(self.conflicts)
        subject = "1 text carries" if count == 1 else f"{count:,} texts carry"
        return (
            f"{subject} both labels: {'; '.join(examples)}{'; …' * (count > 3)}. Both copies are "
            "kept, and listed in Pairs.conflicts. Remove the wrong one if it is a mistake."
        )


def check_pairs(pairs: object) -> None:
    if not isinstance(pairs, Pairs):
        raise InputError(
            f"Expected Pairs, not {type(pairs).__name__}. Use Pairs(positive, negative), "
            "Pairs.read(path) or Pairs.builtin(name)."
        )


def _sequence(name: str, values: Any) -> list[Any]:
    if isinstance(values, Set):
        raise InputError(f"{name} must be a list, not set, which has no order.")
    return as_list(values, name)


def _texts(name: str, values: Iterable[str]) -> tuple[str, ...]:
    texts = _sequence(name, values)
    if not texts:
        raise InputError(f"{name} is empty. Give at least one text.")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"{name}[{index}] is {brief(text)}, not a string. Give only texts.")
        if not text.strip():
            raise InputError(f"{name}[{index}] is blank. Fill it in or remove it.")
        check_whole(text, f"{name}[{index}]")
    return tuple(text if isinstance(text, Text) else str(text) for text in texts)


def _check_count(name: str, values: Sequence[object], count: int, paired: bool) -> None:
    unit = "pair" if paired else "text"
    if len(values) != count:
        raise InputError(
            f"There are {len(values):,} {name} for {count:,} {unit}s. Give one per {unit}."
        )


def _prompted(
    prompts: tuple[str, ...], positive: tuple[str, ...], negative: tuple[str, ...], paired: bool
) -> tuple[tuple[str, ...], tuple[str, ...]]:
    texts, count = positive + negative, len(positive)
    each = prompts * 2 if paired and len(prompts) == count else prompts
    _check_count("prompts", each, len(texts), paired=False)
    for index, (prompt, text) in enumerate(zip(each, texts, strict=True)):
        if not (text.startswith(prompt) and text[len(prompt) :].strip()):
            raise InputError(
                f"prompts[{index % len(prompts)}], {brief(prompt)}, must start both texts of its "
                "pair and leave a response. Give full texts: the prompt followed by the response."
            )
    made = tuple(
        Text(text, prompt, Text.of(prompt).messages, Text.of(prompt).chat)
        for prompt, text in zip(each, texts, strict=True)
    )
    return made[:count], made[count:]


def _groups(values: Iterable[Any], count: int, paired: bool) -> tuple[tuple[Hashable, ...], ...]:
    groups = tuple(
        tuple(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else (labels,)
        for labels in _sequence("groups", values)
    )
    _check_count("groups", groups, count, paired)
    for index, labels in enumerate(groups):
        plain = all(isinstance(label, Hashable) for label in labels)
        if not labels or len(labels) != len(groups[0]) or not plain:
            raise InputError(
                f"groups[{index}] is {brief(labels)}. Give every pair the same number of labels, "
                "each a string or a number."
            )
    return groups


def _conflicts(positive: Sequence[str], negative: Sequence[str]) -> tuple[str, ...]:
    others = set(negative)
    return tuple(text for text in dict.fromkeys(positive) if text in others)
