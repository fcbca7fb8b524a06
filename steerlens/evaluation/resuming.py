"""Take a folder's rows over, once it is certain that this call would make the same ones.

The facts that decide a row must be the same: the settings, the weights, what the model computes on
fixed tokens, the intervention, and the row's own tokens. Where a fact cannot be kept, as of a
function or a scorer, or was not kept, some stored rows are made or scored again.
"""

from collections.abc import Iterator
from dataclasses import replace

import pandas as pd
import xxhash

from steerlens.engine import Request
from steerlens.engine.packed.choosing import path_for
from steerlens.errors import FileError
from steerlens.evaluation.planning import Task
from steerlens.evaluation.score_columns import ScoreColumns
from steerlens.models import Adapter
from steerlens.steering.tokens import Where
from steerlens.storage.conditions import BASELINE_NAME, KEY, PREFIX
from steerlens.storage.folder import Folder, Parts
from steerlens.storage.identity import function_record, with_stored_numbers
from steerlens.storage.manifest import Manifest

_REPLAYED = 8  # rows of each kind that cannot be vouched for otherwise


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
        raise _refusal(folder, "; ".join(differences))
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
    return FileError(
        f"{folder.path} holds a run with {difference}. "
        "Use another folder or name, or the same settings."
    )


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
    stored_conditions = {
        condition.vector: condition
        for grid in stored.grids
        for condition in grid.conditions
        if condition.vector in sizeless and condition.sign == 1
    }
    (grid,) = manifest.grids
    conditions = [stored_conditions.get(asked.vector, asked) for asked in grid.conditions]
    return replace(
        manifest,
        interventions=named,
        grids=(replace(grid, conditions=tuple(conditions)),),
        identity=stored.identity,
        adopted=stored.adopted,
    )


def _with_facts(adapter: Adapter, task: Task, manifest: Manifest) -> Manifest:
    named, keys = manifest.interventions, manifest.grids[0].keys()
    functions = {
        name: function_record(steering, adapter.device) for name, steering in named.items()
    }
    telling = [BASELINE_NAME, PREFIX, *(name for name in named if named[name].functions)]
    keys = keys[keys["vector"].isin(telling)].drop_duplicates(["vector", "prompt"])
    inputs: dict[str, dict[str, str]] = {}
    each = zip(keys["vector"], keys["prompt"], task.job(keys, manifest).requests, strict=True)
    for name, prompt, requests in each:
        tokens = [_tokens_of(adapter, request) for request in requests]
        inputs.setdefault(name, {})[prompt] = xxhash.xxh3_64_hexdigest(repr(tokens).encode())
    return replace(
        manifest,
        functions={name: record for name, record in functions.items() if record},
        inputs=inputs,
        path=str(path_for(adapter, {place for each in named.values() for place in each.places})),
    )


def _tokens_of(adapter: Adapter, request: Request) -> list[object]:
    """Its ids, and the positions that a function chooses. Other choices follow from the ids."""
    text, edits = request.tokenized(adapter), request.steering.edits
    choices = [edit.tokens for edit in edits if isinstance(edit.tokens, Where)]
    return [request.ids, *(choice.chosen(text, len(text.ids)).tolist() for choice in choices)]


def _doubts(
    adapter: Adapter, task: Task, manifest: Manifest, stored: Manifest, rows: pd.DataFrame
) -> Iterator[str]:
    """Reasons to think that the stored `rows` came from another model, hook or function."""
    if not stored.model.trials and (
        stored.model.half_precision or _asked_for(rows, manifest).empty
    ):
        yield (
            "no record of the model's weights, since it was made without out=. Only its own "
            "prompts, in float32, could show whether this is the same model"
        )
    doubtful = [name for name, steering in manifest.interventions.items() if steering.functions]
    if not stored.inputs:
        first_shared = [name for name in manifest.interventions if name in stored.interventions][:1]
        doubtful += [BASELINE_NAME, *first_shared]
        if manifest.prefixes is not None:
            doubtful.append(PREFIX)
    replayable = _asked_for(rows[rows["vector"].isin(doubtful)], manifest)
    for sample in _longest_of_each_name(replayable):
        batches = task.job(sample[[*KEY]], manifest).run(adapter, None, lambda _: None)
        if not task.agrees(sample, pd.concat(batches).sort_index(), stored.model.tolerance):
            yield "rows that come out otherwise now: another model, hook or function"


def _asked_for(rows: pd.DataFrame, manifest: Manifest) -> pd.DataFrame:
    """The rows whose prompts this call has too."""
    return rows[rows["prompt"].isin(list(manifest.grids[0].prompts))]


def _longest_of_each_name(rows: pd.DataFrame) -> Iterator[pd.DataFrame]:
    """Long prompts show what short ones cannot, such as another sliding window."""
    longest_first = rows.sort_values("prompt", key=lambda texts: -texts.str.len(), kind="stable")
    for _, group in longest_first.drop_duplicates([*KEY]).groupby("vector"):
        yield group[:_REPLAYED].reset_index(drop=True)


def _take_scores_over(
    scores: ScoreColumns, manifest: Manifest, stored: Manifest, parts: Parts, folder: Folder
) -> Manifest:
    """Check the stored scores, mend outdated ones, and return `stored` without unused scorers."""
    corrected = scores.corrected(parts.tables, stored, manifest)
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
