"""The commands and their options. Nothing heavy is imported here."""

from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from operator import methodcaller
from typing import Any

Options = Callable[[Any], object]
"""Adds one or more arguments to a command."""


def _option(*flags: str, **how: Any) -> Options:
    if "default" in how:
        how["help"] = f"{how.get('help', '')}; default: %(default)s".removeprefix("; ")
    return methodcaller("add_argument", *flags, **how)


def _flag(name: str, does: str) -> Options:
    return _option(name, action="store_true", help=does)


def _group(title: str, *options: Options) -> Options:
    return lambda command: _add(command.add_argument_group(title), *options)


def _one_of(*options: Options) -> Options:
    return lambda command: _add(command.add_mutually_exclusive_group(), *options)


def _add(command: Any, *options: Options) -> None:
    for add in options:
        add(command)


def _penalty(text: str) -> str | float:
    try:
        return text if text == "auto" else float(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither auto nor a number") from None


def _samples_by_claim(text: str) -> int | dict[int, int]:
    try:
        if ":" not in text:
            return int(text)
        entries = (entry.split(":") for entry in text.split(","))
        return {int(claim): int(samples) for claim, samples in entries}
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a number nor like 1:8,3:2") from None


def _indices(text: str) -> str | list[int]:
    try:
        return text if text.isalpha() else [int(part) for part in text.split(",")]
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is neither a word nor whole numbers") from None


def _index(text: str) -> str | int:
    return text if text.isalpha() else _indices(text)[0]


def _layers(default: str) -> Options:
    return _option("--layer", type=int, nargs="+", help=f"default: {default}")


def _saving(*flags: str, **how: Any) -> Options:
    return _option("-o", *flags, dest="save", metavar="FILE", **how)


_AS_STORED = "default: 0.25, or as stored in --vectors"
_TYPED = "default: --prompts, or a few built-in ones"
SEED = _option("--seed", type=int, default=0)
FORCE = _flag("--force", "replace output files that exist")
OUT = _option("--out", metavar="FOLDER", help="store the rows here, and resume from it")
CSV = _option("--csv", metavar="FILE", help="write every row here")
PLOT = _option("--plot", metavar="FILE", help="save the figure here")
STRENGTH = _option("--strength", type=float, help=f"negative flips; {_AS_STORED}")
SIGNS = _option("-k", "--k", type=int, help="this many signs in all; default: dense vectors")
POOL = _option("--pool", type=_index, default="last", help="last, response or an index")
SAMPLES = _option("--samples", type=int, default=1, help="per prompt and condition")
TEST = _option("--test", type=float, help="the share held out; default: 0.25, all with --vectors")
TEMPLATE = _option("--chat", action=BooleanOptionalAction, help="default: if it has a template")
BUDGETS = _group(
    "budget",
    _option("--max-nll-cost", type=float, help="a budget in NLL, in nats"),
    _option("--max-kl", type=float, help="default: 0.1, without --max-nll-cost"),
)
LOADING = _group(
    "model",
    _option("--model", default="gpt1", help="a Hub name or a folder"),
    _option("--device", help="default: cuda if there is one, or else cpu"),
    _option(
        "--dtype",
        choices=["float32", "bfloat16", "float16"],
        help="default: float32 on a CPU, or else the checkpoint's",
    ),
    _option("--bits", type=int, choices=[4, 8], help="quantise with bitsandbytes"),
)
CHAT = _group(
    "chat",
    _flag("--chat", "use the model's chat template"),
    _option("--system", metavar="TEXT", help="with --chat, the system prompt"),
)
FILES = (
    _option("--key", help="the list in a JSON file, or the sheet in a workbook"),
    _option("--escapes", action=BooleanOptionalAction, help=r"read \n in text as a line break"),
    _option("--encoding", default="utf-8", help="of the files"),
)
_COLUMNS = ("positive", "negative", "text", "label", "group")
PAIRS = _group(
    "pairs",
    _option("--pairs", nargs="+", metavar="FILE", help="a table, or a file for each side"),
    _option("--concept", help="built-in pairs: sentiment (default), formality or food"),
    *(_option(f"--{name}", metavar="COLUMN", help=f"the {name} column") for name in _COLUMNS),
    _option("--prompt", dest="pair_prompt", metavar="COLUMN", help="the prompt column"),
    _option("--positive-label", metavar="VALUE", help="the label of the positive side"),
    *FILES,
)
_METHODS = ["mean_diff", "whitened", "pca", "logistic", "gradient"]
EXTRACTION = _group(
    "extraction",
    _layers("all for extract, tune and --vectors, or else the block at 3/4 of the depth"),
    _option("--site", help="resid_post (default), resid_pre, resid_mid, attn_out, mlp_out, z"),
    _option("--method", choices=_METHODS, default="mean_diff"),
    POOL,
)
VECTORS = _option("--vectors", metavar="FILE", help="a file or Hub repository; default: extract")
VECTOR_FILE = _group(
    "within a file of vectors",
    _option("--revision", help="of a Hub repository"),
    _option("--filename", help="within a repository or folder"),
    _option("--vector-key", metavar="KEY", help="within a saved dict of tensors"),
    _option("--row", type=int, nargs="+", help="within a saved stack of vectors"),
    _option("--first-layer", type=int, help="the block of a saved stack's row 0"),
)
PROMPTS = _group(
    "prompts",
    _option("--prompts", metavar="FILE", help="a text file or table; default: built-in"),
    _option("--prompt-column", metavar="COLUMN"),
    _option("--prompt-key", metavar="KEY", help="as --key; default: the same"),
)
POSITIONS = _one_of(
    _option(
        "--positions",
        type=_indices,
        help="all, prompt, response, or as in 0,-1; by default, ablate, clamp and cap spare 0",
    ),
    _option("--first", type=int, metavar="N", help="steer only the first N new tokens"),
    _option("--after", metavar="TEXT", help="steer from this text on, as in '</think>'"),
)
EDITING = _group(
    "steering",
    _option("--mode", default="add", help="such as add, ablate, clamp or cap"),
    _option("--amount", type=float, help="the share that ablate removes; default: 1"),
    _option("--to", type=float, help="the projection that ablate leaves; default: 0"),
    _option("--limit", type=float, help="the largest projection that cap allows"),
    _flag("--keep-norm", "keep each token's norm"),
    _flag("--band", "steer all of --layer together"),
    _option("--at", type=_indices, help="apply one vector at these blocks: all, or as in 5,6,7"),
    _option("--sites", nargs="+", help="apply it at these sites, or all of the stream"),
    POSITIONS,
)
SAMPLING = _group(
    "sampling",
    _option("--max-new-tokens", type=int, default=24),
    _option("--temperature", type=float, default=0.8, help="0 is greedy"),
    _option("--top-p", type=float, default=0.9),
    _option("--top-k", type=int, help="default: none"),
    _option("--repetition-penalty", type=float, default=1.0, help="1 is none"),
    SEED,
)
_SPECS = "pairs (the default with --pairs), vader, formality, food, or a classifier NAME:LABEL"
SCORING = _group(
    "scoring",
    _option("--scorer", nargs="+", metavar="SPEC", help=_SPECS),
    _option("--encoder", metavar="NAME", help="the sentence encoder of the pairs' judge"),
    _option("--words", nargs="+", metavar="WORD", help="score by these words, or files of them"),
    _option("--negative-words", nargs="+", metavar="WORD", help="less these"),
)
RUNNING = _group(
    "running",
    _option("--batch-size", type=int, help="default: what fits in memory"),
    _option("--scheduler", metavar="ADDRESS", help="generate on this Dask cluster"),
)
COMPARING = _group(
    "comparing",
    _option("--strength", type=float, nargs="+", help=_AS_STORED),
    _flag("--controls", "add the control conditions"),
)
DATA = (LOADING, CHAT, PAIRS)
SOURCE = (*DATA, EXTRACTION, VECTORS, VECTOR_FILE, FORCE)
MEASURING = (*SOURCE, EDITING, COMPARING, RUNNING, OUT, CSV, PLOT)


def parser() -> ArgumentParser:
    about = "Extract, shrink, apply and measure steering vectors. Try: steerlens sweep"
    root = ArgumentParser(prog="steerlens", description=about)
    root.add_argument("--version", action="version", version=f"steerlens {version('steerlens')}")
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str, *options: Options) -> Callable[..., None]:
        """Begin a command, and return what gives it more options."""
        new = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        _add(new, *options)
        return partial(_add, new)

    add = command("audit", "Say whether pairs give a vector that steers.", *DATA, PROMPTS, SAMPLING)
    add(SCORING, RUNNING, OUT, FORCE, _saving("--page", default="audit.html"))
    add(_option("--max-kl", type=float, default=0.1, help="the budget"))
    add(_flag("--explain", "add what writes and reads it"))

    add = command("sweep", "Compare dense, top-k, one-bit and random vectors.", *MEASURING)
    add(PROMPTS, SAMPLING, SAMPLES, SCORING)
    add(_option("-k", "--k", type=int, nargs="*", help="sparse variants to add; default: 96 12"))
    add(_option("--fluency-model", metavar="NAME", help="also judge fluency by this model"))

    add = command("evaluate", "Measure held-out pairs' margins, with no sampling.", *MEASURING)
    add(TEST, SEED)

    add = command("extract", "Extract vectors and save them.", *DATA, EXTRACTION, FORCE)
    add(_saving("--out", default="vectors.safetensors", help=".safetensors or .gguf"))
    add(_flag("--drop-block-0", "leave block 0 out of a GGUF"))

    add = command("generate", "Continue prompts, steered.", *DATA, EXTRACTION, VECTORS, EDITING)
    add(VECTOR_FILE, PROMPTS, SAMPLING, STRENGTH, _option("prompt", nargs="*", help=_TYPED))
    add(_flag("--stream", "print one prompt's text as it comes"))

    add = command("project", "Show each token's projection on a vector.", *SOURCE, PROMPTS)
    add(CSV, PLOT, _option("prompt", nargs="*", metavar="text", help=_TYPED))

    add = command("explain", "Show which heads write and read a vector.", *SOURCE, PROMPTS)
    add(RUNNING, POSITIONS, TEST, SEED, STRENGTH, OUT, _saving("--page", default="explain.html"))
    add(_option("--readers", type=int, nargs="*", help="patch only these blocks; default: all"))

    add = command("compress", "Find the k signs that steer.", *SOURCE, SEED, _saving("--out"))
    add(_option("-k", "--k", type=int, default=12))
    add(_option("--across", type=int, nargs="+", help="find k signs in all of these blocks"))
    add(_option("--strength", type=float, help=f"the dense vector's; {_AS_STORED}"))
    add(_flag("--real", "fit real values, not equal magnitudes"))

    add = command("train", "Find the vector with the most effect for a cost.", *DATA, BUDGETS)
    add(SIGNS, _layers("the block at 3/4 of the depth"), SEED, FORCE, _saving("--out"))
    add(_option("--scorer", dest="judge", help="judges the finalists; default: the pairs"))

    add = command("distil", "Turn a system prompt into vectors.", LOADING, PROMPTS, *FILES)
    add(_layers("all but the first"), SIGNS, SEED, FORCE)
    add(_saving("--out", default="distilled.safetensors"))
    add(_option("system", help="the system prompt or, on a base model, the prefix"))
    add(_option("opposite", nargs="?", help="another, for the negative sign"))
    add(TEMPLATE, _option("--max-new-tokens", type=int, default=40))

    add = command("tune", "Find the best blocks and strength.", *SOURCE, PROMPTS, SAMPLING)
    add(SAMPLES, SCORING, POSITIONS, BUDGETS, RUNNING, OUT)
    add(_option("--strength", type=float, nargs="+", help="default: 0.06 0.12 0.25 0.5 1"))
    add(_option("--widths", type=int, nargs="+", default=[1], help="of bands"))
    add(_option("--save", metavar="FILE", help="save the winning vector here"))

    add = command("probe", "Show where labels are linearly readable.", *DATA, POOL, SEED, CSV)
    add(PLOT, FORCE, _layers("all"))
    add(_option("--save", metavar="FILE", help="save the best probe here"))
    add(_option("labelled", nargs="?", metavar="FILE", help="labelled texts; or use --pairs"))
    add(_option("--kind", choices=["classes", "numbers"], help="of FILE's whole numbers"))
    add(_option("--site", default="resid_post", help="as for extract; z probes each head"))
    add(_option("-k", "--k", type=int, nargs="+", help="read only this many coordinates"))
    add(_option("--penalty", type=_penalty, nargs="+", help="auto, or L2 penalties to choose from"))

    add = command("replicate", "Run the whole study and write a report.", *DATA, PROMPTS, SCORING)
    add(SEED, RUNNING, _option("--out", metavar="FOLDER", default="replication"))
    add(_flag("--quick", "a small grid"))
    further = "for stage B, which reuses the texts in --out; without a file, the built-in ones"
    add(_option("--more-prompts", metavar="FILE", nargs="?", const=True, help=further))
    by_claim = "the least per prompt; 1:8,3:2 gives 8 to claim 1's vectors and 2 to claim 3's"
    add(_option("--samples", type=_samples_by_claim, default=1, help=by_claim))
    add(_option("--supports", type=int, help="random ones for each k; default: 3, quick 1"))

    add = command("export", "Write a steering as a LoRA.", LOADING, VECTOR_FILE, PROMPTS, *FILES)
    add(_option("vectors", metavar="FILE", help="saved vectors, or a saved intervention"))
    add(_option("folder", help="a new or empty one"), TEMPLATE)
    add(_option("--layer", type=int, nargs=1, help="this block's vector alone; default: all"))
    add(_option("--strength", type=float, help="negative flips; default: as stored"))
    add(_flag("--merge", "write a whole checkpoint instead"))

    add = command("monitor", "Score texts with a saved monitor.", LOADING, TEMPLATE, FORCE, *FILES)
    add(_option("monitor", help="a file that Monitor.save wrote"))
    add(_option("texts", help="a file of texts, of conversations, or of prompts with answers"))
    add(_option("--text", metavar="COLUMN"), _option("--prompt", metavar="COLUMN"))
    add(_saving("--out", default="scores.csv"))

    add = command("inspect", "Show what a vector file holds.", VECTOR_FILE)
    add(_option("vectors", metavar="FILE", help="a file, a folder or a Hub repository"))
    add(_option("--layer", type=int, nargs=1, help="the block of a bare .pt or .npy vector"))
    return root
