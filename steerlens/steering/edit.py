"""`Edit`: an operation, some places and a choice of tokens. An `Intervention` is a list of them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple, Protocol, Self

from steerlens.data.tokenizing import Ids
from steerlens.errors import InputError, check_choice
from steerlens.models import Adapter, check_place, has_place
from steerlens.models.massive import norm_ceiling
from steerlens.sites import DEFAULT_SITE, SITES, Place, Site
from steerlens.steering.alarms import Alarm
from steerlens.steering.operation import Draw, Operation, Reference
from steerlens.steering.tokens import ALL, AllButFirst, Positions, Tokens, as_tokens
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import check_belongs, fitted
from steerlens.vectors.vector import describe_blocks

Everywhere = Literal["all"]


class PromptTest(Protocol):
    """What `when=` needs: a test on a prompt's unsteered activations."""

    @property
    def vector(self) -> SteeringVector:
        """It records the model, the place and the tokens that are read."""
        ...

    @property
    def numbers(self) -> list[Any]:
        """Whatever decides its verdicts, for comparing it with a stored one."""
        ...

    def accepts(
        self, adapter: Adapter, prompts: Sequence[Ids], texts: Sequence[str | None]
    ) -> list[bool]: ...

    def to_dict(self) -> Mapping[str, Any]: ...


class Step(NamedTuple):
    """What an edit does at one place."""

    place: Place
    operation: Operation
    keep_norm: bool
    ceiling: float
    """A token with a greater norm is left as it is."""


@dataclass(frozen=True)
class Edit:
    operation: Operation
    layers: tuple[int, ...] | Everywhere
    sites: tuple[Site, ...] | Everywhere
    tokens: Tokens | None = ALL
    """None until the model is known, which decides whether the first token is spared."""
    keep_norm: bool = False
    when: PromptTest | Alarm | None = None
    """Until this is settled for a text, the edit does nothing."""
    spares_massive: bool = False
    ceilings: tuple[float, ...] = ()
    """For each of its places, the norm past which a token is massive, once the model is known."""
    start: int | None = None
    """In one text, the position from which `when=` has let it act."""

    @classmethod
    def of(
        cls,
        operation: Operation,
        layers: tuple[int, ...] | Everywhere,
        sites: tuple[Site, ...] | Everywhere,
        positions: Positions | None = None,
    ) -> Self:
        """An operation that removes something spares massive tokens, unless they are asked for."""
        if positions is None and operation.removes:
            return cls(operation, layers, sites, None, spares_massive=True)
        tokens = as_tokens("all" if positions is None else positions)
        return cls(
            operation, layers, sites, tokens, spares_massive=operation.removes and tokens.broad
        )

    def __post_init__(self) -> None:
        if not (self.layers and self.sites):
            raise InputError("layers or sites is empty, so nothing would be steered. Give some.")
        for site in () if self.sites == "all" else self.sites:
            check_choice("site", site, SITES)

    @property
    def places(self) -> list[Place]:
        if self.layers == "all" or self.sites == "all":
            raise InputError('"all" blocks or sites depend on the model. Pass model=model.')
        return [Place(layer, site) for layer in self.layers for site in self.sites]

    @cached_property
    def steps(self) -> tuple[Step, ...]:
        ceilings = self.ceilings or [math.inf] * len(self.places)
        return tuple(
            Step(place, self.operation.at(place.layer), self.keep_norm, ceiling)
            for place, ceiling in zip(self.places, ceilings, strict=True)
        )

    @property
    def unmeasured(self) -> Reference | None:
        """The texts on which a fitted edit's levels have yet to be measured."""
        return self.operation.unmeasured([place.layer for place in self.places])

    def randomised(self, draw: Draw) -> Self:
        control = replace(self, operation=self.operation.randomised(draw))
        moved = control.operation.place
        return control if moved is None else replace(control, layers=(moved.layer,), ceilings=())

    def fitted_to(self, adapter: Adapter) -> list[Self]:
        """This edit with its blocks, sites and tokens settled, or an error if it does not suit."""
        wanted = range(adapter.n_layers) if self.layers == "all" else self.layers
        layers = tuple(sorted({adapter.resolve_layer(layer) for layer in wanted}))
        if self.when is not None:
            fitted(adapter, self.when.vector)
        settled = replace(
            self,
            operation=self.operation.fitted_to(adapter),
            layers=layers,
            tokens=self.tokens or default_tokens(adapter),
        )
        edits = settled._along_the_stream(adapter, layers) if self.sites == "all" else [settled]
        return [edit._checked(adapter) for edit in edits]

    def _checked(self, adapter: Adapter) -> Self:
        for place in self.places:
            check_place(adapter, place)
            if not self.unmeasured:
                self.operation.at(place.layer)
        for vector in self.operation.vectors:
            check_belongs(adapter, vector)
        if not self.spares_massive or adapter.post_norm:
            return replace(self, spares_massive=False)
        return replace(self, ceilings=tuple(norm_ceiling(adapter, place) for place in self.places))

    def _along_the_stream(self, adapter: Adapter, layers: Sequence[int]) -> list[Self]:
        """Once at each point where the stream is read: before, within and after the blocks."""
        blocks: dict[Site, Sequence[int]] = {
            "resid_pre": [layer for layer in layers if layer - 1 not in layers],
            "resid_mid": [
                layer for layer in layers if has_place(adapter, Place(layer, "resid_mid"))
            ],
            "resid_post": layers,
        }
        return [
            replace(self, layers=tuple(found), sites=(site,))
            for site, found in blocks.items()
            if found
        ]

    @property
    def manner(self) -> tuple[str, str]:
        """What is done, and under which conditions, in words that leave out the blocks."""
        extras = []
        if self.sites != (DEFAULT_SITE,):
            extras.append("every site" if self.sites == "all" else " and ".join(self.sites))
        extras += self.operation.settings
        if self.tokens not in (None, ALL, AllButFirst()):
            extras.append(f"positions={self.tokens!r}")
        if self.ceilings:
            extras.append("sparing massive tokens")
        elif self.tokens == AllButFirst():
            extras.append("sparing the first token")
        if self.keep_norm:
            extras.append("keeping the norm")
        if isinstance(self.when, Alarm):
            extras.append(f"once the monitor at block {self.when.vector.layer} fires")
        elif self.when is not None:
            extras.append(f"when the probe at block {self.when.vector.layer} says so")
        return self.operation.name, "".join(f", {extra}" for extra in extras)

    def __str__(self) -> str:
        mode, extras = self.manner
        where = "every block" if self.layers == "all" else describe_blocks(sorted(self.layers))
        facts = []
        for vec in self.operation.vectors[:1]:
            if self.layers != (vec.layer,):
                facts.append(f"block {vec.layer}'s vector")
            if self.operation.scales and vec.resid_norm is None:
                facts.append(f"norm {vec.norm:.3g}")
            elif self.operation.scales:
                facts.append(f"strength {vec.strength:.3g}")
        facts += self.operation.measurements
        said = f"{mode} at {where}{extras}"
        return f"{said} ({', '.join(facts)})" if facts else said

    def to_dict(self) -> dict[str, Any]:
        """Every field in types that JSON can hold, but of a function only its name."""
        return {
            "operation": self.operation.to_dict(),
            "layers": self.layers,
            "sites": self.sites,
            "tokens": self.tokens and self.tokens.to_dict(),
            "keep_norm": self.keep_norm,
            "when": self.when and self.when.to_dict(),
            "spares_massive": self.spares_massive,
            "ceilings": self.ceilings,
        }


def default_tokens(adapter: Adapter) -> Tokens:
    """For an operation that spares the first token. GPT-1's is like any other."""
    return ALL if adapter.post_norm else AllButFirst()
