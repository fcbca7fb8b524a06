"""The places in a block where a vector can be read or applied."""

from typing import Literal, NamedTuple, get_args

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
