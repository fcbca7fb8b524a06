"""A replication's folder, with its tables, figures and report. No result in it is replaced."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pandas as pd

from steerlens.drawing import Picture, Section, report_html, samples_html, sweep_figure, table_html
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
_SUMMARY = [
    "vector",
    "strength",
    "effect",
    "effect_low",
    "effect_high",
    "nll_cost",
    "repetitive",
    "scorer",
]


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
    sections = [
        Section("The seven claims", tables=[table_html(claims.replace("; ", "\n", regex=True))]),
        Section("How they were judged", RULE, tables=[_checks_html(checks)]),
        _stage_a(found),
        *_stage_b(found),
        *_analyses(found),
        Section("This run", tables=[table_html(run)]),
    ]
    for picture in (picture for section in sections for picture in section.pictures):
        write_once(folder / "figures" / f"{picture.name}.png", partial(write_bytes, picture.png))
    page = report_html("Sparse and one-bit steering vectors", _LEAD, sections)
    write_once(folder / REPORT, partial(write_bytes, page.encode()))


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


def _checks_html(checks: pd.DataFrame) -> str:
    ranges = [
        None if pd.isna(row.accepted_low) else f"{row.accepted_low:g} to {row.accepted_high:g}"
        for row in checks.itertuples()
    ]
    shown = ["claim", "measure", "study", "ours", "range", "verdict", "needs"]
    return table_html(checks.assign(range=ranges)[shown])


def _stage_a(found: Findings) -> Section:
    draw = partial(sweep_figure, found.stage_a)
    chosen = " and ".join(f"block {c.layer} at strength {c.strength:g}" for c in found.chosen)
    outcome = f"Chosen: {chosen}." if chosen else "No setting did, so stage B was not run."
    return Section(
        "Stage A: block and strength",
        "The effect is the mean score under the vector minus that under its negative. A setting "
        f"can go on if it costs at most {MAX_NLL_COST} nats per token, as the mean of both signs, "
        "and its effect is clearly "
        f"above zero. {outcome}",
        [
            Picture.of("stage_a_grid", "Effect by block and strength", draw("grid")),
            Picture.of("stage_a_cost", "Effect against fluency cost", draw("cost")),
        ],
        details=[table_html(found.stage_a[_SUMMARY].round(3))],
    )


def _stage_b(found: Findings) -> list[Section]:
    if (law := found.cosine_law) is None:
        return []
    by_k = sweep_figure(found.stage_b, "k")
    shares = law.table[["vector", "cosine", "retained", "retained_low", "retained_high", "scorer"]]
    return [
        Section(
            "Stage B: fewer coordinates",
            "Every variant has the dense vector's norm. The dense effect was chosen for being "
            "the largest, so the retained shares may be a little low.",
            [
                Picture.of("stage_b_k", "Effect against the number of coordinates", by_k),
                Picture.of("retention", "Retained effect against cosine", law.plot()),
            ],
            details=[table_html(found.stage_b[_SUMMARY].round(3)), table_html(shares.round(3))],
        )
    ]


def _samples(found: Findings) -> list[str]:
    """The best dense setting, and its one-bit variant that is nearest to a 64th of the width."""
    best = found.stage_a.loc[found.stage_a["effect"].idxmax()]
    layer, strength = found.chosen[0] if found.chosen else (best["layer"], best["strength"])
    signs = found.stage_b[(found.stage_b["kind"] == "one_bit") & (found.stage_b["layer"] == layer)]
    nearest = (signs["k"] - found.vectors[0].d_model / 64).abs().sort_values().index[:1]
    return [
        samples_html(found.sweep.samples(name, strength), f"{name}, strength {strength:g}")
        for name in [dense_name(layer), *signs.loc[nearest, "vector"]]
    ]


def _analyses(found: Findings) -> list[Section]:
    channels = found.channels
    layer = found.chosen[0].layer if found.chosen else None
    return [
        Section(
            "Samples",
            "The first prompts, unselected. generations.csv has every text.",
            tables=_samples(found),
        ),
        Section(
            "Where the concept can be read",
            "Contrast is the size of the difference between the sides. Accuracy is how reliably "
            "a probe finds it, however small it is.",
            [Picture.of("probe", "Accuracy and contrast by block", found.probe.plot())],
            details=[found.probe._repr_html_()],
        ),
        Section(
            "Which channels carry it",
            "The deviation over both sides contains the mean difference itself, so the two are "
            "bound to correlate. The within-class deviation does not.",
            [
                Picture.of("channels", "Coordinates against deviation", channels.plot(layer=layer)),
                Picture.of("energy", "Energy and overlap by block", channels.plot("energy")),
            ],
            details=[channels._repr_html_()],
        ),
        Section(
            "What it does to the logits",
            "Bars send the vector straight to the unembedding. Dots are the change under steering.",
            [
                Picture.of(f"lens_block_{block}", f"Top tokens at block {block}", lens.plot())
                for block, lens in found.lenses.items()
            ],
        ),
    ]
