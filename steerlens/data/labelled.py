"""`Labelled`: texts with a class or a number each."""

from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

import numpy as np
from jaxtyping import Shaped

from steerlens.data import arguments
from steerlens.data.arguments import Groups
from steerlens.data.fingerprints import digests_to_look_up
from steerlens.data.labels import Label, LabelKind, check_no_total, find_class, read_labels
from steerlens.data.layouts import ColumnOptions, labelled_headers, labelled_rows
from steerlens.data.pairs import Pairs
from steerlens.data.relations import Flags, Parts, Relations, SplitBy, Splittable
from steerlens.data.table_files import read_table
from steerlens.data.tables import Table
from steerlens.data.texts import Text
from steerlens.errors import InputError, brief, check_type, listing, unwarned
from steerlens.files import PathLike


@dataclass(frozen=True, init=False, repr=False)
class Labelled(Splittable):
    """Texts with classes or numbers. Immutable. `Pairs` is the two-class case: see `of`.

    Attributes:
        kind: "classes" or "numbers". It must be given for whole numbers with over two values.
        groups: for each text, one label per factor, so that whole groups can be held out.
        paired: whether the two halves of `texts` are the sides of pairs, row by row.
        concept, unread_suffix: as for `Pairs`.
    """

    texts: tuple[Text, ...]
    labels: tuple[Label, ...]
    kind: LabelKind
    groups: Groups | None
    paired: bool
    concept: str | None
    unread_suffix: str

    def __init__(
        self,
        texts: Iterable[str],
        labels: Iterable[Any],
        *,
        groups: Iterable[Any] | None = None,
        kind: LabelKind | None = None,
        _places: Sequence[str] | None = None,
    ) -> None:
        listed = arguments.checked_texts("texts", texts)
        given = arguments.ordered_list("labels", labels)
        arguments.check_one_each("labels", given, len(listed), "text")
        places = _places or [f"labels[{index}]" for index in range(len(given))]
        values, kind = read_labels(given, places, kind)
        listed, _, unread_suffix = arguments.read_by_letter(listed, (), paired=False)
        groups = None if groups is None else arguments.checked_groups(groups, len(listed), "text")
        self._set(texts=tuple(map(Text.of, listed)), labels=values, kind=kind, groups=groups)
        self._set(unread_suffix=unread_suffix, paired=False, concept=None)
        if kind == "classes":
            arguments.report_conflicts(listed, values, places, stacklevel=4 if _places else 2)
        else:
            check_no_total(listed, values, places)

    @classmethod
    def of(cls, data: "Labelled | Pairs") -> "Labelled":
        """`Pairs` as the classes "negative" and "positive", with the same texts and relations."""
        if isinstance(data, Labelled):
            return data
        check_type(data, Labelled | Pairs, "Use Labelled(texts, labels) or Labelled.read(path).")
        return object.__new__(cls)._set(
            texts=tuple(data.texts),
            labels=("positive",) * len(data.positive) + ("negative",) * len(data.negative),
            kind="classes",
            groups=data.text_groups,
            paired=data.paired,
            concept=data.concept,
            unread_suffix=data.unread_suffix,
        )

    @classmethod
    def read(
        cls, path: PathLike, *, key: str | None = None, encoding: str = "utf-8", **columns: Any
    ) -> Self:
        """Read CSV, TSV, Excel, JSON, JSON Lines or Parquet, with the options of `from_table`.

        `key` chooses one of several lists or sheets.
        """
        headers = labelled_headers(columns.get("text"), columns.get("label"))
        return cls.from_table(read_table(path, headers, (encoding, key, None)), **columns)

    @classmethod
    def from_table(
        cls,
        table: Any,
        *,
        text: str | None = None,
        label: str | None = None,
        prompt: str | None = None,
        group: str | None = None,
        kind: LabelKind | None = None,
    ) -> Self:
        """Texts and labels from a DataFrame, a `datasets.Dataset` or a list of dicts.

        The table has `text` and `label` columns, and may have a `prompt`. The arguments of those
        names choose other columns, and `group` names one whose rows are held out together.
        """
        columns = ColumnOptions(text=text, label=label, prompt=prompt, group=group)
        entries, labels = labelled_rows(Table.of(table), columns)
        texts, places, groups = zip(*entries, strict=True)
        return cls(texts, labels, groups=groups if group else None, kind=kind, _places=places)

    @property
    def classes(self) -> tuple[Label, ...] | None:
        """The distinct classes in sorted order, or None for numbers."""
        return tuple(sorted(set(self.labels))) if self.kind == "classes" else None

    @property
    def targets(self) -> Shaped[np.ndarray, " text"]:
        """For each text, its index in `classes`, or its number as a float."""
        if (classes := self.classes) is None:
            return np.array(self.labels, float)
        indices = {label: index for index, label in enumerate(classes)}
        return np.array([indices[label] for label in self.labels])

    @property
    def digests(self) -> list[list[str]]:
        """For each text, the hashes that `held_out` looks up."""
        return [digests_to_look_up([text]) for text in self.texts]

    def pairs(self, label: Any, against: Any = None) -> Pairs:
        """One class as the positive side, against all the others or the one named."""
        if (classes := self.classes) is None:
            raise InputError(
                "These labels are numbers, so they have no sides. Make classes of them, as in "
                "Labelled(data.texts, data.targets > 3).pairs(True)."
            )
        positive = find_class(label, classes)
        negative = set(classes) if against is None else {find_class(against, classes)}
        if not (negative := negative - {positive}):
            raise InputError(f"{brief(label)} cannot be both sides. Name two different classes.")
        plus = [row for row, found in enumerate(self.labels) if found == positive]
        minus = [row for row, found in enumerate(self.labels) if found in negative]
        grouped_rows = plus if self.paired else plus + minus
        with unwarned():  # said before
            return Pairs(
                [self.texts[row] for row in plus],
                [self.texts[row] for row in minus],
                paired=self.paired,
                groups=self.groups and [self.groups[row] for row in grouped_rows],
                concept=self.concept if positive == "positive" else None,
                unread_suffix=self.unread_suffix,
            )

    def divide(self, fraction: float, seed: int = 0, by: SplitBy = None) -> Parts | None:
        self.check_classes(2, "A split")
        return super().divide(fraction, seed, by)

    def check_classes(self, least: int, purpose: str) -> None:
        """Raise unless the labels vary, and each class has `least` unrelated texts."""
        if len(set(self.labels)) < 2:
            raise InputError(f"{purpose} needs different labels, and these all have one label.")
        if self.kind == "numbers" or least < 2:
            return
        related = self.relations()
        clusters = related.independent if len(related.factors) == 1 else related.units
        sizes = Counter(label for label, _ in set(zip(self.labels, clusters, strict=True)))
        if small := sorted(label for label, size in sizes.items() if size < least):
            raise InputError(
                f"{purpose} needs {least} unrelated texts of each class, and has fewer of "
                f"{listing(small)}. Duplicates, twins and the texts of a group count once. Add "
                "texts, or leave those classes out."
            )

    def relations(self, identities: Sequence[Hashable] | None = None) -> Relations:
        numbers = self.kind == "numbers"
        return Relations.of(self.texts, self.targets, self.paired, self.groups, identities, numbers)

    def select(self, chosen: Flags) -> Self:
        """Only the `chosen` texts."""
        if not np.any(chosen):
            raise InputError("No text is chosen. Choose at least one.")
        half = len(self) // 2
        return copy(self)._set(
            texts=tuple(compress(self.texts, chosen)),
            labels=tuple(compress(self.labels, chosen)),
            groups=self.groups and tuple(compress(self.groups, chosen)),
            paired=self.paired and np.array_equal(chosen[:half], chosen[half:]),
        )

    def with_texts(self, texts: Iterable[str]) -> Self:
        """The same labels and groups, on these forms of the texts."""
        return copy(self)._set(texts=tuple(map(Text.of, texts)))

    def with_template_groups(self) -> Self:
        """As `Pairs.with_template_groups`. Only texts that came from pairs can form a grid."""
        if self.groups is not None or not self.paired:
            return self
        groups = self.pairs("positive").with_template_groups().text_groups
        return self if groups is None else copy(self)._set(groups=groups)

    def _set(self, **fields: Any) -> Self:
        """Unchecked, since the classes of a part of the data may be small."""
        vars(self).pop("fingerprint", None)
        vars(self).update(fields)
        return self

    def __len__(self) -> int:
        return len(self.texts)

    def __repr__(self) -> str:
        if (classes := self.classes) is None:
            labels = f"numbers from {min(self.labels):g} to {max(self.labels):g}"
        else:
            labels = f"{len(classes):,} classes: {listing(classes, 5)}"
        return f"Labelled({len(self):,} texts, {labels})"
