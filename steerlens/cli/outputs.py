"""What a command writes, to files and the terminal. Nothing heavy is imported here."""

import os
import re
import sys
from argparse import Namespace
from pathlib import Path

from steerlens.errors import FileError, inert

FIGURES = ("png", "pdf", "svg", "eps", "ps", "jpg", "jpeg", "tif", "tiff", "webp")
_OUTPUTS = ("save", "csv", "plot")
_DATA = ("pairs", "labelled", "prompts", "texts", "vectors", "monitor", "words", "negative_words")
_MODELS = ("model", "fluency_model", "encoder")
_ARGUMENT = re.compile(
    r"\b(layer|site|row|filename|revision|drop_block_0|max_new_tokens|top_p|top_k|batch_size"
    r"|repetition_penalty|kind(?=='[cn])|first_layer|merge|prompt(?==\"))(=True|=|(?= must))"
)


def check_outputs(args: Namespace) -> None:
    """No file is replaced without --force, and an input never is."""
    outputs, inputs = _paths(args, _OUTPUTS), _paths(args, _DATA + _MODELS)
    if len({path.resolve() for path in outputs}) < len(outputs):
        raise FileError("Two outputs have the same name. Give each its own file.")
    for path in outputs:
        if path.is_dir():
            raise FileError(f"{path} is a folder. Give a file name.")
        if path.exists() and any(_holds(source, path) for source in inputs):
            raise FileError(f"{path} is an input of this command. Give the output another name.")
        if path.exists() and not args.force:
            raise FileError(f"{path} exists already. Give another name, or --force to replace it.")
        folder = next(parent for parent in path.absolute().parents if parent.exists())
        if not (folder.is_dir() and os.access(folder, os.W_OK)):
            raise FileError(f"Cannot write {path}: {folder} is not a folder that you can write to.")
    if (plot := getattr(args, "plot", None)) and Path(plot).suffix[1:].lower() not in FIGURES:
        raise FileError(f"Cannot draw to {plot}. End its name in .png, .svg or .pdf.")


def _paths(args: Namespace, options: tuple[str, ...]) -> list[Path]:
    names: list[str] = []
    for option in options:
        given = getattr(args, option, None) or []
        names += [given] if isinstance(given, str) else given
    return [Path(name).expanduser() for name in names]


def _holds(source: Path, file: Path) -> bool:
    """Whether an input is `file`, by any name or link, or is a folder with it inside."""
    if not os.path.exists(source):  # noqa: PTH110 (A word of any length may stand here.)
        return False
    return source.samefile(file) or file.resolve().is_relative_to(source.resolve())


def say(*lines: object, end: str = "\n") -> None:
    encoding = sys.stdout.encoding or "utf-8"
    for line in lines or [""]:
        printable = inert(line).encode(encoding, "backslashreplace").decode(encoding)
        print(printable, end=end, flush=not end)


def complain(kind: str, message: object) -> None:
    """Print an error or warning, with Python's argument names turned into flags."""
    text = _ARGUMENT.sub(_as_flag, str(message))
    print(f"{kind}: " + "\n".join(map(inert, text.split("\n"))), file=sys.stderr)


def _as_flag(found: re.Match[str]) -> str:
    flag = "--" + found[1].replace("_", "-")
    return f"{flag} " if found[2] == "=" else flag


def show(*views: object) -> None:
    """Print views or results, whose own lines are already inert."""
    for view in views:
        say(*str(view).split("\n"), "")
