"""A run on disk: `manifest.json`, and a Parquet part for each batch of rows.

A part's name is a hash of its bytes and of the run's identity, so one that was damaged, or that
comes from another run, does not match its name.
"""

import hashlib
import io
import json
import uuid
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from functools import cache
from importlib.metadata import version
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
import pyarrow

from steerlens.errors import FileError, brief, check_version
from steerlens.files import PathLike, atomic_path, readable_file, reported_as_damage, sole_writer
from steerlens.steering import Intervention
from steerlens.storage.conditions import KEY, Condition, Grid
from steerlens.storage.identity import FunctionRecord, ModelRecord, close, same_steering
from steerlens.storage.interventions import intervention_from_dict
from steerlens.vectors import SteeringVector

RunKind = Literal["sweep", "evaluation"]

_KINDS: dict[str, RunKind] = {"steerlens.sweep": "sweep", "steerlens.evaluation": "evaluation"}
_LIBRARIES = ("steerlens", "torch", "transformer-lens", "transformers", "vaderSentiment")
_installed_versions = cache(lambda: {name: version(name) for name in _LIBRARIES})
Fields = dict[str, Any]

VERSION = 4
_RENAMED_KL = "kl_score"  # A scorer could be named "kl" until sweeps had a column of that name.
REVERSE_KL = "reverse_kl"
"""KL(unsteered ‖ steered), which evaluations measured until version 4, under keys of this form:"""
_OLD_NEUTRAL = "text "
_PARTS = {"sweep": "generations", "evaluation": "margins"}
Tables = dict[str, pd.DataFrame]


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

    def joined(self, other: "Manifest") -> "Manifest":
        """This manifest, with what `other` adds. Its scorers come first."""
        new_grids = tuple(grid for grid in other.grids if grid not in self.grids)
        inputs = {name: {**self.inputs.get(name, {}), **new} for name, new in other.inputs.items()}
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
            inputs={**self.inputs, **inputs},
        )

    def to_json(self) -> dict[str, Any]:
        fields = vars(self) | {
            "model": asdict(self.model),
            "fluency_model": self.fluency_model and asdict(self.fluency_model),
            "grids": [vars(grid) for grid in self.grids],
            "interventions": {name: each.to_dict() for name, each in self.interventions.items()},
        }
        kind = fields.pop("kind")
        return {"format": f"steerlens.{kind}", "version": VERSION} | fields

    @classmethod
    def from_json(cls, data: Mapping[str, Any]) -> Self:
        fields = dict(data)
        kind, stored_version = _KINDS[fields.pop("format")], fields.pop("version")
        check_version(f"This {kind}", stored_version, VERSION)
        for migrated in (_from_version_1, _from_version_2)[stored_version - 1 :]:
            fields = migrated(fields)
        if stored_version < 4:  # It tried mode functions on other activations.
            fields["functions"] = {}
        for name in ("model", "fluency_model"):
            fields[name] = fields[name] and ModelRecord.from_dict(fields[name])
        named = {name: intervention_from_dict(v) for name, v in fields.pop("interventions").items()}
        grids = tuple(
            Grid(**grid | {"conditions": tuple(map(Condition._make, grid["conditions"]))})
            for grid in fields.pop("grids")
        )
        fields["prefixes"] = fields["prefixes"] and tuple(fields["prefixes"])
        return cls(kind, interventions=named, grids=grids, **fields)

    def differences(self, other: "Manifest") -> str:
        """The first few reasons why the rows of `other` could not share a table with these."""
        return "; ".join(islice(self._differences(other), 5))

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
            asked = other.inputs.get(name, {})
            if changed := [text for text, now in asked.items() if known.get(text, now) != now]:
                chosen = f" chosen by {name!r}" if name in self.interventions else ""
                yield f"other tokens{chosen} in {brief(changed[0])}"
        for name, record in other.functions.items():
            if not close(self.functions.get(name, record), record):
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


def migrated_part(rows: pd.DataFrame, scorers: Collection[str]) -> pd.DataFrame:
    if "margin" in rows and (older := rows["prompt"].str.startswith(_OLD_NEUTRAL)).any():
        return rows.assign(**{"kl": rows["kl"].mask(older), REVERSE_KL: rows["kl"].where(older)})
    # In a sweep, scorers' columns come after `repetition`, and its own `kl` before it.
    if _RENAMED_KL in scorers and "kl" in rows.loc[:, "repetition":]:
        return rows.rename(columns={"kl": _RENAMED_KL})
    return rows


def _from_version_1(fields: Fields) -> Fields:
    """It had plain vectors, with one mode and one choice of positions for them all."""
    settings = fields["settings"] | {"top_k": None, "repetition_penalty": 1.0}
    mode, positions = settings.pop("mode"), settings.pop("positions")
    if not isinstance(positions, str):
        positions = list(dict.fromkeys(positions))
    interventions = {}
    for name, stored in fields.pop("vectors").items():
        vec = SteeringVector.from_dict(stored)
        (edit,) = Intervention(vec, mode=mode, positions=positions).edits
        interventions[name] = Intervention.of([replace(edit, spares_massive=False)]).to_dict()
    return fields | {
        "settings": settings,
        "interventions": interventions,
        "scorers": {name: {} for name in fields["scorers"]},
        "identity": None,
    }


def _from_version_2(fields: Fields) -> Fields:
    """It kept hashes of each scorer's code beside its description."""
    about = {name: record.get("about", "") for name, record in fields["scorers"].items()}
    return fields | {"scorers": {_RENAMED_KL if n == "kl" else n: about[n] for n in about}}


def migrated_facts(record: Mapping[str, Any]) -> Mapping[str, Any]:
    """In version 2, a pair had one `unit` for the factors, no question, and any text as answer."""
    if "question_key" in record:
        return record
    answer = record["answer"] or ""
    letter = answer if len(answer) == 1 and answer.isalpha() else None
    question = record["digests"][0]  # the hash of the prompt and its right answer
    return {**record, "question_key": question, "factors": [record["unit"]], "answer": letter}


class Folder:
    """Reads and adds to one folder. Writers hold `sole_writer` on it."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path).expanduser()
        self._manifest = self.path / "manifest.json"

    def exists(self) -> bool:
        return self._manifest.exists() or any(map(self._files, _PARTS))

    def read(self) -> tuple[Manifest, Tables]:
        """The manifest, and the parts by name. Those of version 1 are adopted as they are."""
        manifest = self._read_manifest()
        contents = {file.name: file.read_bytes() for file in self._files(manifest.kind)}
        if manifest.identity is None:
            manifest = replace(manifest, identity=uuid.uuid4().hex)
            adopted = {name: _part_name(manifest, data) for name, data in contents.items()}
            manifest = replace(manifest, adopted=adopted)
        parts = {}
        for name, data in contents.items():
            try:
                if _part_name(manifest, data) != manifest.adopted.get(name, name):
                    raise ValueError("wrong checksum")
                parts[name] = migrated_part(pd.read_parquet(io.BytesIO(data)), manifest.scorers)
            except (ValueError, OSError, pyarrow.ArrowException) as error:
                raise FileError(
                    f"{self.path / _PARTS[manifest.kind] / name} is damaged or renamed, or belongs "
                    f"to another {manifest.kind}. Delete it, and the same call redoes its rows."
                ) from error
        return manifest, parts

    def write_manifest(self, manifest: Manifest) -> None:
        with atomic_path(self._manifest) as scratch:
            scratch.write_text(json.dumps(manifest.to_json(), default=lambda number: number.item()))

    def write_part(self, manifest: Manifest, rows: pd.DataFrame, old: str | None = None) -> str:
        """Store rows, and only then delete the `old` part. Return the new name."""
        parts = self.path / _PARTS[manifest.kind]
        staged = parts / f".{uuid.uuid4().hex}"
        with atomic_path(staged) as scratch:
            rows.to_parquet(scratch, index=False)
        name = _part_name(manifest, staged.read_bytes())
        staged.replace(parts / name)
        if old is not None and old != name:
            (parts / old).unlink()
        return name

    def create(self, manifest: Manifest, rows: pd.DataFrame) -> None:
        """Store a whole result, or else leave the folder free for another try."""
        manifest = replace(manifest, identity=uuid.uuid4().hex, adopted={})
        with sole_writer(self.path):
            if self.exists():
                raise FileError(f"{self.path} already holds results. Choose another folder.")
            name = self.write_part(manifest, rows)
            try:
                self.write_manifest(manifest)
            except BaseException:
                (self.path / _PARTS[manifest.kind] / name).unlink()
                raise

    def _files(self, kind: str) -> list[Path]:
        # Hidden files are unfinished writes, or the `._` twins that macOS leaves.
        return sorted((self.path / _PARTS[kind]).glob("[!.]*.parquet"))

    def _read_manifest(self) -> Manifest:
        if not self._manifest.exists():
            raise FileError(f"{self.path} has no manifest.json. Give a folder written by out=.")
        # It grows with the run's conditions, as the parts do, so its size has no limit.
        text = readable_file(self._manifest, max_bytes=None).read_bytes()
        remedy = "Restore it, or use another folder."
        with reported_as_damage(self._manifest, "a sweep's manifest", remedy):
            return Manifest.from_json(json.loads(text))


def _part_name(manifest: Manifest, data: bytes) -> str:
    digest = hashlib.blake2b(data, digest_size=16, key=str(manifest.identity).encode())
    return f"{digest.hexdigest()}.parquet"


class Parts:
    """Rows reach memory before the disk, so that a failed write loses none."""

    def __init__(self, manifest: Manifest, folder: Folder | None, stored: Tables) -> None:
        self._manifest, self._folder = manifest, folder
        self.tables = list(stored.values())
        self._file_names = dict(enumerate(stored))

    def add(self, rows: pd.DataFrame) -> int:
        """Keep a new part, and return its index in `tables`."""
        index = len(self.tables)
        self.tables.append(rows.reset_index(drop=True))
        self._write(index)
        return index

    def update(self, index: int, rows: pd.DataFrame) -> None:
        """Replace a part, if `rows` differ from it."""
        if rows is not self.tables[index] and not rows.equals(self.tables[index]):
            self.tables[index] = rows
            self._write(index)

    def find(self, wanted: pd.DataFrame) -> tuple[list[int], pd.DataFrame]:
        """The indices of the parts that hold any of the `wanted` keys, and the keys in none."""
        if not self.tables:
            return [], wanted
        owners = np.repeat(range(len(self.tables)), [len(rows) for rows in self.tables])
        held = pd.concat(self.tables)[[*KEY]].assign(part=owners)
        matched = wanted.merge(held, how="left")
        indices = sorted(matched["part"].dropna().astype(int).unique().tolist())
        return indices, matched.loc[matched["part"].isna(), [*KEY]]

    def _write(self, index: int) -> None:
        if self._folder is not None:
            rows, old = self.tables[index], self._file_names.get(index)
            self._file_names[index] = self._folder.write_part(self._manifest, rows, old)
