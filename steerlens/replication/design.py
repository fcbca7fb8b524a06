"""The study's grids, scaled from GPT-1's 12 blocks of width 768 to any model."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

from steerlens.errors import InputError, check_count

PROMPTS = 24
MAX_NLL_COST = 0.6
CLAIMED_KS = (96, 12)
SAMPLED_CLAIMS = (1, 2, 3, 4)
"""The claims that rest on generated texts."""

_STUDY_BLOCKS, _STUDY_WIDTH = 12, 768


@dataclass(frozen=True)
class Design:
    """What a replication generates.

    Attributes:
        blocks, strengths: stage A's grid.
        samples: for each block that may go on to stage B, best first, its samples per prompt.
        ks: the numbers of coordinates kept, all below the width.
        full_signs: whether the signs of all coordinates are tried too.
        supports: the random supports for each k, at the best block.
    """

    blocks: tuple[int, ...]
    strengths: tuple[float, ...]
    samples: tuple[int, ...]
    ks: tuple[int, ...]
    full_signs: bool
    supports: int
    max_new_tokens: int

    @classmethod
    def of(cls, n_layers: int, d_model: int, quick: bool) -> Self:
        blocks = (9, 11) if quick else (1, 3, 5, 7, 9, 11)
        ks = (96, 12, 3) if quick else (384, 192, 96, 48, 24, 12, 6, 3, 1)
        return cls(
            blocks=tuple(dict.fromkeys(scaled_block(block, n_layers) for block in blocks)),
            strengths=(0.25, 0.5) if quick else (0.06, 0.12, 0.25, 0.5, 1.0),
            samples=(1,) if quick else (2, 1),
            ks=tuple(dict.fromkeys(scaled_k(k, d_model) for k in ks)),
            full_signs=not quick,
            supports=1 if quick else 3,
            max_new_tokens=12 if quick else 24,
        )


@dataclass(frozen=True)
class Size:
    """How much stage B draws, which is at least what its design asks for.

    Attributes:
        samples: for each claim, the least samples a prompt of the vectors that it rests on.
        supports: the random supports for each k.
    """

    samples: Mapping[int, int]
    supports: int

    @classmethod
    def of(
        cls, design: Design, samples: int | Mapping[int, int] = 1, supports: int | None = None
    ) -> Self:
        asked = samples if isinstance(samples, Mapping) else dict.fromkeys(SAMPLED_CLAIMS, samples)
        if others := [claim for claim in asked if claim not in SAMPLED_CLAIMS]:
            raise InputError(
                f"Only claims 1 to 4 rest on samples, not {others[0]!r}. Leave that one out."
            )
        return cls(
            {claim: check_count("samples", asked.get(claim, 1)) for claim in SAMPLED_CLAIMS},
            design.supports
            if supports is None
            else check_count("supports", supports, design.supports),
        )


def scaled_block(block: int, n_layers: int) -> int:
    """The block whose output is as deep in this model as `block`'s is in GPT-1."""
    return max(0, round((block + 1) * n_layers / _STUDY_BLOCKS) - 1)


def scaled_k(k: int, d_model: int) -> int:
    """The same share of this model's width as `k` is of GPT-1's, and at least 1."""
    return max(1, round(k * d_model / _STUDY_WIDTH))
