"""The places in a block where a vector can be read or applied."""

from typing import Literal, NamedTuple, get_args

Site = Literal["resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"]
SITES: tuple[Site, ...] = get_args(Site)
"""In the order in which a forward pass reaches them."""
DEFAULT_SITE: Site = "resid_post"


class Place(NamedTuple):
    """One site of one block."""

    layer: int
    site: Site = DEFAULT_SITE

    @property
    def hook(self) -> str:
        """TransformerLens's name for it."""
        return f"blocks.{self.layer}.hook_{self.site}"

    @property
    def stream(self) -> "Place":
        """Where the norm that sets a strength here is measured.

        What attention or the MLP writes joins the residual stream, so it is sized against that.
        """
        return self if self.site.startswith("resid") else Place(self.layer)

    @property
    def first_block(self) -> int:
        """The lowest block that must run again after an edit here."""
        return self.layer + (self.site == "resid_post")
