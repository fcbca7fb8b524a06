"""`Operation`: named tensors, and a function of them and of some tokens' activations.

    class Stretch(Operation):
        gains: Float[Tensor, " width"]
        mode, sized = "stretch", ("gains",)

        def apply(self, x):
            return x * (1 + self.gains.to(x))

Scaling, storing, comparing and randomising follow from its fields. A field that holds a tensor, a
`SteeringVector` or a tuple of vectors is one of its tensors. Any other field is a setting.
"""

from collections.abc import Callable, Collection, Hashable, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import Any, ClassVar, Protocol, Self, dataclass_transform

import pandas as pd
import torch
from torch import Tensor

from steerlens.data.texts import Text
from steerlens.errors import FileError, InputError
from steerlens.models import Adapter
from steerlens.sites import Component, Place
from steerlens.steering import kernels
from steerlens.steering.kernels import Kernel, Rows
from steerlens.steering.tokens import StoredFunction, function_name
from steerlens.vectors import SteeringVector

_KINDS: dict[str, type["Operation"]] = {}


@dataclass(frozen=True)
class Reference:
    """The level is the mean over the texts' ordinary tokens, or else that `quantile`."""

    texts: tuple[Text, ...]
    quantile: float | None = None
    spans: tuple[tuple[int, ...], ...] | None = None
    """The positions that count in each text, if not all do."""

    def to_dict(self) -> dict[str, Any]:
        """What decides each text's tokens."""
        texts = [
            [str(text), text.prompt, text.chat is not None, text.closing] for text in self.texts
        ]
        return {"texts": texts, "quantile": self.quantile, "spans": self.spans}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        texts = [
            Text(text, prompt, chat={} if templated else None, closing=closing)
            for text, prompt, templated, closing in record["texts"]
        ]
        spans = record["spans"] and tuple(map(tuple, record["spans"]))
        return cls(tuple(texts), record["quantile"], spans)


class MeasuredLevels(pd.Series):
    """A level for each block, with how it was measured. Arithmetic gives a plain Series."""

    _metadata = ["_name", "_reference", "_measured"]  # noqa: RUF012 (pandas' name for attributes)

    def remember(self, reference: Reference, vectors: Mapping[int, SteeringVector]) -> Self:
        """`vectors` has the one that was projected on at each block."""
        self._reference = reference
        self._measured = {block: (vectors[block], level) for block, level in self.items()}
        return self

    def reference_for(self, vec: SteeringVector) -> Reference | None:
        """None if these are another direction's levels, or have been edited."""
        unedited = self.to_dict() == {block: level for block, (_, level) in self._measured.items()}
        own = any(
            other.site == vec.site and other.d_model == vec.d_model and other.cosine(vec) > 0.9999
            for other in {other for other, _ in self._measured.values()}
        )
        return self._reference if unedited and own else None


class Draw(Protocol):
    """What stands in for each thing in one random control."""

    def vector(self, vec: SteeringVector) -> SteeringVector: ...

    def tensor(self, like: Tensor) -> Tensor: ...

    def component(self, part: Component) -> Component: ...


@dataclass_transform(frozen_default=True, eq_default=False)
class Operation:
    mode: ClassVar[str]
    sized: ClassVar[tuple[str, ...]] = ()
    """The tensors that grow with its strength. Without any, it has no size and no sign."""
    removes: ClassVar[bool] = False
    """Whether it takes something away, and so must spare the tokens with massive activations."""
    kernel: ClassVar[type[Kernel]] = kernels.Functions
    """The default calls `apply`. The others do many operations of their kind at once."""

    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)
        if "mode" in vars(cls):
            _KINDS[cls.mode] = cls

    def apply(self, x: Rows) -> Rows:
        raise NotImplementedError

    @property
    def name(self) -> str:
        return self.mode

    @property
    def scales(self) -> bool:
        return bool(self.sized)

    @property
    def signed(self) -> bool:
        """Whether its negative is another edit."""
        return self.scales

    @property
    def settings(self) -> list[str]:
        """What tells it from others of its mode, in words."""
        return []

    @property
    def measurements(self) -> list[str]:
        """Its figures in words, which may differ by rounding between two runs."""
        return []

    @property
    def vectors(self) -> tuple[SteeringVector, ...]:
        return tuple(item for item in self.tensors() if isinstance(item, SteeringVector))

    def tensors(self, names: Collection[str] | None = None) -> list[SteeringVector | Tensor]:
        """What its fields hold, or only the fields with these `names`."""
        chosen = [value for name, value in self.fields.items() if names is None or name in names]
        return [item for value in chosen for item in _tensors_in(value)]

    def changed(self, change: Callable[[Any], Any], names: Collection[str] | None = None) -> Self:
        """With `change` applied to each of its `tensors`."""
        changes = {
            name: tuple(map(change, value)) if isinstance(value, tuple) else change(value)
            for name, value in self.fields.items()
            if _tensors_in(value) and (names is None or name in names)
        }
        return self.replace(**changes)

    def replace(self, **changes: Any) -> Self:
        return replace(self, **changes)  # type: ignore[type-var]

    def randomised(self, draw: Draw) -> Self:
        """The same procedure on random tensors."""
        if not self.tensors():
            raise InputError(
                f"{self.name!r} has no tensor to draw at random, so a control would be the edit "
                "itself. Leave controls out."
            )
        return self.changed(lambda t: draw.tensor(t) if isinstance(t, Tensor) else draw.vector(t))

    def fitted_to(self, adapter: Adapter) -> Self:
        """With all settled that depends on the model, but for what `unmeasured` names."""
        depth = adapter.n_layers
        return self.changed(lambda t: t if isinstance(t, Tensor) else t.counted_from_start(depth))

    def at(self, layer: int) -> Self:
        """What it does at one block."""
        return self

    @property
    def place(self) -> Place | None:
        """Where it must act, if it has no choice."""
        return None

    def unmeasured(self, layers: Collection[int]) -> Reference | None:
        """The texts on which something must be measured before it can act at these blocks."""
        return None

    @property
    def fields(self) -> dict[str, Any]:
        """Those that say what it does. One that is marked `compare=False` is only a note."""
        return {f.name: getattr(self, f.name) for f in fields(self) if f.compare}  # type: ignore[arg-type]

    def to_dict(self) -> dict[str, Any]:
        return {"mode": self.mode} | {name: _stored(value) for name, value in self.fields.items()}

    @staticmethod
    def from_dict(record: Mapping[str, Any]) -> "Operation":
        values = dict(record)
        if (mode := values.pop("mode")) not in _KINDS:
            raise FileError(f"There is no operation {mode!r}. Import the code that defines it.")
        return _KINDS[mode](**{name: _loaded(value) for name, value in values.items()})

    @cached_property
    def _key(self) -> Hashable:
        return type(self), *map(_hashable, self.fields.values())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Operation) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)


def _tensors_in(value: object) -> list[SteeringVector | Tensor]:
    items = value if isinstance(value, tuple) else [value]
    return [item for item in items if isinstance(item, SteeringVector | Tensor)]


def _hashable(value: object) -> Hashable:
    if not isinstance(value, Tensor):
        return value
    if value.requires_grad:  # A live tensor, through which gradients flow, is only ever itself.
        return id(value)
    return value.shape, value.cpu().double().numpy().tobytes()


def _stored(value: Any) -> Any:
    if isinstance(value, SteeringVector | Reference):
        return value.to_dict()
    if isinstance(value, Tensor):
        return {"tensor": value.tolist(), "dtype": str(value.dtype).removeprefix("torch.")}
    if isinstance(value, tuple):
        return list(map(_stored, value))
    return {"function": function_name(value)} if callable(value) else value


def _loaded(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return tuple(map(_loaded, value))
    if not isinstance(value, Mapping):
        return value
    if "tensor" in value:
        return torch.tensor(value["tensor"], dtype=getattr(torch, value["dtype"]), device="cpu")
    if "function" in value:
        return StoredFunction(value["function"])
    return Reference.from_dict(value) if "texts" in value else SteeringVector.from_dict(value)
