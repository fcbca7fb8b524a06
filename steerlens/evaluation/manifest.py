"""Everything that a sweep's numbers depend on, as it is stored beside them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from importlib.metadata import version
from typing import Any, Self

import numpy as np
import torch

from steerlens.engine import Sampling
from steerlens.errors import FileError
from steerlens.evaluation.grid import Condition, Grid, check_size
from steerlens.hooks import Mode
from steerlens.hooks.edits import Span
from steerlens.models import Adapter
from steerlens.models.soundness import trial_tokens
from steerlens.models.text import encode
from steerlens.vectors import SteeringVector

FORMAT, VERSION = "steerlens.sweep", 1
_LIBRARIES = ("steerlens", "torch", "transformer-lens", "transformers", "vaderSentiment")


@dataclass(frozen=True)
class ModelRecord:
    """A model's name, and what it computes on fixed input, which tells look-alikes apart."""

    name: str | None
    architecture: str | None
    dtype: str
    token_ids: list[int]
    log_probs: list[float]

    @classmethod
    def of(cls, adapter: Adapter) -> Self:
        tokens = trial_tokens(adapter)
        with torch.no_grad():
            logits = adapter.logits(tokens, torch.ones_like(tokens), keep=2)
        log_probs = logits.float().log_softmax(-1)[0, :, :16].flatten().tolist()
        ids = list(encode(adapter, ["It's a test."])[0])
        return cls(adapter.name, adapter.architecture, str(adapter.dtype), ids, log_probs)

    def matches(self, other: "ModelRecord") -> bool:
        tolerance = 1e-3 if self.dtype in ("torch.float32", "torch.float64") else 0.25
        alike = (self.dtype, self.token_ids) == (other.dtype, other.token_ids)
        return alike and np.allclose(self.log_probs, other.log_probs, rtol=0, atol=tolerance)


@dataclass(frozen=True)
class Settings:
    """How every row of a sweep is generated."""

    sampling: Sampling
    seed: int
    mode: Mode
    positions: Span | tuple[int, ...]

    def flat(self) -> dict[str, Any]:
        return asdict(self.sampling) | {
            "seed": self.seed,
            "mode": self.mode,
            "positions": self.positions,
        }


@dataclass(frozen=True)
class Manifest:
    """A sweep's model, vectors, settings and library versions, and the grids asked for."""

    model: ModelRecord
    settings: Settings
    vectors: Mapping[str, SteeringVector]
    prefixes: tuple[str, str] | None
    scorers: tuple[str, ...]
    fluency_model: ModelRecord | None
    grids: tuple[Grid, ...]
    libraries: Mapping[str, str] = field(
        default_factory=lambda: {name: version(name) for name in _LIBRARIES}
    )

    def differences(self, other: "Manifest") -> list[str]:
        """Say why the rows of `other` could not share a table with these."""
        ours = self.settings.flat() | {"scorers": sorted(self.scorers)}
        theirs = other.settings.flat() | {"scorers": sorted(other.scorers)}
        found = [
            f"{key} {ours[key]!r}, not {theirs[key]!r}" for key in ours if ours[key] != theirs[key]
        ]
        if not self.model.matches(other.model):
            found.append(
                f"another model, dtype or set of hooks ({self.model.name}, {self.model.dtype})"
            )
        first, second = self.fluency_model, other.fluency_model
        if not (first.matches(second) if first and second else first is second):
            found.append("another fluency_model")
        if self.prefixes and other.prefixes and self.prefixes != other.prefixes:
            found.append("other prefixes")
        shared = self.vectors.keys() & other.vectors.keys()
        changed = sorted(
            name for name in shared if not _same(self.vectors[name], other.vectors[name])
        )
        return found + [f"another vector under the name {name!r}" for name in changed[:3]]

    def joined(self, other: "Manifest") -> "Manifest":
        """This manifest, with what `other` adds. Stored vectors win over their rounded twins."""
        added = {name: vec for name, vec in other.vectors.items() if name not in self.vectors}
        return replace(
            self,
            vectors={**self.vectors, **added},
            prefixes=self.prefixes or other.prefixes,
            grids=self.grids + tuple(grid for grid in other.grids if grid not in self.grids),
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "version": VERSION,
            "model": asdict(self.model),
            "settings": self.settings.flat(),
            "scorers": self.scorers,
            "fluency_model": self.fluency_model and asdict(self.fluency_model),
            "prefixes": self.prefixes,
            "libraries": self.libraries,
            "grids": [
                {"conditions": grid.conditions, "prompts": dict(grid.prompts)}
                for grid in self.grids
            ],
            "vectors": {name: vec.to_dict() for name, vec in self.vectors.items()},
        }

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        if data["format"] != FORMAT:
            raise ValueError("not a sweep")
        if data["version"] != VERSION:
            raise FileError(
                f"This sweep is in format version {data['version']!r}, and this steerlens reads "
                f"version {VERSION}. Upgrade steerlens."
            )
        flat = dict(data["settings"])
        seed, mode, positions = flat.pop("seed"), flat.pop("mode"), flat.pop("positions")
        positions = tuple(positions) if isinstance(positions, list) else positions
        for grid in data["grids"]:
            check_size(len(grid["conditions"]) * sum(grid["prompts"].values()))
        return cls(
            model=ModelRecord(**data["model"]),
            settings=Settings(Sampling(**flat), seed, mode, positions),
            vectors={name: SteeringVector.from_dict(vec) for name, vec in data["vectors"].items()},
            prefixes=data["prefixes"] and tuple(data["prefixes"]),
            scorers=tuple(data["scorers"]),
            fluency_model=data["fluency_model"] and ModelRecord(**data["fluency_model"]),
            grids=tuple(
                Grid(tuple(Condition(*own) for own in grid["conditions"]), grid["prompts"])
                for grid in data["grids"]
            ),
            libraries=data["libraries"],
        )


def _same(a: SteeringVector, b: SteeringVector) -> bool:
    """Equal but for the rounding by which two runs of `extract` may differ."""
    if (a.layer, a.d_model, a.resid_norm is None) != (b.layer, b.d_model, b.resid_norm is None):
        return False
    scales = np.isclose(a.resid_norm or 0, b.resid_norm or 0, rtol=1e-4)
    return bool(scales and (a.values - b.values).norm() <= 1e-3 * a.norm)
