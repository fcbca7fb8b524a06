"""`Intervention`: everything that is done to the model in one condition."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from itertools import compress, groupby
from typing import Any, Literal, Self

from steerlens.data.tokenizing import Ids
from steerlens.documents import write_document
from steerlens.errors import InputError, check_choice
from steerlens.files import PathLike
from steerlens.models import Adapter
from steerlens.sites import Place, Site
from steerlens.steering.edit import Edit, Everywhere, PromptTest
from steerlens.steering.operations import (
    Ablate,
    Add,
    Cap,
    Clamp,
    Draw,
    Function,
    Level,
    Mode,
    Operation,
)
from steerlens.steering.positions import Positions, as_tokens, for_each, tied_to
from steerlens.steering.tokens import (
    ALL,
    RESPONSE,
    PerText,
    Tokenized,
    Tokens,
    Where,
    function_name,
)
from steerlens.vectors import SteeringVector
from steerlens.vectors.checks import check_layer, check_number, is_number
from steerlens.vectors.fitting import Vectors, as_items, as_vectors, check_same_space
from steerlens.vectors.vector import describe_blocks

VERSION = 2


@dataclass(frozen=True, init=False, repr=False)
class Intervention:
    """Immutable edits, applied in order. `a + b` does both.

    Neighbouring ablations remove their whole span. `*`, `-` and `with_strength` scale every edit
    that has a size; ablating and capping have none.

    Args:
        vectors: One vector, a list, or a `VectorSet`. Each acts at its own block and site.
        layers: Act at each of these blocks instead. "all" is every block.
        sites: Act at each of these sites instead. "all" is every point of the residual stream.
        mode: "add", "ablate", "clamp", "cap", or `f(resid, values)`, which gives the new residual.
        positions: "all", "prompt", "response", indices, a slice, a boolean mask, or `Tokens`. By
            default every token, but ablating, clamping and capping spare the first.
        keep_norm: Rescale each edited token to the norm that it had.
        amount: For "ablate", the share to remove.
        to: For "ablate", the projection to leave: one number, or one for each block.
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
        sites: Site | Iterable[Site] | Literal["all"] | None = None,
        mode: Mode = "add",
        positions: Positions | None = None,
        keep_norm: bool = False,
        amount: float | None = None,
        to: float | Mapping[int, float] | None = None,
        limit: float | Mapping[int, float] | None = None,
        when: PromptTest | None = None,
    ) -> None:
        listed = as_vectors(vectors)
        if layers is not None and len(listed) > 1 and mode != "ablate":
            raise InputError(
                "layers= applies one vector at several blocks. To give each block its own, "
                "pass a slice of the set, such as vectors[5:10]."
            )
        if not isinstance(when, PromptTest | None):
            raise InputError("when takes one block's probe, such as probe(model, pairs)[8].")
        edits = []
        for vec in listed:
            operation = _operation(vec, mode, amount, to, limit)
            where = _blocks(layers, vec), _sites(sites, vec)
            tokens = _tokens(positions, operation)
            edits.append(Edit(operation, *where, tokens, bool(keep_norm), when and when.as_test()))
            check_same_space(vec, *where)
        _check_levels(edits, by_block=hasattr(to, "keys"))
        vars(self)["edits"] = tuple(edits)

    @classmethod
    def of(cls, edits: Iterable[Edit]) -> Self:
        made = object.__new__(cls)
        vars(made)["edits"] = tuple(edits)
        return made

    @property
    def vectors(self) -> list[SteeringVector]:
        return [vector for edit in self.edits for vector in edit.operation.vectors]

    @cached_property
    def places(self) -> frozenset[Place]:
        return frozenset(place for edit in self.edits for place in edit.places)

    @property
    def modes(self) -> set[str]:
        return {edit.operation.name for edit in self.edits}

    @property
    def tests(self) -> list[PromptTest]:
        """Each distinct `when=`."""
        return list(dict.fromkeys(edit.when for edit in self.edits if edit.when))

    @property
    def functions(self) -> list[str]:
        """The names of the user's functions that it calls, which no file can hold."""
        parts: list[object] = []
        for edit in self.edits:
            choices = edit.tokens.choices if isinstance(edit.tokens, PerText) else [edit.tokens]
            parts += [edit.operation, *choices]
        return [
            function_name(part.function) for part in parts if isinstance(part, Function | Where)
        ]

    @cached_property
    def counts_only(self) -> bool:
        """Whether the lengths of a text and its prompt decide which tokens are edited."""
        return all((edit.tokens or ALL).counts_only for edit in self.edits)

    @property
    def scales(self) -> bool:
        """Whether it has a size, and so a strength and a negative."""
        return any(edit.operation.scales for edit in self.edits)

    @property
    def strength(self) -> float | None:
        """The strength that all its sized vectors share, if they do."""
        sized = [v for edit in self.edits if edit.operation.scales for v in edit.operation.vectors]
        known = {None if vec.resid_norm is None else rounded(vec.strength) for vec in sized}
        return known.pop() if len(known) == 1 else None

    @property
    def amount(self) -> float | None:
        """The amount that all its ablations share, if they do."""
        known = {e.operation.amount for e in self.edits if isinstance(e.operation, Ablate)}
        return known.pop() if len(known) == 1 else None

    @property
    def description(self) -> str:
        """What it does and where, in a few words."""
        phrases = []
        for (mode, extras), alike in groupby(self.edits, lambda edit: edit.manner):
            layers = [edit.layers for edit in alike]
            blocks = sorted({layer for listed in layers if listed != "all" for layer in listed})
            where = "every block" if "all" in layers else describe_blocks(blocks)
            phrases.append(f"{mode} at {where}{extras}")
        return "; ".join(phrases)

    def with_strength(self, strength: float) -> Self:
        """Rescale each vector to this fraction of its own block's norm. Negative flips it."""
        check_number("strength", strength)
        return self._scaled(lambda vec: vec.with_strength(strength))

    def with_amount(self, amount: float) -> Self:
        """The same, with every ablation removing this share."""
        if "ablate" not in self.modes:
            raise InputError('Only mode="ablate" has an amount. Give the others a strength.')
        share = check_number("amount", amount)
        return self._changed(lambda op: replace(op, amount=share) if isinstance(op, Ablate) else op)

    def with_vectors(self, vectors: Sequence[SteeringVector]) -> Self:
        """The same edits with others in the place of `self.vectors`."""
        remaining = iter(vectors)
        return self._changed(lambda operation: operation.with_vectors(remaining))

    def randomised(self, draw: Draw) -> Self:
        """A control: the same places and tokens, with `draw(vector)` for each vector."""
        drawn_once = cache(draw)
        return self._changed(lambda operation: operation.randomised(drawn_once))

    def fitted_to(self, adapter: Adapter) -> Self:
        """With its blocks, sites and tokens settled, or an error if it does not suit the model."""
        return self.of(fitted for edit in self.edits for fitted in edit.fitted_to(adapter))

    def tied_to(self, texts: Sequence[str]) -> Self:
        """With a note of the texts that any choice of tokens for each text is meant for."""
        return self._with_tokens(lambda tokens: tied_to(tokens, texts))

    def for_each(self, count: int) -> list[Self]:
        """What is done to each of `count` texts, which differs if each has its own tokens."""
        if not any(isinstance(edit.tokens, PerText) for edit in self.edits):
            return [self] * count
        return [
            self._with_tokens(lambda tokens, n=n: for_each(tokens, count)[n])  # type: ignore[misc]
            for n in range(count)
        ]

    def on_any_text(self) -> Self:
        """For neutral text, where the response stands in for tokens that are found by content."""
        return self._with_tokens(lambda tokens: tokens if tokens.counts_only else RESPONSE)

    def check_reached(self, text: Tokenized, length: int) -> None:
        """Raise if a position that was asked for lies past a text's first `length`."""
        for tokens in dict.fromkeys(edit.tokens or ALL for edit in self.edits):
            tokens.check_reached(text, length)

    def repeats(self, other: Intervention) -> bool:
        """Whether the two add the same direction at the same place, so that its effect doubles."""
        ours, theirs = (
            [s for edit in each.edits for s in edit.steps if isinstance(s.operation, Add)]
            for each in (self, other)
        )
        pairs = (
            (*a.operation.vectors, *b.operation.vectors)
            for a in ours
            for b in theirs
            if a.place == b.place
        )
        return any(a.norm and b.norm and a.cosine(b) > 0.9999 for a, b in pairs)

    def admitted(self, verdicts: Mapping[PromptTest, bool]) -> Self:
        """Only the edits whose `when=` accepts a prompt."""
        passed = [edit.when is None or verdicts[edit.when] for edit in self.edits]
        return self.of(replace(edit, when=None) for edit in compress(self.edits, passed))

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `load_intervention`."""
        if self.functions:
            raise InputError(
                f"This intervention cannot be saved, because it holds the function "
                f"{self.functions[0]} and a file must never run code. Save its vectors, and make "
                "it anew from them."
            )
        write_document(path, "intervention", VERSION, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        return {"edits": [edit.to_dict() for edit in self.edits]}

    def __add__(self, other: Intervention) -> Self:
        if not isinstance(other, Intervention):
            return NotImplemented
        return self.of(self.edits + other.edits)

    def __radd__(self, other: int) -> Self:  # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: Intervention) -> Self:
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
        if not self.scales:
            raise InputError(
                f"{self.description!r} has no size, so it cannot be scaled, negated or given a "
                "strength. To ablate in part, use amount=; to cap harder, lower the limit."
            )
        return self._changed(
            lambda op: op.with_vectors(map(change, op.vectors)) if op.scales else op
        )

    def _changed(self, change: Callable[[Operation], Operation]) -> Self:
        return self.of(replace(edit, operation=change(edit.operation)) for edit in self.edits)

    def _with_tokens(self, change: Callable[[Tokens], Tokens]) -> Self:
        return self.of(replace(e, tokens=e.tokens and change(e.tokens)) for e in self.edits)


Steering = Intervention | Vectors | Sequence[Intervention | SteeringVector]
UNSTEERED = Intervention.of([])


def as_intervention(
    steering: Steering,
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
) -> Intervention:
    """Expand the short form: plain vectors, with `positions` and `mode` beside them."""
    edits: list[Edit] = []
    for item in as_items(steering):
        if not isinstance(item, Intervention):
            item = Intervention([item], mode=mode, positions=positions)
        elif mode != "add" or not _agrees(item, positions):
            raise InputError(
                "An Intervention has its own mode and positions. Give them to Intervention(...), "
                "and leave them out here."
            )
        edits += item.edits
    whole = Intervention.of(edits)
    return whole if strength is None else whole.with_strength(strength)


def gated(
    adapter: Adapter,
    steerings: Sequence[Intervention],
    prompts: Sequence[Ids],
    texts: Sequence[str | None],
) -> Sequence[Intervention]:
    """Each prompt's steering, without the edits whose `when=` rejects that prompt."""
    distinct = {id(steering): steering for steering in steerings}.values()
    tests = list(dict.fromkeys(test for steering in distinct for test in steering.tests))
    if not tests:
        return steerings
    asked = dict(zip(prompts, texts, strict=True))
    answers = [test.accepts(adapter, list(asked), list(asked.values())) for test in tests]
    verdicts = dict(zip(asked, zip(*answers, strict=True), strict=True))
    settled: dict[tuple[int, tuple[bool, ...]], Intervention] = {}
    found = []
    for steering, prompt in zip(steerings, prompts, strict=True):
        if (key := (id(steering), verdicts[prompt])) not in settled:
            settled[key] = steering.admitted(dict(zip(tests, verdicts[prompt], strict=True)))
        found.append(settled[key])
    return found


def rounded(strength: float) -> float:
    """Drop float32 noise, so that 0.25 is one key wherever it came from."""
    return float(f"{strength:.6g}")


def _operation(vec: SteeringVector, mode: Mode, amount: Any, to: Any, limit: Any) -> Operation:
    if not callable(mode):
        check_choice("mode", mode, ("add", "ablate", "clamp", "cap"))
    owners = [("amount", amount, "ablate"), ("to", to, "ablate"), ("limit", limit, "cap")]
    for option, value, owner in owners:
        if value is not None and mode != owner:
            raise InputError(f"This mode takes no {option}. Leave it out, or use mode={owner!r}.")
    if callable(mode):
        return Function(vec, mode)
    if mode == "ablate":
        share = 1.0 if amount is None else check_number("amount", amount)
        return Ablate(vec, share, 0.0 if to is None else _level("to", to))
    if mode == "cap":
        if limit is None:
            raise InputError('Give a limit: Intervention(vec, mode="cap", limit=...).')
        return Cap(vec, _level("limit", limit))
    return Add(vec) if mode == "add" else Clamp(vec)


def _level(name: str, level: Any) -> Level:
    if not hasattr(level, "keys"):
        return check_number(name, level)
    return tuple((check_layer(block), check_number(name, value)) for block, value in level.items())


def _check_levels(edits: Sequence[Edit], by_block: bool) -> None:
    for edit in edits:
        for layer in () if edit.layers == "all" else edit.layers:
            if layer >= 0:  # A negative one is checked once the model's depth is known.
                edit.operation.at(layer)
    if by_block and max(Counter(edit.layers for edit in edits).values()) > 1:
        raise InputError(
            "to= has one level for each block, but several vectors act at a block. Give each "
            "vector an Intervention with its own levels, and add those up."
        )


def _blocks(layers: Any, vec: SteeringVector) -> tuple[int, ...] | Everywhere:
    if isinstance(layers, str) and layers == "all":
        return "all"
    several = isinstance(layers, Iterable) and not isinstance(layers, str)
    listed = layers if several else [vec.layer if layers is None else layers]
    return tuple(dict.fromkeys(map(check_layer, listed)))


def _sites(sites: Any, vec: SteeringVector) -> tuple[Site, ...] | Everywhere:
    if sites == "all":
        return "all"
    listed: Any = [sites or vec.site] if isinstance(sites, str | None) else sites
    return tuple(dict.fromkeys(listed))


def _tokens(positions: Positions | None, operation: Operation) -> Tokens | None:
    if positions is not None:
        return as_tokens(positions)
    return None if operation.spares_first_token else ALL


def _agrees(steering: Intervention, positions: Positions | None) -> bool:
    """Whether `positions`, given beside an intervention, asks for nothing that it does not do."""
    if positions is None:
        return True
    return as_tokens(positions) == ALL and all(edit.tokens for edit in steering.edits)
