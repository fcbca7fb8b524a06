"""Everything that a run's numbers depend on, as it is stored beside them."""

import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from typing import Any, Literal, Self

import numpy as np

from steerlens.errors import check_version
from steerlens.steering import Edit, Intervention
from steerlens.storage.conditions import Condition, Grid
from steerlens.storage.identity import ModelRecord
from steerlens.vectors import SteeringVector

VERSION = 3
_LIBRARIES = ("steerlens", "torch", "transformer-lens", "transformers", "vaderSentiment")


@dataclass(frozen=True)
class Manifest:
    kind: Literal["sweep", "evaluation"]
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
    scorers: Mapping[str, str] = field(default_factory=dict)
    """What each scorer is, in words, by the name of its column."""
    fluency_model: ModelRecord | None = None
    path: str = ""
    """Which of the engine's paths the model took, and why."""
    libraries: Mapping[str, str] = field(
        default_factory=lambda: {name: version(name) for name in _LIBRARIES}
    )
    identity: str | None = field(default_factory=lambda: uuid.uuid4().hex)
    """Ties a folder's parts to it. Version 1 has none."""
    adopted: Mapping[str, str] = field(default_factory=dict)
    """The checksums of the parts that version 1 wrote, by file name."""

    def differences(self, other: "Manifest") -> list[str]:
        """Say why the rows of `other` could not share a table with these."""
        if self.kind != other.kind:
            return [f"the rows of a{'n' * (self.kind == 'evaluation')} {self.kind}"]
        found = [
            f"{key} {own!r}, not {other.settings[key]!r}"
            for key, own in self.settings.items()
            if own != other.settings[key]
        ]
        if changed := self.model.differences(other.model):
            found.append(f"another model (it differs in its {' and '.join(changed)})")
        first, second = self.fluency_model, other.fluency_model
        if first and second and first.differences(second):
            found.append("another fluency_model")
        if self.prefixes and other.prefixes and self.prefixes != other.prefixes:
            found.append("other prefixes")
        for name, ours in self.interventions.items():
            theirs = other.interventions.get(name, ours)
            if ours.description != theirs.description:
                found.append(f"{name!r} as {ours.description}, not {theirs.description}")
            elif len(ours.edits) != len(theirs.edits) or not all(
                map(_same, ours.edits, theirs.edits)
            ):
                found.append(f"another vector under the name {name!r}")
        return found[:5]

    def joined(self, other: "Manifest") -> "Manifest":
        """This manifest, with what `other` adds. Stored vectors win over their rounded twins."""
        return replace(
            self,
            model=other.model,
            interventions={**self.interventions, **other.interventions, **self.interventions},
            grids=self.grids + tuple(grid for grid in other.grids if grid not in self.grids),
            draws={**self.draws, **other.draws},
            prefixes=self.prefixes or other.prefixes,
            facts={**self.facts, **other.facts},
            scorers={**other.scorers, **self.scorers, **other.scorers},
            fluency_model=other.fluency_model or self.fluency_model,
        )

    def to_json(self) -> dict[str, Any]:
        fields = dict(vars(self))
        return (
            {"format": f"steerlens.{fields.pop('kind')}", "version": VERSION}
            | fields
            | {
                "model": asdict(self.model),
                "fluency_model": self.fluency_model and asdict(self.fluency_model),
                "grids": [vars(grid) for grid in self.grids],
                "interventions": {name: own.to_dict() for name, own in self.interventions.items()},
            }
        )

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        fields = dict(data)
        kind = {"steerlens.sweep": "sweep", "steerlens.evaluation": "evaluation"}[
            fields.pop("format")
        ]
        check_version(f"This {kind}", stored := fields.pop("version"), VERSION)
        for migrate in (_from_version_1, _from_version_2)[stored - 1 :]:
            fields = migrate(fields)
        fields |= {
            "kind": kind,
            "model": ModelRecord(**fields["model"]),
            "fluency_model": fields["fluency_model"] and ModelRecord(**fields["fluency_model"]),
            "prefixes": fields["prefixes"] and tuple(fields["prefixes"]),
            "interventions": {
                n: Intervention.from_dict(i) for n, i in fields["interventions"].items()
            },
            "grids": tuple(
                Grid(tuple(Condition(*own) for own in grid["conditions"]), grid["prompts"])
                for grid in fields["grids"]
            ),
        }
        return cls(**fields)


def _from_version_1(fields: dict[str, Any]) -> dict[str, Any]:
    """It had plain vectors, with one mode and one choice of positions for them all."""
    settings = fields["settings"] | {"top_k": None, "repetition_penalty": 1.0}
    mode, positions = settings.pop("mode"), settings.pop("positions")
    if not isinstance(positions, str):
        positions = list(dict.fromkeys(positions))
    interventions = {
        name: Intervention(SteeringVector.from_dict(own), mode=mode, positions=positions).to_dict()
        for name, own in fields.pop("vectors").items()
    }
    scorers: dict[str, Any] = {name: {} for name in fields["scorers"]}
    return fields | {
        "settings": settings,
        "interventions": interventions,
        "scorers": scorers,
        "identity": None,
    }


def _from_version_2(fields: dict[str, Any]) -> dict[str, Any]:
    """It kept hashes of each scorer's code beside its description."""
    scorers = {name: record.get("about", "") for name, record in fields["scorers"].items()}
    return fields | {"scorers": scorers}


def _same(a: Edit, b: Edit) -> bool:
    """Equal but for the rounding by which two runs of `extract` or `probe` may differ."""

    def close(x: Any, y: Any) -> bool:
        if x is None or y is None or np.shape(x) != np.shape(y):
            return x is y
        return bool(np.linalg.norm(np.subtract(x, y)) <= 1e-3 * np.linalg.norm(x))

    probes = [
        None if own.when is None else [*own.when.weights, own.when.intercept] for own in (a, b)
    ]
    sizes = not a.rule.scales or close(a.vector.resid_norm, b.vector.resid_norm)
    values = close(a.vector.values.numpy(), b.vector.values.numpy())
    return a.places == b.places and sizes and values and close(a.limit, b.limit) and close(*probes)
