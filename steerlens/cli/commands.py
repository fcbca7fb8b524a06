"""One function a command."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import steerlens as sl
from steerlens.auditing import explanation, save_page
from steerlens.cli import inputs
from steerlens.cli.inputs import Assignment, picked
from steerlens.cli.outputs import say, show
from steerlens.data.concepts import builtin_questions
from steerlens.data.layouts import ColumnOptions, read_texts
from steerlens.data.texts import Text, shown
from steerlens.drawing import View
from steerlens.files import atomic_path, write_csv
from steerlens.sites import Place
from steerlens.vectors import formats
from steerlens.vectors.vector import summarise, vectors_view


def sweep(args: Namespace) -> None:
    work = Assignment(args)
    named = _conditions(args, work, work.vectors(), args.k)
    options = _comparing(args, work) | inputs.sampling(args) | picked(args, "samples")
    options["fluency_model"] = args.fluency_model and inputs.model(args, args.fluency_model)
    result = sl.sweep(work.model, named, work.prompts(48), scorers=work.scorers, **options)
    _write(args, result, result.generations)
    show(*map(result.view, result.scorers))


def evaluate(args: Namespace) -> None:
    work = Assignment(args)
    train, test = work.split()
    named = _conditions(args, work, work.vectors(source=train), ks=[])
    result = sl.evaluate(work.model, named, test, seed=args.seed, **_comparing(args, work, train))
    _write(args, result, result.table)
    show(result, View("Pair by pair:", result.steerability(), "steerability"))


def audit(args: Namespace) -> None:
    work = Assignment(args)
    options = picked(args, "max_kl", "explain") | inputs.running(args) | inputs.sampling(args)
    options |= {"scorer": work.scorers or None, "chat": args.chat or None}
    prompts = work.prompts(None) if args.prompts else None
    result = sl.audit(work.model, work.pairs, prompts, **options)
    result.save(args.save)
    show(result, f"Report: {args.save}")


def explain(args: Namespace) -> None:
    if args.strength == 0:
        raise sl.InputError("At --strength 0 nothing is steered. Give another, such as 0.25.")
    work = Assignment(args)
    if len(layers := work.layers()) > 1:
        raise sl.InputError("explain takes one block's vector. Choose it with --layer.")
    train, test = work.split()
    vec, strength = work.vectors(source=train)[layers[0]], work.strength(args.strength)
    size = vec.strength if strength is None else strength
    steering = sl.Intervention(vec.with_strength(size), positions=inputs.positions(args))
    options = inputs.running(args) | {"layers": args.readers}
    sections = explanation(work.model, steering, test, work.prompts(48), **options)
    about = f"{summarise([vec])}, from {' and '.join(args.pairs or ['the built-in pairs'])}"
    lead = View(
        f"The vector ({about}) is added at strength {size:.3g}, and tested on {len(test):,} pairs."
    )
    save_page(args.save, "Why does it work?", {"": [lead]} | sections)
    show(lead, *(parts[0] for parts in list(sections.values())[:-1]), f"Report: {args.save}")


def extract(args: Namespace) -> None:
    work = Assignment(args)
    work.check_saving(work.layers(every=True))
    vectors = work.vectors(every=True)
    vectors.save(args.save, drop_block_0=args.drop_block_0)
    show(vectors_view(list(vectors.values())), f"Saved to {args.save}")


def generate(args: Namespace) -> None:
    work = Assignment(args)
    prompts, vectors = work.prompts(4, args.prompt), work.vectors()
    if (strength := work.strength(args.strength)) is not None:
        vectors = vectors.with_strength(strength)
    steering, sampling = inputs.intervention(args, vectors), inputs.sampling(args)
    if args.stream:
        if len(prompts) > 1:
            raise sl.InputError("--stream takes one prompt. Give one, or leave --stream out.")
        for piece in sl.stream(work.model, prompts[0], steering, **sampling):
            say(piece, end="")
        return say()
    texts = sl.generate(work.model, prompts, steering, **sampling)
    for prompt, text in zip(prompts, texts, strict=True):
        say(text if args.chat else f"{shown(prompt)} | {text.strip()}")


def project(args: Namespace) -> None:
    work = Assignment(args)
    result = sl.project(work.model, work.vectors(), work.prompts(4, args.prompt))
    _write(args, result, result.table)
    for text, rows in result.table.groupby("text", sort=False):
        wide = rows.pivot_table("projection", ["position", "token"], "layer")
        show(View(text, wide.add_prefix("block ").reset_index(), most=len(wide)))


def compress(args: Namespace) -> None:
    work = Assignment(args)
    work.check_saving(args.across or work.layers())
    vectors, strength = work.vectors(), work.strength(args.strength)
    if work.stored is not None and len(vectors) > 1 and not (args.layer or args.across):
        raise sl.InputError(
            f"{args.vectors} has {len(vectors)} blocks. Choose with --layer, or use --across."
        )
    options = {"one_bit": not args.real, "seed": args.seed}
    scaled = vectors if strength is None else vectors.with_strength(strength)
    sources = [scaled] if args.across else [sl.VectorSet([vec]) for vec in scaled.values()]
    search = partial(sl.compress, work.model, pairs=work.pairs, k=args.k, layers=args.across)
    _keep(args, [search(source, **options) for source in sources])


def train(args: Namespace) -> None:
    work = Assignment(args)
    work.check_saving(layers := work.layers())
    options = picked(args, "max_nll_cost", "max_kl", "k", "seed")
    scorer = None if args.judge == "pairs" else args.judge
    _keep(args, [sl.train(work.model, work.pairs, layers, scorer=scorer, **options)])


def distil(args: Namespace) -> None:
    questions = inputs.prompts(args, args.prompts)
    formats.check_writable(args.save, [Place(layer) for layer in args.layer or [1]], False)
    system = args.system if args.opposite is None else (args.system, args.opposite)
    options = picked(args, "k", "chat", "max_new_tokens", "seed")
    result = sl.distil(inputs.model(args), system, questions, layers=args.layer, **options)
    _keep(args, [result.vectors])
    show(result, f"Saved to {args.save}")


def tune(args: Namespace) -> None:
    work = Assignment(args)
    work.check_saving(work.layers(every=True)[-1:])
    options = picked(args, "max_nll_cost", "max_kl", "widths", "samples") | inputs.running(args)
    options |= inputs.sampling(args) | {"positions": inputs.positions(args)}
    options |= {"strengths": args.strength, "scorers": work.scorers}
    result = sl.tune(work.model, work.vectors(every=True), work.prompts(48), **options)
    show(result)
    if args.save:
        result.vector.save(args.save)


def probe(args: Namespace) -> None:
    labelled = inputs.labelled(args)
    work = Assignment(args)
    if labelled is not None and args.chat:
        labelled = sl.chat_pairs(work.model, labelled, system=args.system)
    data = work.pairs if labelled is None else labelled
    penalty: Any = "auto" if args.penalty == ["auto"] else args.penalty
    options = picked(args, "site", "pool", "k", "seed")
    result = sl.probe(work.model, data, layers=args.layer, penalty=penalty, **options)
    _write(args, result, result.table)
    show(result)
    if len(result.classes or ()) > 2:
        show(View("What each class is taken for:", result.confusion()["share"].round(2)))
    if args.save:
        result[result.highest].save(args.save)
        say(f"Saved the probe at {result.describe(result.highest)} to {args.save}")


def replicate(args: Namespace) -> None:
    built_in = args.more_prompts is True
    more = sl.builtin_prompts() if built_in else inputs.prompts(args, args.more_prompts)
    work = Assignment(args)
    if more and args.chat:
        more = sl.chat_prompts(work.model, more, system=args.system)
    scorer, *others = work.scorers
    if others:
        raise sl.InputError("The claims are judged by one scorer. Give only one.")
    options = picked(args, "quick", "samples", "supports", "seed") | inputs.running(args)
    options |= {"more_prompts": more, "scorer": scorer}
    show(sl.replicate(work.model, work.pairs, work.prompts(24), **options))


def export(args: Namespace) -> None:
    steering, texts = inputs.saved_steering(args), inputs.prompts(args, args.prompts)
    if args.strength is not None:
        steering = steering.with_strength(args.strength)
    model = inputs.model(args)
    if not inputs.in_template(args, model):
        texts = texts or (None if args.chat is None else builtin_questions(chat=False))
    elif texts:
        texts = sl.chat_prompts(model, texts)
    result = sl.export(model, steering, args.folder, texts, merge=args.merge)
    show(result, f"Saved to {args.folder}")


def monitor(args: Namespace) -> None:
    watcher = sl.Monitor.load(args.monitor)
    columns = ColumnOptions(text=args.text, prompt=args.prompt)
    entries = read_texts(args.texts, columns, (args.encoding, args.key, args.escapes))
    model, texts = inputs.model(args), [Text.of(entry.text) for entry in entries]
    chat = inputs.in_template(args, model)
    given: Any = [text.conversation if chat and text.messages else text for text in texts]
    scores = watcher.score(model, given)
    said = {"prompt": [t.question for t in texts], "text": [t.response.lstrip() for t in texts]}
    write_csv(scores.assign(place=[entry.place for entry in entries], **said), args.save)
    flagged = f"Flagged {scores['flagged'].sum():,} of {len(texts):,} texts."
    show(flagged, watcher, f"Saved to {args.save}")


def inspect(args: Namespace) -> None:
    show(vectors_view(list(inputs.stored_vectors(args).values())))


def _conditions(
    args: Namespace, work: Assignment, vectors: sl.VectorSet, ks: list[int] | None
) -> dict[str, sl.Intervention]:
    """Each block alone or, with --band or a whole stored file, all together; and sparse forms."""
    together = args.band or (work.stored is not None and not args.layer)
    groups = [list(vectors.values())] if together else [[vec] for vec in vectors.values()]
    named = {}
    for group in groups:
        first = group[0]
        block = f"block {first.layer} " if len(groups) > 1 else ""
        named[block + first.kind] = group
        usual = [k for k in (96, 12) if k < first.k and first.kind == "dense"]
        for k in usual if ks is None else ks:
            named[f"{block}top {k}"] = [vec.top_k(k) for vec in group]
            named[f"{block}{k} signs"] = [vec.one_bit(k) for vec in group]
            named[f"{block}random {k}"] = [vec.random_k(k) for vec in group]
    return {name: inputs.intervention(args, group) for name, group in named.items()}


def _comparing(args: Namespace, work: Assignment, pairs: sl.Pairs | None = None) -> dict[str, Any]:
    """The options that `sweep` and `evaluate` share."""
    controls = args.controls and sl.Controls(pairs or work.pairs)
    return {"strengths": work.strength(args.strength), "controls": controls} | inputs.running(args)


def _write(args: Namespace, result: Any, table: Any) -> None:
    if args.csv:
        write_csv(table, args.csv)
    if args.plot:
        with atomic_path(args.plot) as scratch:
            result.plot().savefig(scratch, format=Path(args.plot).suffix[1:].lower())


def _keep(args: Namespace, found: list[sl.VectorSet]) -> None:
    """Save and print what each search found."""
    if args.save:
        sum(found[1:], found[0]).save(args.save)
    for vectors in found:
        say(*vectors.values() if len(vectors) == 1 else [vectors])
        if args.k is not None and not getattr(args, "real", False):
            say(*vectors.to_text().splitlines(), f"{vectors.bits} bits")
