"""`steerlens explain`: what writes a vector, what reads it and where it goes, on one page."""

from argparse import Namespace
from typing import Any

import pandas as pd

import steerlens as sl
from steerlens.cli import inputs, outputs
from steerlens.cli.inputs import Assignment
from steerlens.cli.outputs import say
from steerlens.drawing import Picture, Section, report_html, table_html
from steerlens.files import atomic_path
from steerlens.models import Model
from steerlens.vectors.vector import summarise

_WRITERS = (
    "Each part's output along the vector, on the positive texts less the negative ones. "
    "The parts add up to the whole gap."
)
_READERS = (
    "How much of the change in log p(positive) − log p(negative) is lost when one part's output "
    "is held at its unsteered value. The direct path is what remains when all are held."
)
_TRACE = "The mean change that steering makes at each later block, at each text's last token."
_TOKENS = "The tokens of the texts with the highest projection on the vector, and the lowest."


def explain(args: Namespace) -> None:
    work = Assignment(args)
    model, layers = work.model, work.layers()
    if len(layers) > 1:
        raise sl.InputError("explain takes one block's vector. Choose it with --layer.")
    if work.stored is None or args.test is not None:
        train, test = work.pairs.split(0.25 if args.test is None else args.test, args.seed)
    else:
        train = test = work.pairs
    vec, strength = work.vectors(source=train)[layers[0]], work.strength(args.strength)
    vec = vec if strength is None else vec.with_strength(strength)
    steering, size = sl.Intervention(vec, positions=inputs.positions(args)), args.batch_size

    given = work.prompts(None) if args.prompts else None
    sections = [_writers(args, model, vec, test), _readers(args, model, steering, test)]
    traced = sl.trace(model, steering, given or work.prompts(48), batch_size=size)
    sections.append(_section("Where it goes", _TRACE, traced, [], traced.table))
    shown = sl.project(model, vec, given or test, batch_size=size)
    extremes: list[Any] = [shown.top(8, lowest) for lowest in (False, True)]
    sections.append(Section("Where it fires", _TOKENS, tables=[t._repr_html_() for t in extremes]))

    lead = f"The steering is {steering.edits[0]}, measured on {len(test.texts):,} texts."
    page = report_html(f"Why does it work? {summarise([vec])}", lead, sections)
    with atomic_path(args.save) as scratch:
        scratch.write_text(page, "utf-8")
    say(f"Report: {args.save}")


def _writers(args: Namespace, model: Model, vec: sl.SteeringVector, pairs: sl.Pairs) -> Section:
    heading = "What writes it"
    if vec.site == "z":
        return _missing(heading, "A vector for z is not a direction of the residual stream.")
    try:
        result = sl.writers(model, vec, pairs, batch_size=args.batch_size)
    except sl.ModelError as error:
        return _missing(heading, str(error))
    return _components(heading, _WRITERS, result)


def _readers(args: Namespace, model: Model, steering: sl.Intervention, pairs: sl.Pairs) -> Section:
    heading = "What reads it"
    if not pairs.paired:
        return _missing(heading, "These texts are unpaired, so they have no margin.")
    try:
        with inputs.cluster(args) as client:
            where = {"batch_size": args.batch_size, "out": args.out, "client": client}
            result = sl.readers(model, steering, pairs, layers=args.readers, **where)
    except sl.ModelError as error:
        return _missing(heading, str(error))
    return _components(heading, _READERS, result)


def _missing(heading: str, reason: str) -> Section:
    """A part that does not suit this model or these texts. The rest of the page is still of use."""
    say(f"{heading}: not measured. {reason}", "")
    return Section(heading, f"Not measured. {reason}")


def _components(heading: str, text: str, result: sl.WritersResult | sl.ReadersResult) -> Section:
    def named(rows: pd.DataFrame) -> pd.DataFrame:
        return rows.iloc[:, 3:].rename_axis("component").reset_index()

    say(f"{heading}. {result.note}")
    outputs.table(named(result.top(6)))
    say()
    return _section(heading, text, result, [table_html(named(result.top(8)))], named(result.table))


def _section(
    heading: str, text: str, result: Any, tables: list[str], rows: pd.DataFrame
) -> Section:
    picture = Picture.of(heading, result.note, result.plot())
    return Section(heading, text, [picture], tables, [table_html(rows)])
