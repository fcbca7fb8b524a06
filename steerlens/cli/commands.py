"""One function a command."""

from argparse import Namespace

import steerlens as sl
from steerlens.cli import inputs, printing
from steerlens.cli.inputs import Workspace
from steerlens.cli.printing import say
from steerlens.files import atomic_path
from steerlens.search.tuning import STRENGTHS
from steerlens.vectors.vector import caption

_STRENGTH = 0.25


def sweep(args: Namespace) -> None:
    work = Workspace(args)
    vectors, named = work.vectors(), {}
    for vec in vectors.values():
        block = f"block {vec.layer} " * (len(vectors) > 1)
        named[block + vec.kind] = vec
        usual = [k for k in (96, 12) if k < vec.k and vec.kind == "dense"]
        for k in usual if args.k is None else args.k:
            named[f"{block}top {k}"] = vec.top_k(k)
            named[f"{block}{k} signs"] = vec.one_bit(k)
            named[f"{block}random {k}"] = vec.random_k(k)
    with inputs.cluster(args) as client:
        result = sl.sweep(
            work.model,
            named,
            work.prompts(48),
            strengths=args.strength,
            samples=args.samples,
            scorers=args.scorer or args.concept,
            controls=args.controls and sl.Controls(work.pairs, pool=args.pool),
            fluency_model=args.fluency_model and inputs.model(args, args.fluency_model),
            batch_size=args.batch_size,
            out=args.out,
            client=client,
            **inputs.sampling(args),
        )
    for scorer in result.scorers:
        say(f"{caption(list(vectors.values()))}: effect under {scorer}, with 95 % intervals", "")
        printing.table(result.summary(scorer).drop(columns=["layer", "kind"]))
    printing.samples(result.samples(n=3))
    if args.csv:
        result.to_csv(args.csv)


def extract(args: Namespace) -> None:
    vectors = Workspace(args).vectors(every=True)
    vectors.save(args.out, drop_block_0=args.drop_block_0)
    _describe(vectors)
    say("", f"Saved to {args.out}")


def generate(args: Namespace) -> None:
    work = Workspace(args)
    prompts = work.prompts(4, args.prompt)
    strength = _STRENGTH if args.strength is None and args.vectors is None else args.strength
    vectors = work.vectors()
    texts = sl.generate(
        work.model, prompts, vectors, strength=strength, mode=args.mode, **inputs.sampling(args)
    )
    for prompt, text in zip(prompts, texts, strict=True):
        say(text if args.chat else f"{prompt} | {text.strip()}")


def compress(args: Namespace) -> None:
    work = Workspace(args)
    found = [
        sl.compress(
            work.model,
            vec.with_strength(args.strength),
            work.pairs,
            args.k,
            one_bit=not args.real,
            seed=args.seed,
        )
        for vec in work.vectors().values()
    ]
    for vec in found:
        say(vec, *([] if args.real else [vec.to_text(), f"{vec.bits} bits"]))
    if args.out:
        sl.VectorSet(found).save(args.out)


def tune(args: Namespace) -> None:
    work = Workspace(args)
    with inputs.cluster(args) as client:
        result = sl.tune(
            work.model,
            work.vectors(every=True),
            work.prompts(48),
            max_nll_cost=args.max_nll_cost,
            strengths=args.strength or STRENGTHS,
            samples=args.samples,
            scorers=args.scorer or args.concept,
            batch_size=args.batch_size,
            out=args.out,
            client=client,
            **inputs.sampling(args),
        )
    printing.table(result.table.head(8).drop(columns=["vector", "kind", "k"]))
    say("", result.verdict)
    if args.save:
        result.vector.save(args.save)


def probe(args: Namespace) -> None:
    work = Workspace(args)
    result = sl.probe(work.model, work.pairs)
    printing.table(result.table)
    say("", result.note)
    if args.plot:
        figure = result.plot()
        kind = args.plot.rpartition(".")[2].lower()
        if kind not in figure.canvas.get_supported_filetypes():
            raise sl.InputError(f"Cannot draw to {args.plot}. End its name in .png, .svg or .pdf.")
        with atomic_path(args.plot) as scratch:
            figure.savefig(scratch, format=kind)


def replicate(args: Namespace) -> None:
    work = Workspace(args)
    with inputs.cluster(args) as client:
        result = sl.replicate(
            work.model,
            work.pairs,
            work.prompts(24),
            out=args.out,
            quick=args.quick,
            scorer=args.scorer,
            seed=args.seed,
            batch_size=args.batch_size,
            client=client,
        )
    for claim in result.claims.to_dict("records"):
        say(*(f"{name}: {value}" for name, value in claim.items()), "")
    say(f"Report: {result.report}")


def inspect(args: Namespace) -> None:
    vectors = inputs.stored_vectors(args)
    if vectors is not None:
        _describe(vectors)


def _describe(vectors: sl.VectorSet) -> None:
    for field in ("model", "architecture", "d_model", "concept", "method", "read_at"):
        if known := {str(own) for vec in vectors.values() if (own := getattr(vec, field))}:
            say(f"{field}: {', '.join(sorted(known))}")
    say()
    printing.table(vectors.table)
