"""The commands and their options. Nothing heavy is imported here."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from importlib.metadata import version
from typing import Any

_AS_STORED = "default: 0.25, or as stored in --vectors"
_SIGNS = "this many signs in all; default: dense vectors"


def parser() -> ArgumentParser:
    root = ArgumentParser(
        prog="steerlens",
        description="Extract, shrink, apply and measure steering vectors. Try: steerlens sweep",
    )
    root.add_argument("--version", action="version", version=f"steerlens {version('steerlens')}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def add_command(
        name: str, summary: str, *groups: Callable[[ArgumentParser], None]
    ) -> ArgumentParser:
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for add in groups:
            add(command)
        return command

    source = (_model, _pairs, _extraction, _vectors)
    measuring = (*source, _editing, _running, _force)
    groups = (_model, _pairs, _prompts, _sampling, _scorers, _running, _force)
    command = add_command("audit", "Say whether pairs give a vector that steers.", *groups)
    command.add_argument("--max-kl", type=float, default=0.1, help="the budget; default: 0.1")
    command.add_argument("--explain", action="store_true", help="add what writes and reads it")
    _page(command, "audit.html")

    command = add_command("sweep", "Compare dense, top-k, one-bit and random vectors.", *measuring)
    for add in (_prompts, _sampling, _scoring, _comparing):
        add(command)
    command.add_argument(
        "-k", "--k", type=int, nargs="*", help="sparse variants to add; default: 96 12"
    )
    command.add_argument("--fluency-model", metavar="NAME", help="also judge fluency by this model")

    command = add_command(
        "evaluate", "Measure held-out pairs' margins, with no sampling.", *measuring, _comparing
    )
    _holding_out(command)

    command = add_command(
        "extract", "Extract vectors and save them.", _model, _pairs, _extraction, _force
    )
    command.add_argument(
        "-o",
        "--out",
        dest="save",
        metavar="FILE",
        default="vectors.safetensors",
        help=".safetensors or .gguf",
    )
    command.add_argument("--drop-block-0", action="store_true", help="leave block 0 out of a GGUF")

    command = add_command(
        "generate", "Continue prompts, steered.", *source, _editing, _prompts, _sampling
    )
    command.add_argument("prompt", nargs="*", help="default: --prompts, or a few built-in ones")
    command.add_argument("--strength", type=float, help=f"negative flips; {_AS_STORED}")
    command.add_argument(
        "--stream", action="store_true", help="print one prompt's text as it comes"
    )

    command = add_command(
        "project", "Show each token's projection on a vector.", *source, _prompts, _force
    )
    command.add_argument(
        "prompt", nargs="*", metavar="text", help="default: --prompts, or a few built-in ones"
    )
    command.add_argument("--csv", metavar="FILE", help="write every projection here")
    command.add_argument("--plot", metavar="FILE", help="save the first text's figure here")

    command = add_command(
        "explain", "Show which heads write and read a vector.", *source, _prompts, _running, _force
    )
    _positions_option(command)
    _holding_out(command)
    command.add_argument("--strength", type=float, help=f"negative flips; {_AS_STORED}")
    command.add_argument(
        "--readers", type=int, nargs="*", metavar="BLOCK", help="patch only these; default: all"
    )
    _page(command, "explain.html")

    command = add_command("compress", "Find the k signs that steer.", *source, _searching, _force)
    command.add_argument("-k", "--k", type=int, default=12, help="default: 12")
    command.add_argument(
        "--across", type=int, nargs="+", metavar="BLOCK", help="find k signs in all of these blocks"
    )
    command.add_argument("--strength", type=float, help=f"the dense vector's; {_AS_STORED}")
    command.add_argument(
        "--real", action="store_true", help="fit real values, not equal magnitudes"
    )

    command = add_command(
        "train",
        "Find the vector with the most effect for a cost.",
        _model,
        _pairs,
        _searching,
        _force,
    )
    command.add_argument(
        "--layer", type=int, nargs="+", help="default: the block at 3/4 of the depth"
    )
    command.add_argument("--max-nll-cost", type=float, help="a budget in NLL, in nats")
    command.add_argument("--max-kl", type=float, help="default: 0.1, without --max-nll-cost")
    command.add_argument("-k", "--k", type=int, help=_SIGNS)
    command.add_argument(
        "--scorer", dest="judge", metavar="SPEC", help="judges the finalists; default: the pairs"
    )

    add_command(
        "distil", "Turn a system prompt into vectors.", _loading, _searching, _distilling, _force
    )

    command = add_command("tune", "Find the best blocks and strength.", *source, _running, _force)
    for add in (_prompts, _sampling, _scoring, _positions_option):
        add(command)
    command.add_argument("--max-nll-cost", type=float, help="a budget in NLL, in nats")
    command.add_argument("--max-kl", type=float, help="default: 0.1, without --max-nll-cost")
    command.add_argument("--strength", type=float, nargs="+", help="default: 0.06 0.12 0.25 0.5 1")
    command.add_argument("--widths", type=int, nargs="+", default=[1], help="of bands; default: 1")
    command.add_argument(
        "--out", metavar="FOLDER", help="store the search here, and resume from it"
    )
    command.add_argument("--save", metavar="FILE", help="save the winning vector here")

    command = add_command(
        "probe", "Show where labels are linearly readable.", _model, _pairs, _probing, _force
    )

    command = add_command(
        "replicate", "Run the whole study and write a report.", _model, _pairs, _prompts, _running
    )
    command.add_argument(
        "--out", metavar="FOLDER", default="replication", help="default: replication"
    )
    command.add_argument("--quick", action="store_true", help="a small grid")
    command.add_argument("--seed", type=int, default=0)
    _larger_study(command)
    _scorers(command)

    command = add_command("inspect", "Show what a vector file holds.")
    command.add_argument("vectors", metavar="FILE", help="a file, a folder or a Hub repository")
    command.add_argument(
        "--layer", type=int, nargs=1, help="the block of a bare .pt or .npy vector"
    )
    _vector_file(command)
    return root


def _probing(command: ArgumentParser) -> None:
    command.add_argument(
        "labelled", nargs="?", metavar="FILE", help="texts with classes or numbers; or use --pairs"
    )
    command.add_argument("--kind", choices=["classes", "numbers"], help="of FILE's whole numbers")
    command.add_argument("--layer", type=int, nargs="+", help="default: all")
    command.add_argument("--site", default="resid_post", help="as for extract; z probes each head")
    command.add_argument(
        "--pool", type=_word_or_index, default="last", help="last (default), response or an index"
    )
    command.add_argument("-k", "--k", type=int, nargs="+", help="read only this many coordinates")
    command.add_argument(
        "--penalty", type=_penalty, nargs="+", help="auto, or L2 penalties to choose from"
    )
    command.add_argument("--seed", type=int, default=0)
    command.add_argument("--csv", metavar="FILE", help="write the whole table here")
    command.add_argument("--plot", metavar="FILE", help="save the figure here")
    command.add_argument("--save", metavar="FILE", help="save the best probe here")


def _page(command: ArgumentParser, name: str) -> None:
    command.add_argument("-o", "--page", dest="save", default=name, help=f"default: {name}")
    command.add_argument("--out", metavar="FOLDER", help="store the rows here, and resume from it")


def _penalty(text: str) -> str | float:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither auto nor a number") from None


def _force(command: ArgumentParser) -> None:
    command.add_argument("--force", action="store_true", help="replace output files that exist")


def _holding_out(command: ArgumentParser) -> None:
    command.add_argument(
        "--test",
        type=float,
        metavar="SHARE",
        help="of --pairs to hold out; default: 0.25, or all with --vectors",
    )
    command.add_argument("--seed", type=int, default=0)


def _searching(command: ArgumentParser) -> None:
    command.add_argument("--seed", type=int, default=0)
    command.add_argument("-o", "--out", dest="save", metavar="FILE", help="save the vector here")


def _distilling(command: ArgumentParser) -> None:
    command.add_argument("system", help="the system prompt or, on a base model, the prefix")
    command.add_argument("opposite", nargs="?", help="another, for the negative sign")
    command.add_argument("--layer", type=int, nargs="+", help="default: all but the first")
    command.add_argument("-k", "--k", type=int, help=_SIGNS)
    command.add_argument(
        "--chat", action=BooleanOptionalAction, help="use the chat template; default: if it has one"
    )
    command.add_argument("--max-new-tokens", type=int, default=40, help="default: 40")
    _prompts(command)
    command.add_argument("--encoding", default="utf-8", help="of --prompts; default: utf-8")
    command.set_defaults(key=None, escapes=None, save="distilled.safetensors")


def _comparing(command: ArgumentParser) -> None:
    command.add_argument("--strength", type=float, nargs="+", help=_AS_STORED)
    command.add_argument("--controls", action="store_true", help="add the control conditions")
    command.add_argument("--out", metavar="FOLDER", help="store the rows here, and resume from it")
    command.add_argument("--csv", metavar="FILE", help="write every row here")
    command.add_argument("--plot", metavar="FILE", help="save the figure here")


def _editing(command: ArgumentParser) -> None:
    group = command.add_argument_group("steering")
    group.add_argument("--mode", default="add", help="such as add (default), ablate, clamp or cap")
    group.add_argument("--amount", type=float, help="the share that ablate removes; default: 1")
    group.add_argument("--to", type=float, help="the projection that ablate leaves; default: 0")
    group.add_argument("--limit", type=float, help="the largest projection that cap allows")
    group.add_argument("--keep-norm", action="store_true", help="keep each token's norm")
    group.add_argument("--band", action="store_true", help="steer all of --layer together")
    group.add_argument(
        "--at",
        type=_positions,
        metavar="BLOCKS",
        help="apply one vector at these blocks: all, or as in 5,6,7",
    )
    group.add_argument("--sites", nargs="+", help="apply it at these sites, or all of the stream")
    _positions_option(group)


def _positions_option(command: Any) -> None:
    one = command.add_mutually_exclusive_group()
    one.add_argument(
        "--positions",
        type=_positions,
        help="all, prompt, response, or as in 0,-1; by default, ablate, clamp and cap spare 0",
    )
    one.add_argument("--first", type=int, metavar="N", help="steer only the first N new tokens")
    one.add_argument("--after", metavar="TEXT", help="steer from this text on, as in '</think>'")


def _loading(command: ArgumentParser) -> Any:
    group = command.add_argument_group("model")
    group.add_argument("--model", default="gpt1", help="a Hub name or a folder; default: gpt1")
    group.add_argument("--device", help="default: cuda if there is one, or else cpu")
    group.add_argument(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 on a CPU, or else the checkpoint's",
    )
    group.add_argument("--bits", type=int, choices=[4, 8], help="quantise with bitsandbytes")
    return group


def _model(command: ArgumentParser) -> None:
    group = _loading(command)
    group.add_argument("--chat", action="store_true", help="use the model's chat template")
    group.add_argument("--system", metavar="TEXT", help="with --chat, the system prompt")


def _pairs(command: ArgumentParser) -> None:
    group = command.add_argument_group("pairs")
    group.add_argument(
        "--pairs",
        nargs="+",
        metavar="FILE",
        help="a table, or a positive and a negative file; default: the built-in --concept",
    )
    group.add_argument("--concept", help="sentiment (default), formality or food")
    for column in ("positive", "negative", "text", "label", "group"):
        group.add_argument(f"--{column}", metavar="COLUMN", help=f"the {column} column's name")
    group.add_argument(
        "--prompt", dest="pair_prompt", metavar="COLUMN", help="the prompt column's name"
    )
    group.add_argument("--key", help="the list in a JSON file, or the sheet in a workbook")
    group.add_argument(
        "--escapes", action=BooleanOptionalAction, help=r"read \n in text files as a line break"
    )
    group.add_argument("--positive-label", metavar="VALUE", help="the label of the positive side")
    group.add_argument("--encoding", default="utf-8", help="of the files; default: utf-8")


def _extraction(command: ArgumentParser) -> None:
    group = command.add_argument_group("extraction")
    group.add_argument(
        "--layer",
        type=int,
        nargs="+",
        help="default: all for extract, tune and --vectors, or else the block at 3/4 of the depth",
    )
    group.add_argument(
        "--site", help="resid_post (default), resid_pre, resid_mid, attn_out, mlp_out, z"
    )
    group.add_argument(
        "--method",
        choices=["mean_diff", "whitened", "pca", "logistic", "gradient"],
        default="mean_diff",
    )
    group.add_argument(
        "--pool", type=_word_or_index, default="last", help="last (default), response or an index"
    )


def _vectors(command: ArgumentParser) -> None:
    command.add_argument(
        "--vectors", metavar="FILE", help="a file or Hub repository; default: extract"
    )
    _vector_file(command)


def _vector_file(command: ArgumentParser) -> None:
    command.add_argument("--revision", help="of a Hub repository of vectors")
    command.add_argument("--filename", help="within a repository or folder of vectors")
    command.add_argument("--vector-key", metavar="KEY", help="within a saved dict of tensors")
    command.add_argument("--row", type=int, nargs="+", help="within a saved stack of vectors")
    command.add_argument("--first-layer", type=int, help="the block of a saved stack's row 0")


def _prompts(command: ArgumentParser) -> None:
    group = command.add_argument_group("prompts")
    group.add_argument("--prompts", metavar="FILE", help="a text file or table; default: built-in")
    group.add_argument("--prompt-column", metavar="COLUMN")
    group.add_argument("--prompt-key", metavar="KEY", help="as --key; default: the same")


def _larger_study(command: ArgumentParser) -> None:
    group = command.add_argument_group("a larger stage B, which reuses the texts in --out")
    group.add_argument(
        "--more-prompts",
        metavar="FILE",
        nargs="?",
        const=True,
        help="further prompts; without a file, the built-in ones",
    )
    group.add_argument(
        "--samples",
        type=_samples_by_claim,
        default=1,
        help="the least per prompt; 1:8,3:2 gives 8 to claim 1's vectors and 2 to claim 3's",
    )
    group.add_argument("--supports", type=int, help="random ones for each k; default: 3, quick 1")


def _samples_by_claim(text: str) -> int | dict[int, int]:
    try:
        if ":" not in text:
            return int(text)
        entries = (entry.split(":") for entry in text.split(","))
        return {int(claim): int(samples) for claim, samples in entries}
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a number nor like 1:8,3:2") from None


def _sampling(command: ArgumentParser) -> None:
    group = command.add_argument_group("sampling")
    group.add_argument("--max-new-tokens", type=int, default=24, help="default: 24")
    group.add_argument("--temperature", type=float, default=0.8, help="0 is greedy; default: 0.8")
    group.add_argument("--top-p", type=float, default=0.9, help="default: 0.9")
    group.add_argument("--top-k", type=int, help="default: none")
    group.add_argument("--repetition-penalty", type=float, default=1.0, help="default: 1, none")
    group.add_argument("--seed", type=int, default=0)


def _scoring(command: ArgumentParser) -> None:
    command.add_argument(
        "--samples", type=int, default=1, help="per prompt and condition; default: 1"
    )
    _scorers(command)


def _scorers(command: ArgumentParser) -> None:
    group = command.add_argument_group("scoring")
    group.add_argument(
        "--scorer",
        nargs="+",
        metavar="SPEC",
        help="pairs (the default with --pairs), vader, formality, food, or a classifier NAME:LABEL",
    )
    group.add_argument("--encoder", metavar="NAME", help="the sentence encoder of the pairs' judge")
    group.add_argument(
        "--words", nargs="+", metavar="WORD", help="score by these words, or files of them"
    )
    group.add_argument("--negative-words", nargs="+", metavar="WORD", help="less these")


def _running(command: ArgumentParser) -> None:
    group = command.add_argument_group("running")
    group.add_argument("--batch-size", type=int, help="default: what fits in memory")
    group.add_argument("--scheduler", metavar="ADDRESS", help="generate on this Dask cluster")


def _word_or_index(text: str) -> str | int:
    return text if text.isalpha() else _indices(text)[0]


def _positions(text: str) -> str | list[int]:
    return text if text.isalpha() else _indices(text)


def _indices(text: str) -> list[int]:
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a word nor whole numbers") from None
