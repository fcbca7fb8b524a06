"""`Intervention`: everything that is done to the model in one condition."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import groupby
from typing import Any, Literal, Self

from steerlens.data.tokenizing import Ids
from steerlens.documents import write_document
from steerlens.errors import InputError
from steerlens.files import PathLike
from steerlens.models import Adapter
from steerlens.sites import Place, Site
from steerlens.steering import tokens as choice
from steerlens.steering.alarms import NEVER, Alarm
from steerlens.steering.edit import Edit, PromptTest
from steerlens.steering.operation import Draw, Operation
from steerlens.steering.operations import Ablate, Add, Function, Mode
from steerlens.steering.options import EditOptions, Levels
from steerlens.steering.tokens import ALL, After, PerText, Positions, Tokenized, Tokens
from steerlens.vectors import SteeringVector, VectorSet
from steerlens.vectors.checks import check_number, is_number
from steerlens.vectors.fitting import Vectors, as_items, as_vectors
from steerlens.vectors.vector import describe_blocks, factor_for

VERSION = 3


@dataclass(frozen=True, init=False, repr=False)
class Intervention:
    """Immutable edits, applied in order. `a + b` does both.

    Neighbouring ablations remove their whole span. `*`, `-` and `with_strength` scale every edit
    that has a size, and keep their proportions. Ablating and capping have no size.

    Args:
        vectors: One vector, a list, or a `VectorSet`. Each acts at its own block and site.
        layers: Act at each of these blocks instead. "all" is every block.
        sites: Act at each of these sites instead. "all" is every point of the residual stream.
        mode: "add", "ablate", "clamp", "cap", or `f(resid, values)`, which gives the new residual.
        positions: "all", "prompt", "response", indices, a slice, a boolean mask, or `Tokens`. By
            default every token, but ablating, clamping and capping spare massive ones.
        keep_norm: Rescale each edited token to the norm that it had.
        amount: For "ablate", the share to remove.
        to: For "ablate", the projection to leave: each direction's own mean on some texts, one
            number, or one for each block.
        limit: For "cap", the largest projection to allow, in the same forms.
        quantile: With `limit=texts`, the share of their tokens that lies below the limit.
        when: With a probe, steer only the texts whose unsteered prompt it calls positive. With a
            monitor, steer each text from the token at which it fires.
    """

    edits: tuple[Edit, ...]
    band: bool
    """Whether a strength goes to each block by itself, as for the set that `extract` returns."""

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
        to: Levels | None = None,
        limit: Levels | None = None,
        quantile: float | None = None,
        when: Any = None,
    ) -> None:
        options = EditOptions(
            layers, sites, mode, positions, keep_norm, amount, to, limit, quantile, when
        )
        edits = options.edits(as_vectors(vectors))
        is_band = isinstance(vectors, VectorSet) and not vectors.joint
        vars(self).update(vars(self.of(edits, is_band)))

    @classmethod
    def of(cls, edits: Iterable[Edit], band: bool = False) -> Self:
        made, listed = object.__new__(cls), tuple(edits)
        sized = {edit.operation for edit in listed if edit.operation.sized} if band else ()
        vars(made).update(edits=listed, band=len(sized) > 1)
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
        """Each distinct `when=` that tests a prompt."""
        whens = dict.fromkeys(edit.when for edit in self.edits)
        return [when for when in whens if when and not isinstance(when, Alarm)]

    @cached_property
    def alarm(self) -> Alarm | None:
        """The monitor that some of its edits wait for."""
        alarms = {edit.when for edit in self.edits if isinstance(edit.when, Alarm)}
        if len(alarms) > 1:
            raise InputError("Only one monitor can steer at a time. Give each when= the same one.")
        return next(iter(alarms), None)

    @property
    def fired(self) -> bool:
        """Whether a `when=` has let some edit act on the text that it is for."""
        return any(edit.start is not None for edit in self.edits)

    @property
    def functions(self) -> list[str]:
        """The names of the user's functions that it calls, which no file can hold."""
        parts: list[object] = []
        for edit in self.edits:
            choices = edit.tokens.choices if isinstance(edit.tokens, PerText) else [edit.tokens]
            parts += [edit.operation, *choices]
        return [
            choice.function_name(part.function)
            for part in parts
            if isinstance(part, Function | choice.Where)
        ]

    @cached_property
    def counts_only(self) -> bool:
        """Whether the lengths of a text and its prompt decide which tokens are edited."""
        return all((edit.tokens or ALL).counts_only for edit in self.edits)

    @cached_property
    def triggers(self) -> list[After]:
        """The choices of tokens that may change as the model writes."""
        return list({edit.tokens for edit in self.edits if isinstance(edit.tokens, After)})

    @property
    def needs_prompt(self) -> bool:
        """Whether it sets a prompt apart from its response."""
        choices = [*(edit.tokens for edit in self.edits), self.alarm and self.alarm.tokens]
        return any(
            isinstance(c, choice.Part | choice.New | choice.Before | choice.Answer) and c != ALL
            for c in choices
        )

    @property
    def scales(self) -> bool:
        """Whether it has a size, and so a strength."""
        return any(edit.operation.scales for edit in self.edits)

    @property
    def signed(self) -> bool:
        """Whether its negative differs from it. A mode function is tried when it is fitted."""
        return any(edit.operation.signed for edit in self.edits)

    @property
    def strength(self) -> float | None:
        """The strength that all its sized vectors share, if they do."""
        known = {None if vec.resid_norm is None else rounded(vec.strength) for vec in self._sized}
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
        """Rescale until the strongest vector is this fraction of its block's norm. Negative flips.

        In a `band`, every vector gets the strength.
        """
        check_number("strength", strength)
        if self.band:
            return self.scaled(lambda vec: vec.with_strength(strength))
        if self.scales and not self._sized:
            raise InputError(
                f"{self.description!r} has no vector to give a strength. Use * instead."
            )
        return self.scaled(lambda tensor: tensor * factor_for(self._sized, strength))

    def with_amount(self, amount: float) -> Self:
        """The same, with every ablation removing this share."""
        if "ablate" not in self.modes:
            raise InputError('Only mode="ablate" has an amount. Give the others a strength.')
        share = check_number("amount", amount)
        return self._changed(lambda op: op.replace(amount=share) if isinstance(op, Ablate) else op)

    def randomised(self, draw: Draw) -> Self:
        """A control: the same procedure with random directions or parts, yet to be fitted."""
        return self.of((edit.randomised(draw) for edit in self.edits), self.band)

    def fitted_to(self, adapter: Adapter) -> Self:
        """With its blocks, sites and tokens settled, or an error if it does not suit the model."""
        return self.of((each for edit in self.edits for each in edit.fitted_to(adapter)), self.band)

    def tied_to(self, texts: Sequence[str]) -> Self:
        """With a note of the texts that any choice of tokens for each text is meant for."""
        return self._with_tokens(lambda tokens: choice.tied_to(tokens, texts))

    def for_each(self, count: int) -> list[Self]:
        """What is done to each of `count` texts, which differs if each has its own tokens."""
        if not any(isinstance(edit.tokens, PerText) for edit in self.edits):
            return [self] * count
        return [
            self._with_tokens(lambda tokens, n=n: choice.for_each(tokens, count)[n])  # type: ignore[misc]
            for n in range(count)
        ]

    def on_any_text(self) -> Self:
        """For neutral text, where the response stands in for tokens that are found by content."""
        return self._with_tokens(lambda tokens: tokens if tokens.counts_only else choice.RESPONSE)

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

    def admitted(self, starts: Mapping[Any, int]) -> Self:
        """For one text. Each of these `when=` lets its edits act from a position, or `NEVER`."""
        return self.of(
            replace(edit, when=None, start=starts[edit.when]) if edit.when in starts else edit
            for edit in self.edits
            if starts.get(edit.when) != NEVER
        )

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
        return {"edits": [edit.to_dict() for edit in self.edits], "band": self.band}

    def __add__(self, other: Intervention) -> Self:
        if not isinstance(other, Intervention):
            return NotImplemented
        sized = [part for part in (self, other) if part.scales]
        return self.of(self.edits + other.edits, len(sized) == 1 and sized[0].band)

    def __radd__(self, other: int) -> Self:  # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: Intervention) -> Self:
        return self + -other if isinstance(other, Intervention) else NotImplemented

    def __mul__(self, factor: float) -> Self:
        return self.scaled(lambda vec: vec * factor) if is_number(factor) else NotImplemented

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> Self:
        return self.scaled(lambda vec: vec / divisor) if is_number(divisor) else NotImplemented

    def __neg__(self) -> Self:
        return self * -1

    def __repr__(self) -> str:
        if len(self.edits) == 1:
            return f"Intervention({self.edits[0]})"
        return "Intervention(\n" + "".join(f"  {edit}\n" for edit in self.edits) + ")"

    @property
    def _sized(self) -> list[SteeringVector]:
        operations = [edit.operation for edit in self.edits if edit.operation.scales]
        tensors = [item for operation in operations for item in operation.tensors(operation.sized)]
        return [item for item in tensors if isinstance(item, SteeringVector)]

    def scaled(self, change: Callable[[Any], Any]) -> Self:
        """With `change` applied to every tensor that has a size."""
        if not self.scales:
            raise InputError(
                f"{self.description!r} has no size, so it cannot be scaled, negated or given a "
                "strength. To ablate in part, use amount=; to cap harder, lower the limit."
            )
        return self._changed(lambda op: op.changed(change, op.sized) if op.scales else op)

    def _changed(self, change: Callable[[Operation], Operation]) -> Self:
        return self.of((replace(e, operation=change(e.operation)) for e in self.edits), self.band)

    def _with_tokens(self, change: Callable[[Tokens], Tokens]) -> Self:
        edits = (replace(edit, tokens=edit.tokens and change(edit.tokens)) for edit in self.edits)
        return self.of(edits, self.band)


Steering = Intervention | Vectors | Sequence[Intervention | SteeringVector]
UNSTEERED = Intervention.of([])


def as_intervention(
    steering: Steering,
    strength: float | None = None,
    positions: Positions | None = None,
    mode: Mode = "add",
) -> Intervention:
    """Expand the short form: plain vectors, with `positions` and `mode` beside them."""
    whole = UNSTEERED
    items: list[Any] = [steering] if isinstance(steering, VectorSet) else as_items(steering)
    for item in items:
        if not isinstance(item, Intervention):
            item = Intervention(
                item if isinstance(item, VectorSet) else [item], mode=mode, positions=positions
            )
        elif mode != "add" or not _agrees(item, positions):
            raise InputError(
                "An Intervention has its own mode and positions. Give them to Intervention(...), "
                "and leave them out here."
            )
        whole += item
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
            starts = [0 if accepted else NEVER for accepted in verdicts[prompt]]
            settled[key] = steering.admitted(dict(zip(tests, starts, strict=True)))
        found.append(settled[key])
    return found


def rounded(strength: float) -> float:
    """Drop float32 noise, so that 0.25 is one key wherever it came from."""
    return float(f"{strength:.6g}")


def _agrees(steering: Intervention, positions: Positions | None) -> bool:
    """Whether `positions`, given beside an intervention, asks for nothing that it does not do."""
    if positions is None:
        return True
    return choice.as_tokens(positions) == ALL and all(edit.tokens for edit in steering.edits)
