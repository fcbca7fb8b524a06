"""`Pairs`: the texts that define a concept."""

import copy
import warnings
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, Self

from steerlens.errors import InputError, SteerlensWarning
from steerlens.files import PathLike
from steerlens.pairs.concepts import fill_templates
from steerlens.pairs.groups import template_groups
from steerlens.pairs.layouts import Columns, read_one_file, read_two_files
from steerlens.pairs.table import brief, report_invisible


@dataclass(frozen=True, init=False, repr=False)
class Pairs:
    """Texts with a concept (`positive`) and without it (`negative`). Immutable.

    Attributes:
        paired: whether row i of both sides belong together, as they do by default.
        prompts: for each pair, the start of both texts. The rest of a text is its response.
        groups: for each pair, one label per factor (say context and adjective), so that a
            probe can hold whole groups out.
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
        if not paired and (prompts is not None or groups is not None):
            raise InputError("prompts and groups describe pairs. Leave them out with paired=False.")
        if not isinstance(unread_suffix, str):
            raise InputError(f"unread_suffix must be a string, not {brief(unread_suffix)}.")
        vars(self).update(
            positive=sides[0],
            negative=sides[1],
            paired=paired,
            prompts=None if prompts is None else _prompts(prompts, *sides),
            groups=None if groups is None else _groups(groups, len(sides[0])),
            concept=concept,
            unread_suffix=unread_suffix,
            conflicts=_conflicts(*sides),
        )
        if self.conflicts:
            message = self._describe_conflicts(_places)
            warnings.warn(message, SteerlensWarning, stacklevel=3 if _places else 2)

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
        encoding: str = "utf-8",
    ) -> Self:
        """Read CSV, TSV, JSON, JSON Lines or Parquet, or one file per side (plain text too).

        One file holds `positive` and `negative` columns, CAA or persona records, or `text` with
        a two-valued `label`. The arguments of those names choose other columns.
        `positive_label` is needed unless the positive side's label is 1, true or positive.
        """
        columns = Columns(positive, negative, text, label, positive_label)
        if negative_path is None:
            sides = read_one_file(path, columns, encoding)
        else:
            sides = read_two_files(path, negative_path, columns, encoding)
        report_invisible(sides.positive + sides.negative)
        return cls(
            [cell.text for cell in sides.positive],
            [cell.text for cell in sides.negative],
            paired=sides.paired,
            prompts=sides.prompts,
            unread_suffix=sides.unread_suffix,
            _places=([c.place for c in sides.positive], [c.place for c in sides.negative]),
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
        grouped = copy.copy(self)  # Constructing again would repeat the warning about conflicts.
        vars(grouped).update(groups=groups)
        return grouped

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


def _sequence(name: str, values: Any) -> tuple[Any, ...]:
    # A string, a dict and a DataFrame all iterate, over the wrong things; a set has no order.
    unordered = isinstance(values, Mapping | Set) or hasattr(values, "columns")
    if isinstance(values, str | bytes) or unordered or not isinstance(values, Iterable):
        raise InputError(
            f"{name} must be a list, not {type(values).__name__} {brief(values)}. "
            "Put a single text in a list, and open files with Pairs.read."
        )
    return tuple(values)


def _texts(name: str, values: Iterable[str]) -> tuple[str, ...]:
    texts = _sequence(name, values)
    if not texts:
        raise InputError(f"{name} is empty. Give at least one text.")
    for index, text in enumerate(texts):
        if not isinstance(text, str):
            raise InputError(f"{name}[{index}] is {brief(text)}, not a string. Give only texts.")
        if not text.strip():
            raise InputError(f"{name}[{index}] is blank. Fill it in or remove it.")
    return tuple(map(str, texts))


def _check_one_per_pair(name: str, values: Sequence[object], count: int) -> None:
    if len(values) != count:
        raise InputError(
            f"There are {len(values):,} {name} for {count:,} pairs. Give one per pair."
        )


def _prompts(values: Iterable[str], *sides: Sequence[str]) -> tuple[str, ...]:
    prompts = _texts("prompts", values)
    _check_one_per_pair("prompts", prompts, len(sides[0]))
    for index, (prompt, *texts) in enumerate(zip(prompts, *sides, strict=True)):
        if not all(text.startswith(prompt) and text[len(prompt) :].strip() for text in texts):
            raise InputError(
                f"prompts[{index}], {brief(prompt)}, must start both texts of its pair and leave "
                "a response. Give full texts: the prompt followed by the response."
            )
    return prompts


def _groups(values: Iterable[Any], count: int) -> tuple[tuple[Hashable, ...], ...]:
    groups = tuple(
        tuple(labels) if isinstance(labels, Iterable) and not isinstance(labels, str) else (labels,)
        for labels in _sequence("groups", values)
    )
    _check_one_per_pair("groups", groups, count)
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
