"""The line of code that repeats the explorer's texts, in the names that the user gave things."""

import ast
import inspect
import linecache
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from steerlens.errors import InputError, brief
from steerlens.exploring.setting import Choices, Selection


class Call(NamedTuple):
    """How a call of `explore` was written. The defaults stand in where no source can be read."""

    package: str = "sl"
    model: str = "model"
    vectors: ast.expr = ast.Name("vectors")


def call_at(frame: FrameType) -> Call:
    """The call that `frame` is making."""
    place = inspect.getframeinfo(frame, context=0).positions
    start = place and (place.lineno, place.col_offset)
    end = place and (place.end_lineno, place.end_col_offset)
    with suppress(SyntaxError):
        source = ast.parse("".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals)))
        for node in ast.walk(source):
            if not isinstance(node, ast.Call) or (node.end_lineno, node.end_col_offset) != end:
                continue
            # Python starts the call of an attribute on the attribute's own line.
            if start and (node.lineno, node.col_offset) <= start:
                return _parts(node)
    return Call()


def line_of_code(call: Call, choices: Choices, setting: Selection) -> str:
    """An expression whose value is the three texts."""
    vec = call.vectors
    if setting.name is not None:
        vec = _item(vec, setting.name)
    if choices[setting.name].is_set:
        vec = _item(vec, setting.block)
    prompt = repr(setting.prompt)
    if setting.chat:
        arguments = ", ".join([call.model, prompt, *_keywords(setting.chat_options)])
        prompt = f"{call.package}.chat_prompts({arguments})"
    options = {"seed": setting.seed, **setting.sampling}
    if setting.positions != "all":
        options["positions"] = setting.positions
    arguments = ", ".join(
        [call.model, prompt, ast.unparse(vec), "strength=strength", *_keywords(options)]
    )
    return f"[{call.package}.generate({arguments})[0] for strength in {setting.strengths}]"


def as_literals(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options as values that a line of code can spell out."""
    literals = {}
    for name, given in options.items():
        value = given.item() if isinstance(given, np.generic) else given
        try:
            literals[name] = ast.literal_eval(repr(value))
        except (SyntaxError, ValueError):
            raise InputError(
                f"{name}={brief(given)} cannot be written as a line of code. Give plain numbers, "
                "strings, lists and dicts."
            ) from None
    return literals


def _parts(call: ast.Call) -> Call:
    package, _, function = ast.unparse(call.func).rpartition(".")
    given = dict(zip(("model", "vectors"), call.args, strict=False))
    given |= {keyword.arg: keyword.value for keyword in call.keywords if keyword.arg}
    unpacks = any(isinstance(argument, ast.Starred) for argument in call.args)
    if function != "explore" or unpacks or not given.keys() >= {"model", "vectors"}:
        return Call()
    return Call(package or Call().package, ast.unparse(given["model"]), given["vectors"])


def _item(container: ast.expr, key: str | int) -> ast.expr:
    """`container[key]` or, if the container is a dict that is written out, its entry."""
    if isinstance(container, ast.Dict):
        for name, value in reversed(list(zip(container.keys, container.values, strict=True))):
            if not isinstance(name, ast.Constant):
                break
            if name.value == key:
                return value
    return ast.Subscript(container, ast.Constant(key))


def _keywords(options: Mapping[str, Any]) -> list[str]:
    return [f"{name}={value!r}" for name, value in options.items()]
