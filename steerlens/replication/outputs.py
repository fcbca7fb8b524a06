"""A replication's folder, with its tables, figures and report. No result in it is replaced."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import pandas as pd

from steerlens.drawing import Canvas, View
from steerlens.drawing.sweeps import sweep_figure
from steerlens.drawing.views import page_html
from steerlens.errors import FileError
from steerlens.files import PathLike, atomic_path, readable_file, sole_writer, write_csv
from steerlens.replication.claims import RULE, Findings
from steerlens.replication.stages import MAX_NLL_COST, Design, Size, dense_name
from steerlens.storage.identity import ModelRecord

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


@contextmanager
def claimed(out: PathLike, model: ModelRecord, settings: Mapping[str, object]) -> Iterator[Path]:
    """Lock a folder that is empty, or holds a replication with this model and these settings."""
    folder = Path(out).expanduser()
    record = folder / _RECORD
    if not record.exists() and any(folder.glob("[!.]*")):
        raise FileError(f"{folder} holds files that are not a replication's. Use an empty folder.")
    with sole_writer(folder):
        if not record.exists():
            data = {"format": FORMAT, "version": VERSION, "settings": settings}
            write_bytes(json.dumps(data | {"model": asdict(model)}, indent=1).encode(), record)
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


def write_bytes(data: bytes, path: Path) -> None:
    with atomic_path(path) as scratch:
        scratch.write_bytes(data)


def _differences(record: Path, model: ModelRecord, settings: Mapping[str, object]) -> list[str]:
    text = readable_file(record, _MAX_RECORD_BYTES).read_bytes()
    try:
        stored = json.loads(text)
        if stored["format"] != FORMAT or stored["version"] not in range(1, VERSION + 1):
            return ["format version"]
        changed = [name for name, value in settings.items() if stored["settings"][name] != value]
        if ModelRecord.from_dict(stored["model"]).differences(model):
            changed.append("model")
        return changed
    except (ValueError, KeyError, TypeError) as error:
        raise FileError(f"{record} is damaged. Restore it, or use another folder.") from error


def write_outputs(
    folder: Path,
    found: Findings,
    claims: pd.DataFrame,
    checks: pd.DataFrame,
    facts: Mapping[str, object],
) -> None:
    """Write whichever files are missing. The report comes last, so it marks a finished run."""
    for name, table in ({"claims": claims, "checks": checks} | _tables(found)).items():
        write_once(folder / "tables" / f"{name}.csv", partial(write_csv, table))
    write_once(folder / "generations.csv", found.sweep.to_csv)
    run = pd.DataFrame({"setting": list(facts), "value": [str(v) for v in facts.values()]})
    figures = _figures(found)
    for name, figure in figures.items():
        write_once(folder / "figures" / f"{name}.png", partial(write_bytes, figure._repr_png_()))
    judged = checks[
        ["claim", "measure", "study", "ours", "accepted_low", "accepted_high", "verdict"]
    ]
    judged = judged.rename(columns={"accepted_low": "from", "accepted_high": "to"})
    lenses = [(lens, figures[f"lens_block_{block}"]) for block, lens in found.lenses.items()]
    sections: dict[str, list[Any]] = {
        "": [View(_LEAD), claims_view(claims)],
        "How they were judged": [View(RULE, judged, most=len(judged))],
        "Stage A: block and strength": [
            _stage_a(found),
            figures["stage_a_grid"],
            figures["stage_a_cost"],
        ],
    }
    if found.cosine_law is not None:
        stage_b = View(_STAGE_B, found.stage_b[_SUMMARY], most=len(found.stage_b))
        sections["Stage B: fewer coordinates"] = [
            stage_b,
            figures["stage_b_k"],
            found.cosine_law,
            figures["retention"],
        ]
    sections |= {
        "The first samples, unselected": _samples(found),
        "Where the concept can be read": [found.probe, figures["probe"]],
        "Which channels carry it": [found.channels, figures["channels"], figures["energy"]],
        "What it does to the logits": list(chain(*lenses)),
        "This run": [View("", run)],
    }
    page = page_html("Sparse and one-bit steering vectors", sections)
    write_once(folder / REPORT, partial(write_bytes, page.encode()))


def claims_view(claims: pd.DataFrame) -> View:
    counts = [f"{count} {verdict}" for verdict, count in claims["verdict"].value_counts().items()]
    return View(f"Of the seven claims: {', '.join(counts)}.", claims, "claims", prose=True)


def _tables(found: Findings) -> dict[str, pd.DataFrame]:
    tables = {
        "stage_a": found.stage_a,
        "probe": found.probe.table,
        "channels": found.channels.table,
        "channels_summary": found.channels.summary(),
        "channels_overlap": found.channels.overlap().reset_index(),
    }
    if found.retention:
        tables |= {"stage_b": found.stage_b, "retention": found.retention.table}
    return tables | {f"lens_block_{layer}": lens.table for layer, lens in found.lenses.items()}


def _figures(found: Findings) -> dict[str, Any]:
    label, channels = f"effect ({found.sweep.scorers[0]})", found.channels
    figures = {
        "stage_a_grid": sweep_figure(found.stage_a, "grid", label, Canvas()),
        "stage_a_cost": sweep_figure(found.stage_a, "cost", label, Canvas()),
        "probe": found.probe.plot(),
        "channels": channels.plot(layer=found.chosen[0].layer if found.chosen else None),
        "energy": channels.plot("energy"),
    }
    if found.cosine_law is not None:
        figures["stage_b_k"] = sweep_figure(found.stage_b, "k", label, Canvas())
        figures["retention"] = found.cosine_law.plot()
    return figures | {f"lens_block_{block}": lens.plot() for block, lens in found.lenses.items()}


def _stage_a(found: Findings) -> View:
    chosen = " and ".join(f"block {c.layer} at strength {c.strength:g}" for c in found.chosen)
    return View(
        "The effect is the mean score under the vector minus that under its negative. A setting "
        f"can go on if it costs at most {MAX_NLL_COST} nats per token, as the mean of both signs, "
        f"and its effect is clearly above zero. Chosen: {chosen or 'none'}.",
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
        for name in [dense_name(layer), *signs.loc[nearest, "vector"]]
    ]
