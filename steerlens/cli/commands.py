"""One function a command."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import steerlens as sl
from steerlens.auditing.report import explanation, save_page
from steerlens.cli import inputs
from steerlens.cli.inputs import Assignment
from steerlens.cli.outputs import say, show
from steerlens.data.texts import shown
from steerlens.drawing import View
from steerlens.files import atomic_path, write_csv
from steerlens.sites import Place
from steerlens.vectors import formats
from steerlens.vectors.vector import summarise, vectors_view


def sweep(args: Namespace) -> None:
    work = Assignment(args)
    vectors = work.vectors()
    with inputs.cluster(args) as client:
        result = sl.sweep(
            work.model,
            _conditions(args, work, vectors, args.k),
            work.prompts(48),
            samples=args.samples,
            scorers=work.scorers,
            fluency_model=args.fluency_model and inputs.model(args, args.fluency_model),
            client=client,
            **_comparing(args, work),
            **inputs.sampling(args),
        )
    if args.csv:
        result.to_csv(args.csv)
    _plot(args, result)
    show(*map(result.view, result.scorers))


def evaluate(args: Namespace) -> None:
    work = Assignment(args)
    train, test = work.split()
    named = _conditions(args, work, work.vectors(source=train), ks=[])
    with inputs.cluster(args) as client:
        options = _comparing(args, work, train) | {"seed": args.seed, "client": client}
        result = sl.evaluate(work.model, named, test, **options)
    if args.csv:
        write_csv(result.table, args.csv)
    _plot(args, result)
    show(result, View("Pair by pair:", result.steerability(), "steerability"))


def audit(args: Namespace) -> None:
    work = Assignment(args)
    scorer = work.scorers if args.scorer or args.words or args.negative_words else None
    options = {name: getattr(args, name) for name in ("max_kl", "explain", "out", "batch_size")}
    prompts, chat = work.prompts(None) if args.prompts else None, args.chat or None
    with inputs.cluster(args) as client:
        options |= inputs.sampling(args) | {"client": client}
        result = sl.audit(work.model, work.pairs, prompts, scorer=scorer, chat=chat, **options)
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
    with inputs.cluster(args) as client:
        options = {"batch_size": args.batch_size, "out": args.out, "client": client}
        texts = work.prompts(None if args.prompts else 48)
        sections = explanation(work.model, steering, test, texts, layers=args.readers, **options)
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
    if args.csv:
        write_csv(result.table, args.csv)
    _plot(args, result)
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
    options = {name: getattr(args, name) for name in ("max_nll_cost", "max_kl", "k", "seed")}
    scorer = None if args.judge == "pairs" else args.judge
    _keep(args, [sl.train(work.model, work.pairs, layers, scorer=scorer, **options)])


def distil(args: Namespace) -> None:
    questions = inputs.prompts(args, args.prompts)
    formats.check_writable(args.save, [Place(layer) for layer in args.layer or [1]], False)
    result = sl.distil(
        inputs.model(args),
        args.system if args.opposite is None else (args.system, args.opposite),
        questions,
        layers=args.layer,
        **{name: getattr(args, name) for name in ("k", "chat", "max_new_tokens", "seed")},
    )
    _keep(args, [result.vectors])
    show(result, f"Saved to {args.save}")


def tune(args: Namespace) -> None:
    work = Assignment(args)
    work.check_saving(work.layers(every=True)[-1:])
    with inputs.cluster(args) as client:
        result = sl.tune(
            work.model,
            work.vectors(every=True),
            work.prompts(48),
            max_nll_cost=args.max_nll_cost,
            max_kl=args.max_kl,
            strengths=args.strength,
            widths=args.widths,
            samples=args.samples,
            scorers=work.scorers,
            positions=inputs.positions(args),
            batch_size=args.batch_size,
            out=args.out,
            client=client,
            **inputs.sampling(args),
        )
    show(result)
    if args.save:
        result.vector.save(args.save)


def probe(args: Namespace) -> None:
    labelled = inputs.labelled(args)
    work = Assignment(args)
    if labelled is not None and args.chat:
        labelled = sl.chat_pairs(work.model, labelled, system=args.system)
    result = sl.probe(
        work.model,
        work.pairs if labelled is None else labelled,
        layers=args.layer,
        penalty="auto" if args.penalty == ["auto"] else args.penalty,
        **{name: getattr(args, name) for name in ("site", "pool", "k", "seed")},
    )
    if args.csv:
        write_csv(result.table, args.csv)
    _plot(args, result)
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
    with inputs.cluster(args) as client:
        result = sl.replicate(
            work.model,
            work.pairs,
            work.prompts(24),
            out=args.out,
            quick=args.quick,
            more_prompts=more,
            samples=args.samples,
            supports=args.supports,
            scorer=scorer,
            seed=args.seed,
            batch_size=args.batch_size,
            client=client,
        )
    show(result)


def inspect(args: Namespace) -> None:
    show(vectors_view(list((inputs.stored_vectors(args) or {}).values())))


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
    return {
        "strengths": work.strength(args.strength),
        "controls": args.controls and sl.Controls(pairs or work.pairs),
        "batch_size": args.batch_size,
        "out": args.out,
    }


def _plot(args: Namespace, result: Any) -> None:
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
