"""Make the rows that a manifest asks for: resume, generate, store, and only then score."""

import warnings
from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import pandas as pd

from steerlens.engine.engine import Tick
from steerlens.errors import FileError, SteerlensWarning, check_count
from steerlens.evaluation.score_columns import ScoreColumns
from steerlens.files import PathLike, sole_writer
from steerlens.models import Adapter
from steerlens.progress import progress
from steerlens.storage.conditions import BASELINE_NAME, KEY, PREFIX, Condition, Grid
from steerlens.storage.folder import Folder
from steerlens.storage.manifest import Manifest

if TYPE_CHECKING:
    from distributed import Client

Result = TypeVar("Result")

_REPLAYED = 8  # rows of each kind that cannot be vouched for otherwise


class Job(Protocol):
    def run(self, adapter: Adapter, batch_size: int | None, tick: Tick) -> Iterator[pd.DataFrame]:
        """Yield its rows a batch at a time."""
        ...


class Task(Protocol):
    """What tells a sweep from an evaluation."""

    def job(self, keys: pd.DataFrame, manifest: Manifest) -> Job: ...

    def agrees(self, stored: pd.DataFrame, again: pd.DataFrame, tolerance: float) -> bool:
        """Whether the same rows, made a second time, came out alike."""
        ...


class SweepInterrupted(KeyboardInterrupt):
    """A run was interrupted. `.result` holds the rows that were finished."""

    result: Any


@dataclass(frozen=True)
class Resources:
    """Where a run's rows are made and kept. None of this changes them."""

    batch_size: int | None
    out: PathLike | None
    client: "Client | None"

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            check_count("batch_size", self.batch_size)


def run(
    adapter: Adapter,
    task: Task,
    manifest: Manifest,
    where: Resources,
    result: Callable[[list[pd.DataFrame], Manifest], Result],
    scores: ScoreColumns | None = None,
) -> Result:
    """Whatever is raised once work has begun carries the finished rows as its `.result`."""
    folder = None if where.out is None else Folder(where.out)
    parts: dict[object, pd.DataFrame] = {}
    failures: list[Exception] = []

    def keep(rows: pd.DataFrame, replacing: object = None) -> object:
        name = replacing or object()
        parts[name] = rows
        if folder is not None:
            stored = folder.write_part(
                manifest, rows, replacing if isinstance(replacing, str) else None
            )
            parts[stored] = parts.pop(name)
            return stored
        return name

    def score(name: object) -> None:
        if scores is None or failures:
            return
        try:
            scored = scores.filled(parts[name], manifest)
        except Exception as error:  # Generating goes on, since the texts can be scored later.
            failures.append(error)
            message = f"A scorer raised {error!r}. That is raised again once every text is kept."
            warnings.warn(message, SteerlensWarning, stacklevel=4)
        else:
            if not scored.equals(parts[name]):
                keep(scored, replacing=name)

    with ExitStack() as stack:
        if folder is not None:
            stack.enter_context(sole_writer(folder.path))
            manifest, stored = _resume(adapter, task, manifest, folder, scores)
            parts.update(stored)
        wanted = manifest.grids[0].keys()
        tables = _make(adapter, task, manifest, _lacking(wanted, list(parts.values())), where)
        try:
            for name in [name for name, rows in parts.items() if len(rows[[*KEY]].merge(wanted))]:
                score(name)
            for rows in stack.enter_context(closing(tables)):
                score(keep(rows.reset_index(drop=True)))
            if failures:
                raise failures[0]
        except BaseException as error:
            raised: Any = SweepInterrupted() if isinstance(error, KeyboardInterrupt) else error
            raised.result = result(list(parts.values()), manifest)
            raised.add_note(
                f"The {len(raised.result.rows):,} finished rows are in this exception's "
                ".result (in a notebook, sys.last_value.result), and in any `out` folder."
            )
            if raised is error:
                raise
            raise raised from None
    return result(list(parts.values()), manifest)


def _lacking(wanted: pd.DataFrame, parts: list[pd.DataFrame]) -> pd.DataFrame:
    """The keys still to make, with those of one prompt and sample together, to share work."""
    if parts:
        done = pd.concat([rows[[*KEY]] for rows in parts]).drop_duplicates()
        wanted = wanted[wanted.merge(done, how="left", indicator=True)["_merge"] == "left_only"]
    return wanted.sort_values(["prompt", "sample"], kind="stable", ignore_index=True)


def _make(
    adapter: Adapter, task: Task, manifest: Manifest, keys: pd.DataFrame, where: Resources
) -> Generator[pd.DataFrame, None, None]:
    if keys.empty:
        return
    with progress(len(keys), "Sweeping" if manifest.kind == "sweep" else "Evaluating") as bar:
        if where.client is None:
            yield from task.job(keys, manifest).run(adapter, where.batch_size, bar.update)
            return
        from steerlens.evaluation.dask_workers import TASK_ROWS, run_on_workers

        size = where.batch_size or TASK_ROWS
        jobs = [
            task.job(keys[start : start + size], manifest) for start in range(0, len(keys), size)
        ]
        for rows in run_on_workers(where.client, adapter, manifest.model, jobs, where.batch_size):
            bar.update(len(rows))
            yield rows


def _resume(
    adapter: Adapter, task: Task, manifest: Manifest, folder: Folder, scores: ScoreColumns | None
) -> tuple[Manifest, dict[str, pd.DataFrame]]:
    """Join what the folder holds. Return this call's manifest as it fits in, and the parts."""
    stored, parts = folder.read() if folder.exists() else (manifest, {})
    differences = stored.differences(manifest)
    if not differences:
        manifest = _in_stored_terms(manifest, stored)
        if parts and not _replays(adapter, task, manifest, stored, pd.concat(parts.values())):
            differences.append("rows that come out otherwise now: another model, hook or function")
        elif scores is not None:
            differences += scores.adopt(parts.values(), stored)
    if differences:
        raise FileError(
            f"{folder.path} holds a run with {'; '.join(differences)}. "
            "Use another folder or name, or the same settings."
        )
    folder.write_manifest(stored.joined(manifest))
    return manifest, parts


def _in_stored_terms(manifest: Manifest, stored: Manifest) -> Manifest:
    """Use the stored vectors, and the stored strength of what has no size, as version 1 had."""
    named = dict(manifest.interventions)
    for name in named.keys() & stored.interventions.keys():
        named[name] = named[name].with_vectors(stored.interventions[name].vectors)
    labels = {own.vector: own for grid in stored.grids for own in grid.conditions}
    sizeless = {name for name, own in named.items() if not own.scales}
    (grid,) = manifest.grids
    conditions: tuple[Condition, ...] = tuple(
        labels.get(own.vector, own) if own.vector in sizeless else own for own in grid.conditions
    )
    return replace(
        manifest,
        interventions=named,
        grids=(Grid(conditions, grid.prompts),),
        identity=stored.identity,
        adopted=stored.adopted,
    )


def _replays(
    adapter: Adapter, task: Task, manifest: Manifest, stored: Manifest, rows: pd.DataFrame
) -> bool:
    """Make some rows again where no record can vouch for them, as with hooks and functions."""
    named = manifest.interventions
    doubtful = [n for n, own in named.items() if any(callable(edit.mode) for edit in own.edits)]
    if not stored.model.conclusive:
        doubtful += [BASELINE_NAME, PREFIX, *list(named)[:1]]
    usable = rows["vector"].isin(doubtful) & rows["prompt"].isin(list(manifest.grids[0].prompts))
    usable &= (rows["vector"] != PREFIX) | (manifest.prefixes is not None)
    longest = rows[usable].sort_values("prompt", key=lambda own: -own.str.len(), kind="stable")
    for _, own in longest.drop_duplicates([*KEY]).groupby("vector"):
        sample = own[:_REPLAYED].reset_index(drop=True)
        again = pd.concat(task.job(sample[[*KEY]], manifest).run(adapter, None, lambda _: None))
        if not task.agrees(sample, again.sort_index(), stored.model.tolerance):
            return False
    return True
