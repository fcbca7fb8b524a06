"""Make the rows that a manifest asks for: resume, generate, store, and only then score."""

import warnings
from collections.abc import Callable, Generator, Iterable
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import TYPE_CHECKING, Any, TypeVar

import pandas as pd

from steerlens.errors import SteerlensWarning, check_count
from steerlens.evaluation.planning import Task
from steerlens.evaluation.resuming import resume
from steerlens.evaluation.score_columns import ScoreColumns
from steerlens.files import PathLike, sole_writer
from steerlens.models import Adapter
from steerlens.progress import progress
from steerlens.storage.folder import Folder, Parts
from steerlens.storage.identity import ModelRecord
from steerlens.storage.manifest import Manifest

if TYPE_CHECKING:
    from distributed import Client

AnyResult = TypeVar("AnyResult")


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
    as_result: Callable[[list[pd.DataFrame], Manifest], AnyResult],
    scores: ScoreColumns | None = None,
) -> AnyResult:
    """Whatever is raised once work has begun carries the finished rows as its `.result`."""
    if where.out is not None or where.client is not None:
        manifest = replace(manifest, model=ModelRecord.of(adapter, task.longest))
    if scores is not None:
        manifest = scores.recorded_in(manifest, for_storing=where.out is not None)
    with ExitStack() as stack:
        if where.out is None:
            parts = Parts(manifest)
        else:
            stack.enter_context(sole_writer(where.out))
            manifest, parts = resume(adapter, task, manifest, Folder(where.out), scores)
        stored_parts, lacking = parts.find(manifest.grids[0].keys())
        batches = stack.enter_context(closing(_make(adapter, task, manifest, lacking, where)))
        try:
            _score_each(chain(stored_parts, map(parts.add, batches)), parts, manifest, scores)
        except KeyboardInterrupt:
            raise _carrying(SweepInterrupted(), as_result(parts.tables, manifest)) from None
        except BaseException as error:
            _carrying(error, as_result(parts.tables, manifest))
            raise
    return as_result(parts.tables, manifest)


def _make(
    adapter: Adapter, task: Task, manifest: Manifest, keys: pd.DataFrame, where: Resources
) -> Generator[pd.DataFrame, None, None]:
    """Yield the rows for `keys`, a batch at a time."""
    if keys.empty:
        return
    # The rows of one prompt and sample share work if they are neighbours.
    keys = keys.sort_values(["prompt", "sample"], kind="stable", ignore_index=True)
    with progress(len(keys), "Sweeping" if manifest.kind == "sweep" else "Evaluating") as bar:
        if where.client is None:
            yield from task.job(keys, manifest).run(adapter, where.batch_size, bar.update)
            return
        from steerlens.evaluation.dask_workers import TASK_ROWS, run_on_workers

        size = where.batch_size or TASK_ROWS
        starts = range(0, len(keys), size)
        jobs = [task.job(keys[start : start + size], manifest) for start in starts]
        for rows in run_on_workers(where.client, adapter, manifest.model, jobs, where.batch_size):
            bar.update(len(rows))
            yield rows


def _score_each(
    indices: Iterable[int], parts: Parts, manifest: Manifest, scores: ScoreColumns | None
) -> None:
    """Score parts as they come.

    A scorer that fails on the first part is taken to be broken, and ends the run. After a later
    failure the remaining parts are still made, since their texts can be scored another time.
    """
    failure: Exception | None = None
    for number, index in enumerate(indices):
        if scores is None or failure is not None:
            continue
        try:
            scores.measure(parts.tables[index], manifest)
        except Exception as error:
            if number == 0:
                raise
            failure = error
            message = f"A scorer raised {error!r}. That is raised again once every text is kept."
            warnings.warn(message, SteerlensWarning, stacklevel=4)
        finally:  # What the other scorers gave may have been paid for.
            parts.update(index, scores.with_known(parts.tables[index], manifest))
    if failure is not None:
        raise failure


def _carrying(error: Any, result: Any) -> BaseException:
    error.result = result
    error.add_note(
        f"The {len(result.rows):,} finished rows are in this exception's .result "
        "(in a notebook, sys.last_value.result), and in any `out` folder."
    )
    return error
