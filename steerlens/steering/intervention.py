"""`Intervention`: everything that is done to the model in one condition."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, Literal, Self

from steerlens.documents import read_document, write_document
from steerlens.errors import InputError
from steerlens.files import PathLike
from steerlens.fitting.probing import Probe
from steerlens.models import Adapter
from steerlens.sites import Site
from steerlens.steering.edit import Edit
from steerlens.steering.modes import Mode
from steerlens.steering.positions import Positions, check_positions
from steerlens.vectors import SteeringVector
from steerlens.vectors.checks import check_layer, check_number, is_number
from steerlens.vectors.fitting import Vectors, as_items, as_vectors
from steerlens.vectors.vector import describe_blocks

VERSION = 1


@dataclass(frozen=True, init=False, repr=False)
class Intervention:
    """Immutable edits, applied in order. `a + b` does both.

    `*`, `-` and `with_strength` scale every edit that has a size. Ablating and capping have none,
    and stay as they are.

    Args:
        vectors: One vector, a list, or a `VectorSet`. Each acts at its own block and site.
        layers, sites: Apply one vector's values at each of these instead. "all" is every block.
        mode: "add", "ablate", "clamp", "cap", or `f(resid, values)`, which gives the new residual.
        positions: "all", "prompt", "response", indices, a slice or a boolean mask.
        keep_norm: Rescale each edited token to the norm that it had.
        limit: For "cap", the largest projection to allow: one number, or one for each block.
        when: Steer only the texts whose unsteered prompt this probe calls positive.
    """

    edits: tuple[Edit, ...]

    # Makes `np.float32(2) * intervention` call __rmul__ instead of building an object array.
    __array_ufunc__ = None

    def __init__(
        self,
        vectors: Vectors,
        *,
        layers: int | Iterable[int] | Literal["all"] | None = None,
        sites: Site | Iterable[Site] | None = None,
        mode: Mode = "add",
        positions: Positions = "all",
        keep_norm: bool = False,
        limit: float | Mapping[int, float] | None = None,
        when: Probe | None = None,
    ) -> None:
        listed, chosen = as_vectors(vectors), check_positions(positions)
        if layers is not None and len(listed) > 1:
            raise InputError(
                "layers= applies one vector at several blocks. To give each block its own, "
                "pass a slice of the set, such as vectors[5:10]."
            )
        edits = []
        for vec in listed:
            blocks, where = _blocks(layers, vec), _sites(sites, vec)
            for own, bound in _limits(blocks, limit):
                edits.append(Edit(vec, own, where, mode, chosen, bool(keep_norm), bound, when))
        vars(self)["edits"] = tuple(edits)

    @classmethod
    def of(cls, edits: Iterable[Edit]) -> Self:
        made = object.__new__(cls)
        vars(made)["edits"] = tuple(edits)
        return made

    @property
    def vectors(self) -> list[SteeringVector]:
        return [edit.vector for edit in self.edits]

    @property
    def scales(self) -> bool:
        """Whether it has a size, and so a strength and a negative."""
        return any(edit.rule.scales for edit in self.edits)

    @property
    def strength(self) -> float | None:
        """The strength that all its sized vectors share, if they do."""
        sized = [edit.vector for edit in self.edits if edit.rule.scales]
        known = {None if vec.resid_norm is None else rounded(vec.strength) for vec in sized}
        return known.pop() if len(known) == 1 else None

    @property
    def description(self) -> str:
        """What it does and where, in a few words."""
        phrases = []
        for (mode, extras), alike in groupby(self.edits, lambda edit: edit.manner):
            layers = [edit.layers for edit in alike]
            blocks = sorted({layer for own in layers if own != "all" for layer in own})
            where = "every block" if "all" in layers else describe_blocks(blocks)
            phrases.append(f"{mode} at {where}{extras}")
        return "; ".join(phrases)

    def with_strength(self, strength: float) -> Self:
        """Rescale each vector to this fraction of its own block's norm. Negative flips it."""
        check_number("strength", strength)
        return self._scaled(lambda vec: vec.with_strength(strength))

    def with_vectors(self, vectors: Sequence[SteeringVector]) -> Self:
        """The same edits with other vectors, one for each."""
        return self.of(replace(e, vector=vec) for e, vec in zip(self.edits, vectors, strict=True))

    def fitted_to(self, adapter: Adapter) -> Self:
        """With its blocks counted from 0, or an error if it does not suit the model."""
        return self.of(edit.fitted_to(adapter) for edit in self.edits)

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `load_intervention`."""
        if functions := [edit.mode_name for edit in self.edits if callable(edit.mode)]:
            raise InputError(
                f"This intervention cannot be saved, because it holds the function {functions[0]} "
                "and a file must never run code. Save its vectors, and make it anew from them."
            )
        write_document(path, "intervention", VERSION, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        return {"edits": [edit.to_dict() for edit in self.edits]}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        return cls.of(map(Edit.from_dict, data["edits"]))

    def __add__(self, other: "Intervention") -> Self:
        if not isinstance(other, Intervention):
            return NotImplemented
        return self.of(self.edits + other.edits)

    def __radd__(self, other: int) -> Self:  # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "Intervention") -> Self:
        return self + -other if isinstance(other, Intervention) else NotImplemented

    def __mul__(self, factor: float) -> Self:
        return self._scaled(lambda vec: vec * factor) if is_number(factor) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Self:
        return self._scaled(lambda vec: vec / divisor) if is_number(divisor) else NotImplemented

    def __neg__(self) -> Self:
        return self * -1

    def __repr__(self) -> str:
        if len(self.edits) == 1:
            return f"Intervention({self.edits[0]})"
        return "Intervention(\n" + "".join(f"  {edit}\n" for edit in self.edits) + ")"

    def _scaled(self, change: Callable[[SteeringVector], SteeringVector]) -> Self:
        return self.with_vectors(
            [change(e.vector) if e.rule.scales else e.vector for e in self.edits]
        )


Steering = Intervention | Vectors | Sequence[Intervention | SteeringVector]


def load_intervention(path: PathLike) -> Intervention:
    """Read what `Intervention.save` wrote. No file can run code."""
    return read_document(path, "intervention", VERSION, Intervention.from_dict)


def as_intervention(
    steering: Steering,
    strength: float | None = None,
    positions: Positions = "all",
    mode: Mode = "add",
) -> Intervention:
    """Expand the short form: plain vectors, with `positions` and `mode` beside them."""
    edits: list[Edit] = []
    for item in as_items(steering):
        if not isinstance(item, Intervention):
            item = Intervention([item], mode=mode, positions=positions)
        elif mode != "add" or check_positions(positions) != "all":
            raise InputError(
                "An Intervention has its own mode and positions. Give them to Intervention(...), "
                "and leave them out here."
            )
        edits += item.edits
    whole = Intervention.of(edits)
    return whole if strength is None else whole.with_strength(strength)


def rounded(strength: float) -> float:
    """Drop float32 noise, so that 0.25 is one key wherever it came from."""
    return float(f"{strength:.6g}")


def _blocks(layers: Any, vec: SteeringVector) -> tuple[int, ...] | Literal["all"]:
    if isinstance(layers, str) and layers == "all":
        return "all"
    several = isinstance(layers, Iterable) and not isinstance(layers, str)
    listed = layers if several else [vec.layer if layers is None else layers]
    return tuple(dict.fromkeys(map(check_layer, listed)))


def _sites(sites: Any, vec: SteeringVector) -> tuple[Site, ...]:
    listed: Any = [sites or vec.site] if isinstance(sites, str | None) else sites
    return tuple(dict.fromkeys(listed))


def _limits(blocks: Any, limit: Any) -> list[tuple[Any, float | None]]:
    """Blocks with their limit. A limit for each block makes an edit for each."""
    if not hasattr(limit, "keys"):
        return [(blocks, None if limit is None else check_number("limit", limit))]
    blocks = sorted(limit.keys()) if blocks == "all" else blocks
    if missing := [block for block in blocks if block not in limit]:
        raise InputError(f"limit has no entry for block {missing[0]}. Give one for each block.")
    return [((int(block),), check_number("limit", limit[block])) for block in blocks]
