"""From the arguments of `Intervention` to its edits."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import pandas as pd

from steerlens.data import Labelled, Pairs
from steerlens.data.texts import Text, as_texts
from steerlens.errors import InputError, check_choice
from steerlens.sites import Site
from steerlens.steering.edit import Edit, Everywhere
from steerlens.steering.operation import MeasuredLevels, Operation, Reference
from steerlens.steering.operations import Ablate, Add, Cap, Clamp, Function, Level, Mode
from steerlens.steering.tokens import Positions
from steerlens.vectors import SteeringVector
from steerlens.vectors.checks import check_layer, check_number, is_number
from steerlens.vectors.fitting import check_same_space

Levels = float | Mapping[int, float] | Iterable[str] | Pairs | Labelled
Sites = tuple[Site, ...] | Everywhere

_MODE_OF_OPTION = {"amount": "ablate", "to": "ablate", "limit": "cap", "quantile": "cap"}


@dataclass(frozen=True)
class EditOptions:
    layers: Any
    sites: Any
    mode: Mode
    positions: Positions | None
    keep_norm: bool
    amount: float | None
    to: Any
    limit: Any
    quantile: float | None
    when: Any

    def __post_init__(self) -> None:
        if not callable(self.mode):
            check_choice("mode", self.mode, ("add", "ablate", "clamp", "cap"))
        for option, owner in _MODE_OF_OPTION.items():
            if getattr(self, option) is not None and self.mode != owner:
                raise InputError(
                    f"This mode takes no {option}. Leave it out, or use mode={owner!r}."
                )
        if self.mode == "cap" and self.limit is None:
            raise InputError(
                'Give a limit: Intervention(vec, mode="cap", limit=texts, quantile=0.9).'
            )
        if self.mode == "cap" and (self.quantile is None) != (self._reference is None):
            raise InputError("limit=texts and quantile= go together. Give both, or a number alone.")
        if self.quantile is not None and not 0 <= check_number("quantile", self.quantile) <= 1:
            raise InputError(f"quantile must be from 0 to 1, not {self.quantile!r}.")
        if not (self.when is None or hasattr(self.when, "as_test")):
            raise InputError("when takes a monitor, or a probe such as probe(model, pairs)[8].")

    def edits(self, vectors: Sequence[SteeringVector]) -> list[Edit]:
        if self.layers is not None and len(vectors) > 1 and self.mode != "ablate":
            raise InputError(
                "layers= applies one vector at several blocks. To give each block its own, "
                "pass a slice of the set, such as vectors[5:10]."
            )
        edits = [edit for vec in vectors for edit in self._edits_of(vec)]
        if (
            hasattr(self.to, "keys")
            and not self._reference
            and max(Counter(map(self._blocks, vectors)).values()) > 1
        ):
            raise InputError(
                "to= has one level for each block, but several vectors act at a block. Give "
                "to=texts, which measures each vector's own."
            )
        return edits

    def _edits_of(self, vec: SteeringVector) -> list[Edit]:
        blocks, sites = self._blocks(vec), self._sites(vec)
        check_same_space(vec, blocks, sites)
        operation = self._operation(vec, sites)
        for layer in () if blocks == "all" else blocks:
            # A negative block is checked once the model's depth is known.
            if layer >= 0 and not operation.unmeasured([layer]):
                operation.at(layer)
        groups = [sites]
        if sites != "all" and operation.unmeasured([0]):  # Each site will have its own levels.
            groups = [(site,) for site in sites]
        when = self.when and self.when.as_test()
        plain = [Edit.of(operation, blocks, some, self.positions) for some in groups]
        return [replace(edit, keep_norm=bool(self.keep_norm), when=when) for edit in plain]

    def _operation(self, vec: SteeringVector, sites: Sites) -> Operation:
        if callable(self.mode):
            return Function(vec, self.mode)
        if self.mode == "ablate":
            amount = 1.0 if self.amount is None else check_number("amount", self.amount)
            return Ablate(vec, *self._level(vec, sites), amount)
        if self.mode == "cap":
            return Cap(vec, *self._level(vec, sites))
        return Add(vec) if self.mode == "add" else Clamp(vec)

    @property
    def _given_level(self) -> tuple[str, Any]:
        return ("limit", self.limit) if self.mode == "cap" else ("to", self.to)

    @cached_property
    def _reference(self) -> Reference | None:
        given = self._given_level[1]
        if isinstance(given, Pairs | Labelled):
            return Reference(tuple(given.texts), self.quantile)
        if not isinstance(given, Iterable) or getattr(given, "ndim", 1) == 0:
            return None
        if isinstance(given, Mapping | pd.Series) and all(map(is_number, dict(given).values())):
            return None
        return Reference(tuple(map(Text.of, as_texts(given, "text"))), self.quantile)

    def _level(self, vec: SteeringVector, sites: Sites) -> tuple[Level, Reference | None]:
        name, given = self._given_level
        if self._reference is not None:
            return (), self._reference
        if not hasattr(given, "keys"):
            return 0.0 if given is None else check_number(name, given), None
        reference = given.reference_for(vec) if isinstance(given, MeasuredLevels) else None
        if reference is not None and sites != (vec.site,):
            return (), reference
        if sites == "all" or len(sites) > 1:
            raise InputError(
                f"{name} has one level for each block, but a block's sites each have their own. "
                f"Give {name}=texts, which measures them all."
            )
        levels = [(check_layer(block), check_number(name, level)) for block, level in given.items()]
        return tuple(levels), reference

    def _blocks(self, vec: SteeringVector) -> tuple[int, ...] | Everywhere:
        if isinstance(self.layers, str) and self.layers == "all":
            return "all"
        return tuple(dict.fromkeys(map(check_layer, _listed(self.layers, vec.layer))))

    def _sites(self, vec: SteeringVector) -> Sites:
        if isinstance(self.sites, str) and self.sites == "all":
            return "all"
        return tuple(dict.fromkeys(_listed(self.sites, vec.site)))


def _listed(given: Any, default: Any) -> list[Any]:
    if isinstance(given, Iterable) and not isinstance(given, str):
        return [str(item) if isinstance(item, str) else item for item in given]
    return [default if given is None else given]
