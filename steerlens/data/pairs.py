"""`Pairs`: the texts that define a concept."""

from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Integral
from typing import Any, Self, overload

import numpy as np

from steerlens.data import arguments
from steerlens.data.arguments import Groups
from steerlens.data.concepts import fill_templates
from steerlens.data.entries import Entry
from steerlens.data.fingerprints import digests_to_look_up
from steerlens.data.layouts import ColumnOptions, one_table, two_files
from steerlens.data.relations import Flags, Relations, Splittable, codes, template_groups
from steerlens.data.table_files import read_table
from steerlens.data.tables import Table
from steerlens.data.texts import Text
from steerlens.errors import InputError, brief, check_type, unwarned
from steerlens.files import PathLike


@dataclass(frozen=True, init=False, repr=False)
class Pairs(Splittable):
    """Texts with a concept (`positive`) and without it (`negative`). Immutable.

    Give the two sides, or one list of (positive, negative).

    Attributes:
        paired: whether row i of both sides belong together, as they do by default.
        prompts: for each pair, the start of both texts, if they share it. The rest of a text is
            its response. Give one for each text, the positive ones first, if they do not.
        groups: for each pair, or each text if unpaired, one label per factor (say context and
            adjective), so that whole groups can be held out.
        concept: the name of the built-in set, if this is one.
        unread_suffix: an ending that extraction leaves out, by default the ")" of answers such
            as "(A)".
        conflicts: the texts that are on both sides.
    """

    positive: tuple[str, ...]
    negative: tuple[str, ...]
    paired: bool
    prompts: tuple[str, ...] | None
    groups: Groups | None
    concept: str | None
    unread_suffix: str
    conflicts: tuple[str, ...] = field(init=False)

    def __init__(
        self,
        positive: Iterable[str] | Iterable[Sequence[str]],
        negative: Iterable[str] | None = None,
        *,
        paired: bool | None = None,
        prompts: Iterable[str] | None = None,
        groups: Iterable[Any] | None = None,
        concept: str | None = None,
        unread_suffix: str | None = None,
        _places: Sequence[str] | None = None,
    ) -> None:
        given: Any = arguments.unzipped(positive) if negative is None else (positive, negative)
        plus, minus = map(arguments.checked_texts, ("positive", "negative"), given)
        paired = paired is None or bool(paired)
        if paired and len(plus) != len(minus):
            raise InputError(
                f"There are {len(plus):,} positive texts and {len(minus):,} negative ones. "
                "Give one of each per pair, or pass paired=False if the rows are unrelated."
            )
        if prompts is not None:
            plus, minus = arguments.with_prompts(prompts, plus, minus, paired)
        if unread_suffix is None:
            plus, minus, unread_suffix = arguments.read_by_letter(plus, minus, paired)
        if not isinstance(unread_suffix, str):
            raise InputError(f"unread_suffix must be a string, not {brief(unread_suffix)}.")
        if groups is not None:
            count, unit = (len(plus), "pair") if paired else (len(plus + minus), "text")
            groups = arguments.checked_groups(groups, count, unit)
        starts, others = (tuple(Text.of(text).prompt for text in side) for side in (plus, minus))
        negatives = set(minus)
        vars(self).update(
            positive=plus,
            negative=minus,
            paired=paired,
            prompts=starts if paired and starts == others and all(starts) else None,
            groups=groups,
            concept=concept,
            unread_suffix=unread_suffix,
            conflicts=tuple(text for text in dict.fromkeys(plus) if text in negatives),
        )
        if self.conflicts:
            sides = [True] * len(plus) + [False] * len(minus)
            typed = {"positive": plus, "negative": minus}.items()
            places = _places or [f"{name}[{n}]" for name, side in typed for n in range(len(side))]
            arguments.report_conflicts(plus + minus, sides, places, stacklevel=4 if _places else 2)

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
        key: str | None = None,
        encoding: str = "utf-8",
        escapes: bool | None = None,
        **columns: Any,
    ) -> Self:
        """Read CSV, TSV, Excel, JSON, JSON Lines or Parquet, or one file per side (text too).

        `columns` are the options of `from_table`. `key` chooses one of several lists or sheets,
        and `escapes` says whether a backslash and n in a text file stand for a line break.
        """
        given, how = ColumnOptions(**columns), (encoding, key, escapes)
        if negative_path is not None:
            return cls._of(*two_files((path, negative_path), given, how))
        return cls._of(*one_table(read_table(path, given.headers, how), given))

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
        needed unless the positive side's label is 1, true or positive. A `question` with `choices`
        and a key, or with scored `targets`, pairs its right answer with each of the others.
        """
        columns = ColumnOptions(positive, negative, text, label, positive_label, prompt, group)
        return cls._of(*one_table(Table.of(table), columns))

    @classmethod
    def _of(cls, positive: list[Entry], negative: list[Entry], paired: bool) -> Self:
        (texts, places, labels), count = zip(*positive, *negative, strict=True), len(positive)
        groups = (labels[:count] if paired else labels) if any(labels) else None
        return cls(texts[:count], texts[count:], paired=paired, groups=groups, _places=places)

    @property
    def texts(self) -> list[Text]:
        """The positive texts and then the negative ones, each with its prompt and response."""
        return [Text.of(text) for text in self.positive + self.negative]

    @property
    def text_groups(self) -> Groups | None:
        """The groups of each of `texts`."""
        return self.groups + self.groups if self.groups and self.paired else self.groups

    @cached_property
    def questions(self) -> tuple[int, ...] | None:
        """For each pair, the number of its question. None if the texts are unpaired.

        Pairs that set one right answer against different wrong ones share a question.
        """
        return tuple(codes(self.positive).tolist()) if self.paired else None

    @cached_property
    def letters(self) -> tuple[str, ...] | None:
        """For each pair, the right letter, if all the answers are letters such as "(A)" or "A"."""
        return arguments.right_letters(self.positive, self.negative) if self.paired else None

    @property
    def multiple_choice(self) -> bool:
        """Whether the answers are letters, or some prompt has several wrong answers."""
        if self.letters is not None:
            return True
        if not (self.paired and any(text.question for text in self.texts)):
            return False
        return len({*zip(self.positive, self.negative, strict=True)}) > len({*self.positive})

    @property
    def digests(self) -> list[list[str]]:
        """For each pair, or each of `texts` if unpaired, the hashes that `held_out` looks up."""
        sides = (self.positive, self.negative) if self.paired else (self.texts,)
        return [digests_to_look_up(row) for row in zip(*sides, strict=True)]

    def relations(self, identities: Sequence[Hashable] | None = None) -> Relations:
        sides = np.repeat([1, 0], [len(self.positive), len(self.negative)])
        return Relations.of(self.texts, sides, self.paired, self.text_groups, identities)

    def select(self, chosen: Flags) -> Self:
        """These pairs with only the `chosen` ones of `texts`."""
        return self._at(*map(np.flatnonzero, np.split(chosen, [len(self.positive)])))

    def _at(self, plus: np.ndarray, minus: np.ndarray) -> Self:
        rows = plus if self.paired else [*plus, *len(self.positive) + minus]
        sides = [self.positive[row] for row in plus], [self.negative[row] for row in minus]
        return self.with_texts(*sides, self.groups and [self.groups[row] for row in rows])

    def with_texts(
        self, positive: Iterable[str], negative: Iterable[str], groups: Iterable[Any] | None
    ) -> Self:
        """Other texts, of the same concept and to be read in the same way."""
        kept = {name: getattr(self, name) for name in ("paired", "concept", "unread_suffix")}
        with unwarned():  # said before
            return type(self)(positive, negative, groups=groups, **kept)

    def with_template_groups(self) -> Self:
        """A copy grouped by context (the shared words) and contrast (the differing ones).

        Returns these same pairs if they have groups, are multiple choice, or form no such grid.
        """
        if self.groups is not None or not self.paired or self.multiple_choice:
            return self
        groups = template_groups(self.positive, self.negative)
        return self if groups is None else self.with_texts(self.positive, self.negative, groups)

    def __len__(self) -> int:
        """The number of pairs or, when unpaired, of texts on the smaller side."""
        return min(len(self.positive), len(self.negative))

    @overload
    def __getitem__(self, index: int) -> tuple[str, str]: ...
    @overload
    def __getitem__(self, index: slice | Sequence[int] | np.ndarray) -> Self: ...
    def __getitem__(self, index: Any) -> tuple[str, str] | Self:
        """One pair's two texts, or the pairs that a slice, a list of numbers or a mask picks.

        Of unpaired texts, a slice takes that part of each side.
        """
        if not (self.paired or isinstance(index, slice)):
            raise InputError(
                "These texts are unpaired. Slice them, or index .positive or .negative."
            )
        if isinstance(index, Integral):
            return self.positive[int(index)], self.negative[int(index)]
        return self._at(*(np.arange(len(side))[index] for side in (self.positive, self.negative)))

    def __repr__(self) -> str:
        size = "1 pair" if len(self) == 1 else f"{len(self):,} pairs"
        if not self.paired:
            size = f"{len(self.positive):,} positive, {len(self.negative):,} negative, unpaired"
        name = f"{self.concept}, " if self.concept else ""
        first = " vs ".join(brief(side[0], 32) for side in (self.positive, self.negative))
        return f"Pairs({name}{size}: {first})"


def check_pairs(pairs: object) -> None:
    check_type(pairs, Pairs, "Use Pairs(positive, negative), Pairs.read(path) or Pairs.builtin().")
