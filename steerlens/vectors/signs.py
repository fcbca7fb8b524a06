"""The printable form of a one-bit vector, and its size in bits."""

import math
import re
from typing import cast

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.errors import InputError, check_count, check_version
from steerlens.sites import DEFAULT_SITE, Place, Site
from steerlens.vectors.checks import MAX_WIDTH, is_one_bit

VERSION = 2  # adds the site. A vector for a block's output needs none, and prints as version 1.
MAX_CHARACTERS = 2**24
EXAMPLE = "steerlens/1 block=9 width=768 scale=1.25 k=3 [+12 -45 +301]"

# Typesetting turns "-" into a minus or a dash, and adds soft hyphens and zero-width spaces.
_UNDO_TYPESETTING = str.maketrans(
    "\u2212\u2010\u2011\u2012\u2013\u2014", "------", "\u00ad\u200b\u2060\ufeff"
)
_HEADER = re.compile(r"steerlens/(\d{1,9})block", re.ASCII)
_FORM = re.compile(
    r"steerlens/\d+block=(?P<block>-?\d{1,9})(?:site=(?P<site>[a-z_]+))?"
    r"width=(?P<width>\d{1,9})"
    r"scale=(?P<scale>\d+(?:\.\d+)?(?:e[+-]\d+)?)k=(?P<k>\d{1,9})"
    r"\[(?P<signs>(?:[+-]\d{1,9})+)\]\.?",
    re.ASCII,
)


def to_text(values: Float[Tensor, "d_model"], place: Place) -> str:
    """Print a vector whose non-zero values share one magnitude."""
    _check_one_bit(values)
    signs = [f"{'+' if v > 0 else '-'}{index}" for index, v in enumerate(values.tolist()) if v]
    version, site = (1, "") if place.site == DEFAULT_SITE else (VERSION, f" site={place.site}")
    return (
        f"steerlens/{version} block={place.layer}{site} width={len(values)} "
        f"scale={_shortest(float(values.abs().max()))} k={len(signs)} [{' '.join(signs)}]"
    )


def from_text(text: str) -> tuple[Float[Tensor, "d_model"], Place]:
    """Return the values and the place that `to_text` printed."""
    form = _match(text)
    width = check_count("width", int(form["width"]), 1, MAX_WIDTH)
    scale = float(torch.tensor(float(form["scale"]), dtype=torch.float32, device="cpu"))
    if not 0 < scale < math.inf:
        raise InputError(f"scale={form['scale']} is not a positive float32. Copy the text again.")
    signs = re.findall(r"([+-])(\d+)", form["signs"])
    signed = {int(index): scale if sign == "+" else -scale for sign, index in signs}
    if not len(signs) == len(signed) == int(form["k"]):
        raise InputError(
            f"The text says k={form['k']} but lists {len(signs)} signed indices, {len(signed)} of "
            "them different. Copy it again: a sign or a line may have been lost or repeated."
        )
    if max(signed) >= width:
        raise InputError(f"Index {max(signed)} is outside width={width}. Copy the text again.")
    values = torch.zeros(width, dtype=torch.float32, device="cpu")
    values[list(signed)] = values.new_tensor(list(signed.values()))
    return values, Place(int(form["block"]), cast(Site, form["site"] or DEFAULT_SITE))


def each_block(text: str) -> list[str]:
    """Split what a set printed into the texts of its vectors."""
    return re.split(r"(?<=.)(?=steerlens/)", _compact(text))


def bits(values: Float[Tensor, "block d_model"]) -> int:
    """⌈log₂ C(coordinates, k)⌉ to name k of them, k for their signs, and 32 for each scale."""
    for block in values:
        _check_one_bit(block)
    k, scales = int(values.count_nonzero()), values.abs().amax(1).unique()
    return (math.comb(values.numel(), k) - 1).bit_length() + k + 32 * len(scales)


def _compact(text: str) -> str:
    if not isinstance(text, str) or len(text) > MAX_CHARACTERS:
        raise InputError(f"Give a string of at most {MAX_CHARACTERS:,} characters, like {EXAMPLE}")
    # A line can break anywhere, so spaces carry no meaning; k and the bracket reveal any loss.
    return "".join(text.translate(_UNDO_TYPESETTING).split())


def _match(text: str) -> re.Match[str]:
    compact = _compact(text)
    if header := _HEADER.match(compact):
        check_version("The text", int(header[1]), VERSION)
    if compact.count("steerlens/") > 1:
        raise InputError("The text has signs for several blocks. Use VectorSet.from_text.")
    if not (form := _FORM.fullmatch(compact)):
        raise InputError(
            "The text is not a complete one-bit vector. Copy all of it, from the first word to "
            f"the closing bracket, as in: {EXAMPLE}"
        )
    return form


def _shortest(scale: float) -> str:
    """The fewest digits that read back as the same float32. Nine always do."""
    candidates = (f"{scale:.{digits}g}" for digits in range(1, 10))
    with np.errstate(over="ignore"):
        return next(text for text in candidates if float(np.float32(float(text))) == scale)


def _check_one_bit(values: Float[Tensor, "d_model"]) -> None:
    if not values.any():
        raise InputError("The vector is all zeros, so it has no signs. Use a non-zero vector.")
    if not is_one_bit(values):
        raise InputError(
            "Only a vector whose non-zero values have equal magnitude is made of signs. "
            "Call .one_bit(k) first, or keep the real values with .save(path)."
        )
