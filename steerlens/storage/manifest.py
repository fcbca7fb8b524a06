"""Everything that a run's numbers depend on, as it is stored beside them."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.metadata import version
from itertools import islice
from typing import Any, Literal, Self

from steerlens.errors import brief, check_version
from steerlens.steering import Intervention
from steerlens.storage.conditions import Condition, Grid
from steerlens.storage.identity import FunctionRecord, ModelRecord, same_functions, same_steering
from steerlens.storage.interventions import intervention_from_dict
from steerlens.storage.migrations import VERSION, migrated

RunKind = Literal["sweep", "evaluation"]

_KINDS = {"steerlens.sweep": "sweep", "steerlens.evaluation": "evaluation"}
_LIBRARIES = ("steerlens", "torch", "transformer-lens", "transformers", "vaderSentiment")


@cache
def _installed_versions() -> Mapping[str, str]:
    return {name: version(name) for name in _LIBRARIES}


@dataclass(frozen=True)
class Manifest:
    kind: RunKind
    model: ModelRecord
    settings: Mapping[str, Any]
    interventions: Mapping[str, Intervention]
    grids: tuple[Grid, ...]
    """Each grid that was asked for."""
    draws: Mapping[str, str] = field(default_factory=dict)
    """For each draw of a random control, the name under which tables pool it."""
    prefixes: tuple[str, str] | None = None
    facts: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """What tables need to know of a prompt or pair, such as the question inside its template."""
    matched: Sequence[str] = ()
    """The controls that were given a vector's KL."""
    halves: Mapping[str, list[str]] = field(default_factory=dict)
    """For each `Method`, the names of its fits on each split's two halves."""
    scorers: Mapping[str, str] = field(default_factory=dict)
    """What each scorer is, in words, by the name of its column."""
    fluency_model: ModelRecord | None = None
    functions: Mapping[str, FunctionRecord] = field(default_factory=dict)
    """What the mode functions did, for each intervention that has some and ran with `out=`."""
    inputs: Mapping[str, Mapping[str, str]] = field(default_factory=dict)
    """With `out=`, a hash of each prompt's tokens, and of those that a function chose, by name."""
    path: str = ""
    """Which of the engine's paths the model took, and why, if it ran with `out=`."""
    libraries: Mapping[str, str] = field(default_factory=_installed_versions)
    identity: str | None = field(default_factory=lambda: uuid.uuid4().hex)
    """Ties a folder's parts to it. Version 1 has none."""
    adopted: Mapping[str, str] = field(default_factory=dict)
    """The checksums of the parts that version 1 wrote, by file name."""

    def differences(self, other: "Manifest") -> list[str]:
        """The first few reasons why the rows of `other` could not share a table with these."""
        return list(islice(self._differences(other), 5))

    def joined(self, other: "Manifest") -> "Manifest":
        """This manifest, with what `other` adds. Its scorers come first."""
        new_grids = tuple(grid for grid in other.grids if grid not in self.grids)
        return replace(
            self,
            model=other.model,
            interventions=extended(self.interventions, other.interventions),
            grids=self.grids + new_grids,
            draws={**self.draws, **other.draws},
            halves={**self.halves, **other.halves},
            prefixes=self.prefixes or other.prefixes,
            facts={**self.facts, **other.facts},
            scorers=extended(other.scorers, self.scorers),
            fluency_model=other.fluency_model or self.fluency_model,
            functions=extended(self.functions, other.functions),
            inputs={
                name: {**self.inputs.get(name, {}), **other.inputs.get(name, {})}
                for name in {**self.inputs, **other.inputs}
            },
        )

    def to_json(self) -> dict[str, Any]:
        fields = vars(self) | {
            "model": asdict(self.model),
            "fluency_model": self.fluency_model and asdict(self.fluency_model),
            "grids": [vars(grid) for grid in self.grids],
            "interventions": {
                name: steering.to_dict() for name, steering in self.interventions.items()
            },
        }
        kind = fields.pop("kind")
        return {"format": f"steerlens.{kind}", "version": VERSION} | fields

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        fields = dict(data)
        kind, stored_version = _KINDS[fields.pop("format")], fields.pop("version")
        check_version(f"This {kind}", stored_version, VERSION)
        fields = migrated(fields, stored_version)
        fields |= {
            "kind": kind,
            "model": ModelRecord.from_dict(fields["model"]),
            "fluency_model": fields["fluency_model"]
            and ModelRecord.from_dict(fields["fluency_model"]),
            "prefixes": fields["prefixes"] and tuple(fields["prefixes"]),
            "interventions": {
                name: intervention_from_dict(stored)
                for name, stored in fields["interventions"].items()
            },
            "grids": tuple(
                Grid(**grid | {"conditions": tuple(map(Condition._make, grid["conditions"]))})
                for grid in fields["grids"]
            ),
        }
        return cls(**fields)

    def _differences(self, other: "Manifest") -> Iterator[str]:
        if self.kind != other.kind:
            yield "the rows of a sweep" if self.kind == "sweep" else "the rows of an evaluation"
            return
        for key, value in self.settings.items():
            if value != other.settings[key]:
                yield f"{key} {value!r}, not {other.settings[key]!r}"
        if changed := self.model.differences(other.model):
            yield f"another model (it differs in its {' and '.join(changed)})"
        fluency, other_fluency = self.fluency_model, other.fluency_model
        if fluency and other_fluency and fluency.differences(other_fluency):
            yield "another fluency_model"
        if self.prefixes and other.prefixes and self.prefixes != other.prefixes:
            yield "other prefixes"
        for name, known in self.inputs.items():
            if changed := [
                p for p, now in other.inputs.get(name, {}).items() if known.get(p, now) != now
            ]:
                chosen = f" chosen by {name!r}" if name in self.interventions else ""
                yield f"other tokens{chosen} in {brief(changed[0])}"
        for name, record in other.functions.items():
            if not same_functions(self.functions.get(name, record), record):
                yield f"another mode function under the name {name!r}"
        for name, ours in self.interventions.items():
            if (theirs := other.interventions.get(name)) is None:
                continue
            if ours.description != theirs.description:
                yield f"{name!r} as {ours.description}, not {theirs.description}"
            elif not same_steering(ours, theirs, self.model.half_precision):
                yield f"another vector under the name {name!r}"


def extended(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, Any]:
    """The entries of `first` as they are, followed by those that only `second` has."""
    return {**first, **{key: value for key, value in second.items() if key not in first}}
