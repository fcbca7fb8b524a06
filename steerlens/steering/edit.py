"""`Edit`: one vector applied in one way. An `Intervention` is a sequence of them."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import Any, Literal, Self

import torch

from steerlens.errors import InputError, check_choice
from steerlens.fitting.probing import Probe
from steerlens.models import Adapter, check_place
from steerlens.sites import DEFAULT_SITE, SITES, Place, Site
from steerlens.steering.modes import Mode, Rows, Rule, Values, rule_for
from steerlens.steering.positions import Chosen, Run, check_positions
from steerlens.vectors import SteeringVector
from steerlens.vectors.checks import check_number
from steerlens.vectors.fitting import check_belongs, fitted
from steerlens.vectors.vector import describe_blocks


@dataclass(frozen=True)
class StoredFunction:
    """Stands in for a mode function in a stored sweep, which holds no code."""

    name: str

    def __call__(self, resid: Rows, values: Values) -> Rows:
        raise InputError(f"The function {self.name!r} was not stored. Make the Intervention anew.")


@dataclass(frozen=True)
class Edit:
    vector: SteeringVector
    layers: tuple[int, ...] | Literal["all"]
    sites: tuple[Site, ...]
    mode: Mode
    positions: Chosen
    keep_norm: bool = False
    limit: float | None = None
    when: Probe | None = None

    def __post_init__(self) -> None:
        for site in self.sites:
            check_choice("site", site, SITES)
        if not (self.layers and self.sites):
            raise InputError("layers or sites is empty, so nothing would be steered. Give some.")
        if self.rule.needs_direction and self.vector.norm == 0:
            raise InputError(
                f"An all-zero vector has no direction to {self.mode}. Give a non-zero one."
            )
        if self.rule.needs_limit and self.limit is None:
            raise InputError(f"Give a limit: Intervention(vec, mode={self.mode!r}, limit=...).")
        if self.limit is not None and not self.rule.needs_limit:
            raise InputError(f"mode={self.mode_name!r} takes no limit. Leave it out.")
        if self.limit is not None:
            check_number("limit", self.limit)
        if not isinstance(self.when, Probe | None):
            raise InputError("when takes one block's probe, such as probe(model, pairs)[8].")

    @property
    def rule(self) -> Rule:
        return rule_for(self.mode)

    @property
    def mode_name(self) -> str:
        if isinstance(self.mode, str):
            return self.mode
        return getattr(self.mode, "__name__", None) or getattr(self.mode, "name", "a function")

    @property
    def places(self) -> list[Place]:
        if self.layers == "all":
            raise InputError('layers="all" needs the depth of the model. Pass model=model.')
        return [Place(layer, site) for layer in self.layers for site in self.sites]

    def fitted_to(self, adapter: Adapter) -> Self:
        """This edit with its blocks counted from 0, or an error if it does not suit the model."""
        check_belongs(adapter, self.vector)
        wanted = range(adapter.n_layers) if self.layers == "all" else self.layers
        edit = replace(
            self,
            vector=self.vector.counted_from_start(adapter.n_layers),
            layers=tuple(sorted({adapter.resolve_layer(layer) for layer in wanted})),
        )
        for place in edit.places:
            check_place(adapter, place)
        if self.when is not None:
            fitted(adapter, self.when.vector)
        return edit

    def apply(self, resid: Rows) -> Rows:
        """Return the edited activations of some tokens, leaving `resid` as it is."""
        if resid.device not in self._values:
            with torch.inference_mode(False):  # A later pass may need gradients.
                self._values[resid.device] = self.vector.values.to(resid.device)
        limit = () if self.limit is None else (self.limit,)
        edited = self.rule.apply(resid, self._values[resid.device], *limit)
        if self.keep_norm:
            unit = torch.nn.functional.normalize(edited.float(), dim=-1, eps=1e-30)
            edited = unit * resid.float().norm(dim=-1, keepdim=True)
        return edited.to(resid.dtype)

    @property
    def manner(self) -> tuple[str, str]:
        """What is done, and under which conditions, in words that leave out the blocks."""
        extras = [" and ".join(self.sites)] * (self.sites != (DEFAULT_SITE,))
        extras += [f"positions={self.positions!r}"] * (self.positions != "all")
        extras += ["keeping the norm"] * self.keep_norm
        if self.when is not None:
            extras.append(f"when the probe at block {self.when.layer} says so")
        return self.mode_name, "".join(f", {extra}" for extra in extras)

    def __str__(self) -> str:
        (mode, extras), vec = self.manner, self.vector
        where = "every block" if self.layers == "all" else describe_blocks(sorted(self.layers))
        size = f"norm {vec.norm:.3g}" if vec.resid_norm is None else f"strength {vec.strength:.3g}"
        facts = [f"block {vec.layer}'s vector"] * (self.layers != (vec.layer,))
        facts += [size] * self.rule.scales
        facts += [] if self.limit is None else [f"limit {self.limit:.3g}"]
        return f"{mode} at {where}{extras}" + f" ({', '.join(facts)})" * bool(facts)

    def to_dict(self) -> dict[str, Any]:
        """Every field in types that JSON can hold, but of a function only its name."""
        positions = self.positions
        return {
            "vector": self.vector.to_dict(),
            "layers": self.layers,
            "sites": self.sites,
            "mode": {"function": self.mode_name} if callable(self.mode) else self.mode,
            "positions": asdict(positions) if isinstance(positions, Run) else positions,
            "keep_norm": self.keep_norm,
            "limit": self.limit,
            "when": self.when and self.when.to_dict(),
        }

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        layers, mode, positions = data["layers"], data["mode"], data["positions"]
        return cls(
            SteeringVector.from_dict(data["vector"]),
            layers if layers == "all" else tuple(layers),
            tuple(data["sites"]),
            mode if isinstance(mode, str) else StoredFunction(mode["function"]),
            check_positions(Run(**positions) if isinstance(positions, dict) else positions),
            data["keep_norm"],
            data["limit"],
            data["when"] and Probe.from_dict(data["when"]),
        )

    @cached_property
    def _values(self) -> dict[torch.device, Values]:
        return {}

    def __getstate__(self) -> dict[str, Any]:
        return {name: own for name, own in vars(self).items() if name != "_values"}
