"""One function a command."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import steerlens as sl
from steerlens.cli import inputs, outputs
from steerlens.cli.explaining import explain as explain
from steerlens.cli.inputs import Assignment
from steerlens.cli.outputs import say
from steerlens.data.texts import shown
from steerlens.files import atomic_path, write_csv
from steerlens.sites import Place
from steerlens.vectors import formats
from steerlens.vectors.vector import summarise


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
    done = dict.fromkeys(steering.description for steering in result.interventions.values())
    for scorer in result.scorers:
        say(f"{summarise(list(vectors.values()))}: {'; '.join(done)}", result.note(scorer), "")
        summary = result.summary(scorer)
        hidden = summary.filter(regex="^(layer|kind|scorer|steering)$|_score$|^kl_")
        outputs.table(summary.drop(columns=hidden.columns))
    outputs.samples(result.samples(n=3))


def evaluate(args: Namespace) -> None:
    work = Assignment(args)
    share = 0.25 if args.test is None and work.stored is None else args.test
    train, test = (work.pairs, work.pairs) if share is None else work.pairs.split(share, args.seed)
    named = _conditions(args, work, work.vectors(source=train), ks=[])
    with inputs.cluster(args) as client:
        options = _comparing(args, work, train) | {"seed": args.seed, "client": client}
        result = sl.evaluate(work.model, named, test, **options)
    if args.csv:
        write_csv(result.table, args.csv)
    _plot(args, result)
    summary = result.summary()
    say(result.note, "")
    outputs.table(summary.filter(regex="^(vector|strength|sign|shift|kl|pairs)|(y|y_low|y_high)$"))
    say()
    outputs.table(result.steerability())


def extract(args: Namespace) -> None:
    work = Assignment(args)
    work.check_saving(work.layers(every=True))
    vectors = work.vectors(every=True)
    vectors.save(args.save, drop_block_0=args.drop_block_0)
    _describe(vectors)
    say("", f"Saved to {args.save}")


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
        say(text, "")
        outputs.table(wide.add_prefix("block ").rename_axis(columns=None).reset_index())
        say()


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
    say(result, f"Saved to {args.save}")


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
    outputs.table(result.table.head(8).drop(columns=["layer", "kind", "k", "steering", "setting"]))
    say("", result.verdict)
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
    hidden = result.table.filter(regex="^words_|^control_(auroc|recall)")
    outputs.table(result.table.drop(columns=hidden.columns))
    say("", result.note)
    if len(result.classes or ()) > 2:
        say("", f"What each class is taken for, at {result.describe(result.best)}:")
        shares = result.confusion()["share"].round(2)
        shares.columns = [outputs.inert(label) for label in shares.columns]
        outputs.table(shares.reset_index(names="(true class)"))
    if args.save:
        result[result.best].save(args.save)
        say("", f"Saved the probe at {result.describe(result.best)} to {args.save}")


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
    for _, claim in result.claims.iterrows():
        say(*(f"{name}: {value}" for name, value in claim.dropna().items()), "")
    say(f"Report: {result.report}")


def inspect(args: Namespace) -> None:
    vectors = inputs.stored_vectors(args)
    if vectors is not None:
        _describe(vectors)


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


def _describe(vectors: sl.VectorSet) -> None:
    for field in ("model", "architecture", "d_model", "site", "concept", "method", "read_at"):
        if known := {str(value) for vec in vectors.values() if (value := getattr(vec, field))}:
            say(f"{field}: {', '.join(sorted(known))}")
    say()
    outputs.table(vectors.table)
