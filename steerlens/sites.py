"""The places in a block where a vector can be read or applied, and the parts that write there."""

import re
from typing import Literal, NamedTuple, get_args

from steerlens.errors import InputError, brief

Site = Literal["resid_pre", "z", "attn_out", "resid_mid", "mlp_out", "resid_post"]
SITES: tuple[Site, ...] = get_args(Site)
"""In the order in which a forward pass reaches them. "z" has the heads side by side."""
DEFAULT_SITE: Site = "resid_post"


class Place(NamedTuple):
    """One site of one block."""

    layer: int
    site: Site = DEFAULT_SITE

    @property
    def hook(self) -> str:
        """TransformerLens's name for it."""
        within = "attn.hook_z" if self.site == "z" else f"hook_{self.site}"
        return f"blocks.{self.layer}.{within}"

    @property
    def stream(self) -> "Place":
        """Where the norm that sets a strength here is measured.

        What attention or the MLP writes joins the residual stream, so it is sized against that.
        """
        return Place(self.layer) if self.site in ("attn_out", "mlp_out") else self

    @property
    def first_block(self) -> int:
        """The lowest block that must run again after an edit here."""
        return self.layer + (self.site == "resid_post")

    @property
    def order(self) -> tuple[int, int]:
        """Sorts places as a forward pass reaches them."""
        return self.layer, SITES.index(self.site)

    def precedes(self, other: "Place") -> bool:
        return self.order < other.order


class Component(NamedTuple):
    """Such as a "head", an "mlp" or the "embedding"."""

    kind: str
    layer: int | None = None
    head: int | None = None

    @classmethod
    def named(cls, name: object) -> "Component":
        """One that has an output of its own, from what `str` gives."""
        spelled = " ".join(str(name).lower().split())
        if not re.fullmatch(r"head \d+\.\d+|(mlp|attention) \d+", spelled):
            raise InputError(
                f"{brief(name)} names no part with an output of its own. Give names such as "
                "'head 9.6', 'attention 9' or 'mlp 10'."
            )
        kind, numbers = spelled.split()
        return cls(kind, *map(int, numbers.split(".")))

    @property
    def place(self) -> Place:
        """Where its output is."""
        sites: dict[str, Site] = {"head": "z", "attention": "attn_out", "mlp": "mlp_out"}
        return Place(self.layer or 0, sites[self.kind])

    def channels(self, width: int, n_heads: int) -> slice:
        """Its share of that place."""
        if self.head is None:
            return slice(0, width)
        return slice(self.head * width // n_heads, (self.head + 1) * width // n_heads)

    def __str__(self) -> str:
        numbers = ".".join(str(n) for n in (self.layer, self.head) if n is not None)
        return f"{self.kind} {numbers}".strip()
