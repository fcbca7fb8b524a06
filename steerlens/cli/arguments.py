"""The commands and their options. Nothing heavy is imported here."""

from argparse import ArgumentParser, ArgumentTypeError
from collections.abc import Callable
from importlib.metadata import version


def parser() -> ArgumentParser:
    root = ArgumentParser(
        prog="steerlens",
        description="Extract, shrink, apply and measure steering vectors. Try: steerlens sweep",
    )
    root.add_argument("--version", action="version", version=f"steerlens {version('steerlens')}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(
        name: str, summary: str, *groups: Callable[[ArgumentParser], None]
    ) -> ArgumentParser:
        own = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        for add in groups:
            add(own)
        return own

    source = (_model, _pairs, _extraction, _vectors)
    own = command(
        "sweep",
        "Compare dense, top-k, one-bit and random vectors.",
        *source,
        _prompts,
        _sampling,
        _scoring,
        _running,
    )
    own.add_argument("--strength", type=float, nargs="+", default=[0.25], help="default: 0.25")
    own.add_argument(
        "-k", "--k", type=int, nargs="*", help="sparse variants to add; default: 96 12"
    )
    own.add_argument("--controls", action="store_true", help="add the four control conditions")
    own.add_argument("--fluency-model", metavar="NAME", help="also judge fluency by this model")
    own.add_argument("--out", metavar="FOLDER", help="store the sweep here, and resume from it")
    own.add_argument("--csv", metavar="FILE", help="write every generation here")

    own = command("extract", "Extract vectors and save them.", _model, _pairs, _extraction)
    own.add_argument("-o", "--out", default="vectors.safetensors", help=".safetensors or .gguf")
    own.add_argument("--drop-block-0", action="store_true", help="leave block 0 out of a GGUF")

    own = command("generate", "Continue prompts, steered.", *source, _prompts, _sampling)
    own.add_argument("prompt", nargs="*", help="default: --prompts, or a few built-in ones")
    own.add_argument(
        "--strength", type=float, help="negative flips; default: 0.25, or as in --vectors"
    )
    own.add_argument("--mode", choices=["add", "ablate", "clamp"], default="add")

    own = command("compress", "Find the k signs that steer.", *source)
    own.add_argument("-k", "--k", type=int, default=12, help="default: 12")
    own.add_argument(
        "--strength", type=float, default=0.25, help="the dense vector's; default: 0.25"
    )
    own.add_argument("--real", action="store_true", help="fit real values, not equal magnitudes")
    own.add_argument("--seed", type=int, default=0)
    own.add_argument("-o", "--out", metavar="FILE", help="save the vector here")

    own = command(
        "tune",
        "Find the best block and strength.",
        *source,
        _prompts,
        _sampling,
        _scoring,
        _running,
    )
    own.add_argument("--max-nll-cost", type=float, default=0.3, help="default: 0.3")
    own.add_argument("--strength", type=float, nargs="+", help="default: 0.06 0.12 0.25 0.5 1")
    own.add_argument("--out", metavar="FOLDER", help="store the search here, and resume from it")
    own.add_argument("--save", metavar="FILE", help="save the winning vector here")

    own = command("probe", "Show where the concept is linearly readable.", _model, _pairs)
    own.add_argument("--plot", metavar="FILE", help="save the figure here")

    own = command(
        "replicate", "Run the whole study and write a report.", _model, _pairs, _prompts, _running
    )
    own.add_argument("--out", metavar="FOLDER", default="replication", help="default: replication")
    own.add_argument("--quick", action="store_true", help="a small grid")
    own.add_argument("--scorer", metavar="SPEC", help="as for sweep")
    own.add_argument("--seed", type=int, default=0)

    own = command("inspect", "Show what a vector file holds.")
    own.add_argument("vectors", metavar="FILE", help="a file, a folder or a Hub repository")
    own.add_argument("--layer", type=int, nargs=1, help="the block of a bare .pt or .npy vector")
    _hub(own)
    return root


def _model(command: ArgumentParser) -> None:
    group = command.add_argument_group("model")
    group.add_argument("--model", default="gpt1", help="a Hub name or a folder; default: gpt1")
    group.add_argument("--device", help="default: cuda if there is one, or else cpu")
    group.add_argument("--dtype", choices=["float32", "bfloat16", "float16"], default="float32")
    group.add_argument("--chat", action="store_true", help="use the model's chat template")


def _pairs(command: ArgumentParser) -> None:
    group = command.add_argument_group("pairs")
    group.add_argument(
        "--pairs",
        nargs="+",
        metavar="FILE",
        help="a table, or a positive and a negative file; default: the built-in --concept",
    )
    group.add_argument("--concept", help="sentiment (default), formality or food")
    for column in ("positive", "negative", "text", "label"):
        group.add_argument(f"--{column}", metavar="COLUMN", help=f"the {column} column's name")
    group.add_argument("--positive-label", metavar="VALUE", help="the label of the positive side")
    group.add_argument("--encoding", default="utf-8", help="of the files; default: utf-8")


def _extraction(command: ArgumentParser) -> None:
    group = command.add_argument_group("extraction")
    group.add_argument(
        "--layer",
        type=int,
        nargs="+",
        help="blocks; default: all for extract and tune, or else the one at 3/4 of the depth",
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
    _hub(command)


def _hub(command: ArgumentParser) -> None:
    command.add_argument("--revision", help="of a Hub repository of vectors")
    command.add_argument("--filename", help="within a repository or folder of vectors")


def _prompts(command: ArgumentParser) -> None:
    group = command.add_argument_group("prompts")
    group.add_argument("--prompts", metavar="FILE", help="a text file or table; default: built-in")
    group.add_argument("--prompt-column", metavar="COLUMN")


def _sampling(command: ArgumentParser) -> None:
    group = command.add_argument_group("sampling")
    group.add_argument("--max-new-tokens", type=int, default=24, help="default: 24")
    group.add_argument("--temperature", type=float, default=0.8, help="0 is greedy; default: 0.8")
    group.add_argument("--top-p", type=float, default=0.9, help="default: 0.9")
    group.add_argument("--seed", type=int, default=0)
    group.add_argument(
        "--positions",
        type=_positions,
        default="all",
        help="all (default), prompt, response, or as in 0,-1",
    )


def _scoring(command: ArgumentParser) -> None:
    group = command.add_argument_group("scoring")
    group.add_argument(
        "--samples", type=int, default=1, help="per prompt and condition; default: 1"
    )
    group.add_argument(
        "--scorer",
        nargs="+",
        metavar="SPEC",
        help="vader, formality, food, or a classifier as NAME:LABEL",
    )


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
