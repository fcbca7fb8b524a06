"""`replicate`: both stages and every analysis, into a folder in which no result is replaced."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pandas as pd

from steerlens import files
from steerlens.analysis.channels import ChannelsView, rank_channels
from steerlens.analysis.cosines import SPARSE_KINDS, retention
from steerlens.analysis.lens import logit_lens
from steerlens.data import CONCEPTS, Pairs, builtin_prompts
from steerlens.data.texts import as_texts, is_templated
from steerlens.data.tokenizing import encode
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.analyses import claims_figure
from steerlens.drawing.sweeps import SweepView, sweep_figure
from steerlens.drawing.views import page_html
from steerlens.engine.reading import pair_readings
from steerlens.errors import FileError, InputError, check_count
from steerlens.evaluation import SweepResult, sweep
from steerlens.evaluation.running import Client, Resources
from steerlens.evaluation.scoring.choosing import Spec, as_scorers
from steerlens.evaluation.sweep import summary_at_mean_cost
from steerlens.files import PathLike, write_bytes, write_csv
from steerlens.fitting.extraction import labelled_activations, mean_differences
from steerlens.fitting.probing.by_block import probe_activations
from steerlens.fitting.probing.validation import split
from steerlens.models import Model, adapt
from steerlens.replication import stages
from steerlens.replication.claims import RULE, Findings, judge
from steerlens.replication.stages import Design, Size
from steerlens.storage.identity import ModelRecord
from steerlens.vectors import load_vectors

# The settings that the study chose. They are fixed here, so the lens does not depend on stage A.
_LENS_STRENGTHS = {9: 0.25, 11: 0.5}
_LIBRARIES = ("steerlens", "transformer-lens", "torch")
# Its versions differ only in how they record the model.
FORMAT, VERSION = "steerlens.replication", 4
_RECORD = "replication.json"
_MAX_RECORD_BYTES = 2**20
REPORT = "report.html"
_LEAD = (
    "A replication of Hanish Keloth's “Sparse and One-Bit Steering Vectors: How Few Residual "
    "Dimensions Does It Take to Flip GPT-1's Sentiment?” (2026). The study's figures are for "
    "sentiment in GPT-1. Ours are for the run described at the end, with 95 % intervals."
)
_STAGE_B = (
    "Every variant has the dense vector's norm. The dense effect was chosen for being the largest, "
    "so the retained shares may be a little low."
)
_SUMMARY = ["vector", "strength", "effect", "effect_low", "effect_high", "nll_cost", "repetitive"]


@dataclass(frozen=True, repr=False, eq=False)
class Replication(Shown):
    """`.claims` has a row per claim, `.checks` the numbers behind them, `.findings` the rest."""

    claims: pd.DataFrame
    checks: pd.DataFrame
    report: Path
    findings: Findings

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw each check's interval against its accepted range."""
        return claims_figure(self.checks, Canvas(ax, caption))

    def view(self) -> View:
        return replace(claims_view(self.claims), note=f"Report: {self.report}")


def replicate(
    model: Model,
    pairs: Pairs | None = None,
    prompts: Iterable[str] | None = None,
    *,
    out: PathLike,
    quick: bool = False,
    more_prompts: Iterable[str] | None = None,
    samples: int | Mapping[int, int] = 1,
    supports: int | None = None,
    scorer: Spec | None = None,
    seed: int = 0,
    batch_size: int | None = None,
    client: Client | None = None,
) -> Replication:
    """Run the study on this model, and judge its seven claims. The same call resumes from `out`.

    `more_prompts`, `samples` and `supports` enlarge stage B, and reuse the texts that `out` holds.
    The result's `needs` column says which of them an inconclusive claim lacks.

    Args:
        pairs: By default, the built-in sentiment pairs.
        prompts: By default, the first 24 built-in ones.
        out: An empty folder, for the generations, tables, figures and `report.html`.
        quick: A small grid with shorter texts, which tests the pipeline more than the claims.
        more_prompts: Further prompts for stage B. Those already among `prompts` are skipped.
        samples: The least samples a prompt in stage B. `{1: 8}` gives 8 to only the vectors that
            claim 1 rests on.
        supports: The random supports for each k, for claim 4. By default 3, or 1 if `quick`.
        scorer: What to measure, such as the pairs themselves. A built-in concept has its own.
        client: A Dask client whose workers do the generating.
    """
    adapter = adapt(model)
    pairs = Pairs.builtin("sentiment") if pairs is None else pairs
    texts = builtin_prompts()[: stages.PROMPTS] if prompts is None else as_texts(prompts, "prompt")
    design = Design.of(adapter.n_layers, adapter.d_model, quick)
    size, more = Size.of(design, samples, supports), _new_prompts(more_prompts, texts)
    # What cannot run must fail before the folder is tied to these settings.
    seed, where = check_count("seed", seed, 0), Resources(batch_size, None, client)
    split(pairs, pair_readings(adapter, pairs, "last"), np.random.default_rng(seed))
    if len(set(texts)) < 2:
        raise InputError("Verdicts need intervals over prompts. Give at least two different ones.")
    encode(adapter, texts + more, room=design.max_new_tokens)
    if scorer is None and pairs.concept not in CONCEPTS:
        raise InputError(
            "These pairs are your own, so say what to measure. Pass scorer=pairs for a judge that "
            "is learned from them, or scorer='vader' for sentiment."
        )
    scorers = as_scorers([str(pairs.concept) if scorer is None else scorer])
    data = digest(pairs.positive, pairs.negative, pairs.paired, pairs.groups, pairs.unread_suffix)
    settings = {"pairs": data, "prompts": digest(texts), "quick": bool(quick)}
    named = {"scorer": scorers[0].name, "seed": seed}
    with claimed(out, ModelRecord.of(adapter), settings | named) as folder:
        options: Any = vars(where) | {"out": folder / "sweep", "scorers": scorers, "seed": seed}
        run = partial(sweep, model, max_new_tokens=design.max_new_tokens, **options)
        runs = partial(run, prompts=texts), partial(run, prompts=texts + more)
        found = _measure(model, pairs, folder, runs, design, size, seed, batch_size)
        claims, checks = judge(found)
        facts = {
            "model": f"{adapter.name or adapter.architecture}, {adapter.dtype}, {adapter.device}",
            "pairs": pairs,
            "prompts": f"{len(texts)}, continued by {design.max_new_tokens} tokens",
            "more prompts in stage B": len(more),
            "least samples a prompt, for claims 1 to 4": ", ".join(map(str, size.samples.values())),
            "random supports for each k": size.supports,
            "grid": "quick, which tests the pipeline more than the claims" if quick else "full",
            "generations": f"{len(found.sweep.generations):,}",
            **named,
        }
        outputs = folder_of_size(folder, design, size, more)
        write_outputs(outputs, found, claims, checks, facts | {n: version(n) for n in _LIBRARIES})
    return Replication(claims, checks, outputs / REPORT, found)


def _new_prompts(more_prompts: Iterable[str] | None, prompts: list[str]) -> list[str]:
    if more_prompts is None:
        return []
    given, known = as_texts(more_prompts, "prompt"), set(prompts)
    if {*map(is_templated, given)} != {is_templated(prompts[0])}:
        raise InputError("Pass both lists of prompts through chat_prompts, or neither.")
    if not (new := [text for text in dict.fromkeys(given) if text not in known]):
        raise InputError("The run already has all of the further prompts. Give some new ones.")
    return new


def _measure(
    model: Model,
    pairs: Pairs,
    folder: Path,
    runs: tuple[stages.Sweeper, stages.Sweeper],
    design: Design,
    size: Size,
    seed: int,
    batch_size: int | None,
) -> Findings:
    read = labelled_activations(model, pairs, batch_size=batch_size)
    probed, channels = probe_activations(read, seed), rank_channels(read, pairs)
    # A resumed run takes the stored vectors, since rounding could reorder their coordinates.
    stored = folder / "vectors.safetensors"
    # Strength is the study's here: a fraction of the mean norm at the token that is read.
    write_once(stored, mean_differences(read, pairs, read.read_norms.tolist()).save)
    vectors = load_vectors(stored)
    run_a, run_b = runs
    first = stages.stage_a(run_a, vectors, design)
    grid = summary_at_mean_cost(first)
    chosen = stages.choose(grid, len(design.samples))
    sweeps = [first, *stages.stage_b(run_b, vectors, chosen, design, size, seed)]
    # The folder may also hold a larger run's texts, which are no part of this one.
    result = SweepResult.joined(sweeps)
    summary = summary_at_mean_cost(result)
    sparse = summary[summary.set_index(["layer", "strength"]).index.isin(chosen)]
    law = retention(result) if sparse["kind"].isin(SPARSE_KINDS).any() else None
    at = {stages.scaled_block(block, len(vectors)): size for block, size in _LENS_STRENGTHS.items()}
    lenses = {n: logit_lens(model, vectors[n].with_strength(at[n])) for n in at if vectors[n].norm}
    return Findings(design, vectors, result, grid, chosen, sparse, law, probed, channels, lenses)


@contextmanager
def claimed(out: PathLike, model: ModelRecord, settings: Mapping[str, object]) -> Iterator[Path]:
    """Lock a folder that is empty, or holds a replication with this model and these settings."""
    folder = Path(out).expanduser()
    record = folder / _RECORD
    if not record.exists() and any(folder.glob("[!.]*")):
        raise FileError(f"{folder} holds files that are not a replication's. Use an empty folder.")
    with files.sole_writer(folder):
        if not record.exists():
            data = {"format": FORMAT, "version": VERSION, "settings": settings}
            write_bytes(record, json.dumps(data | {"model": asdict(model)}, indent=1).encode())
        elif differences := _differences(record, model, settings):
            raise FileError(
                f"{folder} holds a replication that differs in: {', '.join(differences)}. "
                "Use another folder, or the same settings."
            )
        yield folder


def folder_of_size(folder: Path, design: Design, size: Size, more_prompts: list[str]) -> Path:
    """Where a run's tables and report go. A larger run has its own place, and replaces nothing."""
    least, names = Size.of(design), []
    if more_prompts:
        names.append(f"more-prompts-{len(more_prompts)}-{digest(more_prompts)[:8]}")
    if size.samples != least.samples:
        names.append("samples-" + "-".join(map(str, size.samples.values())))
    if size.supports != least.supports:
        names.append(f"supports-{size.supports}")
    return folder / "_".join(names)


def digest(*parts: object) -> str:
    """A fingerprint of texts and labels."""
    return hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()


def write_once(path: Path, write: Callable[[Path], object]) -> None:
    """Write a file unless an earlier run did. Writes are atomic, so one that exists is whole."""
    if not path.exists():
        write(path)


def _differences(record: Path, model: ModelRecord, settings: Mapping[str, object]) -> list[str]:
    text = files.readable_file(record, _MAX_RECORD_BYTES).read_bytes()
    with files.reported_as_damage(
        record, "a replication's record", "Restore it, or use another folder."
    ):
        stored = json.loads(text)
        if stored["format"] != FORMAT or stored["version"] not in range(1, VERSION + 1):
            return ["format version"]
        changed = [name for name, value in settings.items() if stored["settings"][name] != value]
        if ModelRecord.from_dict(stored["model"]).differences(model):
            changed.append("model")
        return changed


def write_outputs(
    folder: Path, found: Findings, claims: pd.DataFrame, checks: pd.DataFrame, facts: Mapping
) -> None:
    """Write whichever files are missing. The report comes last, so it marks a finished run."""

    def tabled(**tables: pd.DataFrame) -> None:
        for name, table in tables.items():
            write_once(folder / f"tables/{name}.csv", partial(write_csv, table))

    def drawn(name: str, figure: Any) -> Figure:
        write_once(folder / f"figures/{name}.png", partial(write_bytes, data=figure._repr_png_()))
        return figure

    def swept(stage: str, view: SweepView) -> Figure:
        label = f"effect ({found.sweep.scorers[0]})"
        return drawn(f"{stage}_{view}", sweep_figure(getattr(found, stage), view, label, Canvas()))

    probe, channels = found.probe, found.channels
    write_once(folder / "generations.csv", found.sweep.to_csv)
    tabled(claims=claims, checks=checks, stage_a=found.stage_a, probe=probe.table)
    tabled(channels=channels.table, channels_summary=channels.summary())
    tabled(channels_overlap=channels.overlap().reset_index())
    judged = checks.rename(columns={"accepted_low": "from", "accepted_high": "to"})
    judged = judged[["claim", "measure", "study", "ours", "from", "to", "verdict"]]
    grids = swept("stage_a", "grid"), swept("stage_a", "cost")
    sections: dict[str, list[Any]] = {
        "": [View(_LEAD), claims_view(claims)],
        "How they were judged": [View(RULE, judged, most=len(judged))],
        "Stage A: block and strength": [_stage_a(found), *grids],
    }
    if found.retention and (law := found.cosine_law):
        tabled(stage_b=found.stage_b, retention=found.retention.table)
        rows = View(_STAGE_B, found.stage_b[_SUMMARY], most=len(found.stage_b))
        by_k, by_cosine = swept("stage_b", "k"), drawn("retention", law.plot())
        sections["Stage B: fewer coordinates"] = [rows, by_k, law, by_cosine]
    sections["The first samples, unselected"] = _samples(found)
    sections["Where the concept can be read"] = [probe, drawn("probe", probe.plot())]
    best = found.chosen[0].layer if found.chosen else None
    both = (drawn(view, channels.plot(view, best)) for view in get_args(ChannelsView))
    sections["Which channels carry it"] = [channels, *both]
    sections["What it does to the logits"] = lenses = list[Any]()
    for block, lens in found.lenses.items():
        tabled(**{f"lens_block_{block}": lens.table})
        lenses += [lens, drawn(f"lens_block_{block}", lens.plot())]
    run = pd.DataFrame({"setting": list(facts), "value": [str(v) for v in facts.values()]})
    sections["This run"] = [View("", run)]
    page = page_html("Sparse and one-bit steering vectors", sections)
    write_once(folder / REPORT, partial(write_bytes, data=page.encode()))


def claims_view(claims: pd.DataFrame) -> View:
    counts = [f"{count} {verdict}" for verdict, count in claims["verdict"].value_counts().items()]
    return View(f"Of the seven claims: {', '.join(counts)}.", claims, "claims", prose=True)


def _stage_a(found: Findings) -> View:
    chosen = " and ".join(f"block {c.layer} at strength {c.strength:g}" for c in found.chosen)
    return View(
        "The effect is the mean score under the vector minus that under its negative. A setting "
        f"can go on if it costs at most {stages.MAX_NLL_COST} nats per token, as the mean of both "
        f"signs, and its effect is clearly above zero. Chosen: {chosen or 'none'}.",
        found.stage_a[_SUMMARY],
    )


def _samples(found: Findings) -> list[View]:
    """The best dense setting, and its one-bit variant that is nearest to a 64th of the width."""
    best = found.stage_a.loc[found.stage_a["effect"].idxmax()]
    layer, strength = found.chosen[0] if found.chosen else (best["layer"], best["strength"])
    signs = found.stage_b[(found.stage_b["kind"] == "one_bit") & (found.stage_b["layer"] == layer)]
    nearest = (signs["k"] - found.vectors[0].d_model / 64).abs().sort_values().index[:1]
    return [
        View(f"{name}, strength {strength:g}", found.sweep.samples(name, strength), prose=True)
        for name in [stages.dense_name(layer), *signs.loc[nearest, "vector"]]
    ]
