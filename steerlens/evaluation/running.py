"""Make the rows that a manifest asks for: resume, generate, store, and only then score.

A folder's rows are taken over only if the facts that decide them are the same: the settings, the
weights, what the model computes on fixed tokens, the intervention, and the row's own tokens. Where
a fact cannot be kept, as of a function or a scorer, or was not kept, some are made or scored again.
"""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any, TypeVar

import pandas as pd
import xxhash

from steerlens.engine import Request
from steerlens.engine.packed.choosing import path_for
from steerlens.errors import FileError, check_count, warn
from steerlens.evaluation.generating import ScoreColumns
from steerlens.evaluation.planning import Task
from steerlens.files import PathLike, sole_writer
from steerlens.models import Adapter
from steerlens.progress import progress
from steerlens.steering.tokens import Where
from steerlens.storage.conditions import BASELINE_NAME, KEY, PREFIX
from steerlens.storage.folder import Folder, Manifest, Parts
from steerlens.storage.identity import ModelRecord, function_record, with_stored_numbers

Client = Any
"""Dask's, which need not be installed."""
AnyResult = TypeVar("AnyResult")
_REPLAYED = 8  # rows of each kind that cannot be vouched for otherwise


class SweepInterrupted(KeyboardInterrupt):
    """A run was interrupted. `.result` holds the rows that were finished."""

    result: Any


@dataclass(frozen=True)
class Resources:
    """Where a run's rows are made and kept. None of this changes them."""

    batch_size: int | None
    out: PathLike | None
    client: Client | None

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
            parts = Parts(manifest, None, {})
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
            warn(f"A scorer raised {error!r}. That is raised again once every text is kept.", 4)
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


def resume(
    adapter: Adapter, task: Task, manifest: Manifest, folder: Folder, scores: ScoreColumns | None
) -> tuple[Manifest, Parts]:
    """Join what the folder holds. Return this call's manifest as it fits in, and the parts."""
    stored, tables = folder.read() if folder.exists() else (manifest, {})
    manifest = replace(manifest, model=manifest.model.tried_on(adapter, stored.model.trials))
    manifest = _with_stored_scales(manifest, stored)
    if not stored.differences(manifest):
        manifest = _with_facts(adapter, task, _in_stored_terms(manifest, stored))
    if differences := stored.differences(manifest):
        raise _refusal(folder, differences)
    parts = Parts(manifest, folder, tables)
    if parts.tables:
        rows = pd.concat(parts.tables, ignore_index=True)
        if doubt := next(_doubts(adapter, task, manifest, stored, rows), None):
            raise _refusal(folder, doubt)
        if scores is not None:
            stored = _take_scores_over(scores, manifest, stored, parts, folder)
    folder.write_manifest(replace(stored, path=manifest.path).joined(manifest))
    return manifest, parts


def _refusal(folder: Folder, difference: str) -> FileError:
    remedy = "Use another folder or name, or the same settings."
    return FileError(f"{folder.path} holds a run with {difference}. {remedy}")


def _with_stored_scales(manifest: Manifest, stored: Manifest) -> Manifest:
    """A control keeps the scale at which its KL was first matched, on other texts perhaps."""
    named = dict(manifest.interventions)
    for name in stored.interventions.keys() & manifest.matched:
        first, again = stored.interventions[name], named[name]
        same_form = (first.description, len(first.edits)) == (again.description, len(again.edits))
        each = zip(first.vectors, again.vectors, strict=True)
        if same_form and all(a.d_model == b.d_model and a.cosine(b) > 0.999 for a, b in each):
            named[name] = with_stored_numbers(again, first)
    return replace(manifest, interventions=named)


def _in_stored_terms(manifest: Manifest, stored: Manifest) -> Manifest:
    """Use the stored vectors, and the stored strength of what has no size, as version 1 had."""
    named = dict(manifest.interventions)
    for name in named.keys() & stored.interventions.keys():
        named[name] = with_stored_numbers(named[name], stored.interventions[name])
    sizeless = {name for name, steering in named.items() if not steering.scales}
    earlier = (condition for grid in stored.grids for condition in grid.conditions)
    kept = {each.vector: each for each in earlier if each.vector in sizeless and each.sign == 1}
    (grid,) = manifest.grids
    grid = replace(grid, conditions=tuple(kept.get(each.vector, each) for each in grid.conditions))
    manifest = replace(manifest, interventions=named, grids=(grid,))
    return replace(manifest, identity=stored.identity, adopted=stored.adopted)


def _with_facts(adapter: Adapter, task: Task, manifest: Manifest) -> Manifest:
    named, keys = manifest.interventions, manifest.grids[0].keys()
    records = {name: function_record(steering, adapter.device) for name, steering in named.items()}
    telling = [BASELINE_NAME, PREFIX, *(name for name in named if named[name].functions)]
    keys = keys[keys["vector"].isin(telling)].drop_duplicates(["vector", "prompt"])
    inputs: dict[str, dict[str, str]] = {}
    each = zip(keys["vector"], keys["prompt"], task.job(keys, manifest).requests, strict=True)
    for name, prompt, requests in each:
        tokens = [_tokens_of(adapter, request) for request in requests]
        inputs.setdefault(name, {})[prompt] = xxhash.xxh3_64_hexdigest(repr(tokens).encode())
    functions = {name: record for name, record in records.items() if record}
    path = path_for(adapter, {place for steering in named.values() for place in steering.places})
    return replace(manifest, functions=functions, inputs=inputs, path=str(path))


def _tokens_of(adapter: Adapter, request: Request) -> list[object]:
    """Its ids, and the positions that a function chooses. Other choices follow from the ids."""
    text, edits = request.tokenized(adapter), request.steering.edits
    choices = [edit.tokens for edit in edits if isinstance(edit.tokens, Where)]
    return [request.ids, *(choice.chosen(text, len(text.ids)).tolist() for choice in choices)]


def _doubts(
    adapter: Adapter, task: Task, manifest: Manifest, stored: Manifest, rows: pd.DataFrame
) -> Iterator[str]:
    """Reasons to think that the stored `rows` came from another model, hook or function."""
    rows = _asked_for(rows, manifest)
    if not stored.model.trials and (stored.model.half_precision or rows.empty):
        yield (
            "no record of the model's weights, since it was made without out=. Only its own "
            "prompts, in float32, could show whether this is the same model"
        )
    doubtful = [name for name, steering in manifest.interventions.items() if steering.functions]
    if not stored.inputs:
        first_shared = [name for name in manifest.interventions if name in stored.interventions][:1]
        doubtful += [BASELINE_NAME, *first_shared] + [PREFIX] * bool(manifest.prefixes)
    replayable = rows[rows["vector"].isin(doubtful)]
    # Long prompts show what short ones cannot, such as another sliding window.
    longest_first = replayable.sort_values("prompt", key=lambda p: -p.str.len(), kind="stable")
    for _, group in longest_first.drop_duplicates([*KEY]).groupby("vector"):
        sample = group[:_REPLAYED].reset_index(drop=True)
        batches = task.job(sample[[*KEY]], manifest).run(adapter, None, lambda _: None)
        if not task.agrees(sample, pd.concat(batches).sort_index(), stored.model.tolerance):
            yield "rows that come out otherwise now: another model, hook or function"


def _asked_for(rows: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """The rows whose prompts this call has too."""
    return rows[rows["prompt"].isin(list(manifest.grids[0].prompts))]


def _take_scores_over(
    scores: ScoreColumns, manifest: Manifest, stored: Manifest, parts: Parts, folder: Folder
) -> Manifest:
    """Check the stored scores, mend outdated ones, and return `stored` without unused scorers."""
    corrected = [scores.corrected(table, stored, manifest) for table in parts.tables]
    rows = pd.concat(corrected, ignore_index=True)
    if impostors := scores.adopt(rows, stored.joined(manifest), stored.fluency_model):
        raise _refusal(folder, "; ".join(impostors))
    # A new scorer that is broken fails here, before the folder's manifest names it.
    scores.measure(_asked_for(rows, manifest)[:1], manifest)
    if any(new is not old for new, old in zip(corrected, parts.tables, strict=True)):
        # Until every part is mended, the manifest must still show that some are outdated.
        folder.write_manifest(stored)
        for index, table in enumerate(corrected):
            parts.update(index, table)
    scored = set(rows.columns[rows.notna().any()])
    used = {name: about for name, about in stored.scorers.items() if name in scored}
    return replace(stored, scorers=used)
