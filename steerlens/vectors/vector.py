"""SteeringVector: exactly what gets added to one block's output, and where it came from."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float, Int
from numpy.typing import ArrayLike, DTypeLike
from torch import Tensor

from steerlens.data import Labelled, Pairs
from steerlens.data.fingerprints import Fingerprint
from steerlens.data.texts import as_texts
from steerlens.drawing import Axes, Canvas, Figure, View
from steerlens.drawing.analyses import coordinates_figure
from steerlens.errors import InputError, check_choice, check_count, check_type, check_version
from steerlens.files import PathLike
from steerlens.sites import DEFAULT_SITE, SITES, Place, Site
from steerlens.vectors import checks, formats, signs
from steerlens.vectors.checks import check_comparable, orthogonal_fields, sum_fields

_ORIGIN = ("method", "concept", "read_at", "pool", "chat", "fingerprint")
_PLACE = ("layer", "site", "model")
_MEASURED_THERE = ("resid_norm", "std")
_SHAPE = ("architecture", "n_heads")
_FIELDS = ("values", *_PLACE, *_SHAPE, *_MEASURED_THERE, "kind", "k", "split_half", *_ORIGIN)


@dataclass(frozen=True, init=False, repr=False)
class SteeringVector:
    """An immutable vector for one `site` of block `layer`; a negative one counts from the end.

    `resid_norm` is that block's typical residual norm and `std` its per-coordinate deviation.
    `model` is the model's name and `architecture` its transformers `model_type`. `split_half` is
    the cosine between vectors from two halves of the data. `read_at` shows the tokens read,
    `pool` and `chat` say how to read others alike, and `fingerprint` recognises the texts.
    `k` follows from `kind` and the values; if given, it is checked against them.
    `n_heads` is how many heads lie side by side in a vector for "z", and None at other sites.
    """

    # Bytes, unlike tensors, cannot be edited in place, and they compare and hash by value.
    _values: bytes
    _std: bytes | None
    _chat: str
    _pool: str
    layer: int
    site: Site
    resid_norm: float | None
    model: str | None
    architecture: str | None
    n_heads: int | None
    method: str | None
    kind: str
    k: int
    concept: str | None
    split_half: float | None
    read_at: str | None
    fingerprint: str | None

    # Makes `np.float32(2) * vec` call __rmul__ instead of building an object array.
    __array_ufunc__ = None

    def __init__(
        self,
        values: Float[Tensor, "d_model"] | ArrayLike,
        layer: int,
        *,
        site: Site = DEFAULT_SITE,
        resid_norm: float | None = None,
        std: Float[Tensor, "d_model"] | ArrayLike | None = None,
        model: str | None = None,
        architecture: str | None = None,
        n_heads: int | None = None,
        method: str | None = None,
        kind: str = "dense",
        k: int | None = None,
        concept: str | None = None,
        split_half: float | None = None,
        read_at: str | None = None,
        pool: str | int | Mapping[str, Any] | None = None,
        chat: Mapping[str, Any] | None = None,
        fingerprint: str | None = None,
    ) -> None:
        check_choice("site", site, SITES)
        tensor = checks.check_coordinates("values", values)
        vars(self).update(
            _values=_freeze(tensor),
            _std=None if std is None else _freeze(checks.check_std(std, len(tensor))),
            _chat=checks.as_json("chat", chat),
            layer=checks.check_layer(layer),
            site=site,
            resid_norm=checks.check_resid_norm(resid_norm),
            model=checks.check_text("model", model),
            architecture=checks.check_text("architecture", architecture),
            n_heads=checks.check_n_heads(n_heads, len(tensor)) if site == "z" else None,
            method=checks.check_text("method", method),
            kind=kind,
            k=checks.count_coordinates(tensor, kind, k),
            concept=checks.check_text("concept", concept),
            split_half=checks.check_split_half(split_half),
            read_at=checks.check_text("read_at", read_at),
            _pool=checks.pool_as_json(pool),
            fingerprint=checks.check_text("fingerprint", fingerprint),
        )

    @property
    def values(self) -> Float[Tensor, "d_model"]:
        """A fresh float32 CPU copy of what gets added."""
        return _thaw(self._values)

    @property
    def std(self) -> Float[Tensor, "d_model"] | None:
        """A fresh copy of the residual's per-coordinate standard deviation, if it is known."""
        return None if self._std is None else _thaw(self._std)

    @property
    def chat(self) -> dict[str, Any] | None:
        """The options of `chat_pairs` with which its texts were templated, if they were."""
        return json.loads(self._chat)

    @property
    def pool(self) -> str | int | dict[str, Any] | None:
        """Which tokens were read: `extract`'s `pool`, or a fresh copy of a stored token choice."""
        return json.loads(self._pool)

    @property
    def d_model(self) -> int:
        """The width."""
        return len(self._values) // torch.float32.itemsize

    @property
    def place(self) -> Place:
        return Place(self.layer, self.site)

    @property
    def hook(self) -> str:
        """The name of the TransformerLens hook at which the vector is added."""
        if self.layer < 0:
            raise InputError(
                f"Layer {self.layer} has no hook name until the model's depth is known. "
                "Use VectorSet([vec], model.cfg.n_layers)[vec.layer].hook."
            )
        return self.place.hook

    @property
    def norm(self) -> float:
        """The Euclidean norm."""
        return float(self.values.double().norm())  # Float32 could overflow or underflow.

    @property
    def unit(self) -> Float[Tensor, "d_model"]:
        """The direction, as a float32 tensor of norm 1."""
        self._check_direction()
        return (self.values.double() / self.norm).float()

    @property
    def strength(self) -> float:
        """The norm divided by the block's residual norm."""
        if self.resid_norm is None:
            raise InputError(
                f"The vector for block {self.layer} has no strength, because the block's "
                "residual norm is unknown. Measure it with vec = steerlens.calibrate(model, vec)."
            )
        return self.norm / self.resid_norm

    @property
    def bits(self) -> int:
        """The size of a one-bit vector: ⌈log₂ C(d_model, k)⌉ + k signs + 32 for the scale."""
        return signs.bits(self.values[None])

    def replace(self, **fields: Any) -> "SteeringVector":
        """A copy with only these constructor arguments changed, except that `k` is recounted.

        `resid_norm` and `std` belong to one place in one model, so a vector that is moved loses
        them, and has no strength until it is calibrated.
        """
        _check_names(fields)
        current = {name: getattr(self, name) for name in _FIELDS if name != "k"}
        known = [name for name in _PLACE if name in fields and current[name] is not None]
        if any(fields[name] != current[name] for name in known):
            current.update(dict.fromkeys(_MEASURED_THERE))
        return SteeringVector(**current | fields)

    def having_seen(self, texts: Pairs | Labelled | Iterable[str]) -> "SteeringVector":
        """A copy whose `fingerprint` has these texts too, so that they never count as held out."""
        listed = texts.texts if isinstance(texts, Pairs | Labelled) else as_texts(texts, "text")
        added = Fingerprint.of(listed)
        return self.replace(fingerprint=(Fingerprint.parse(self.fingerprint) | added).stored())

    def counted_from_start(self, n_layers: int) -> "SteeringVector":
        """The same vector, with a negative block resolved for a model of this depth."""
        if self.layer >= 0:
            return self
        return self.replace(layer=self.layer + n_layers, resid_norm=self.resid_norm, std=self.std)

    def top_k(self, k: int) -> "SteeringVector":
        """Keep the k largest coordinates, at the same norm. Ties go to the lower index."""
        return self._keeping(k, self.values, self._by_magnitude(), "top_k")

    def one_bit(self, k: int | None = None) -> "SteeringVector":
        """Keep only the signs of the k largest coordinates (default: all), at the same norm."""
        count = int(self.values.count_nonzero()) if k is None else k
        return self._keeping(count, self.values.sign(), self._by_magnitude(), "one_bit")

    def random_k(self, k: int, seed: int = 0) -> "SteeringVector":
        """Keep k non-zero coordinates at random, at the same norm. A larger k extends the set."""
        # The CPU generator reads only the low 32 bits, so larger seeds would repeat smaller ones.
        generator = torch.Generator().manual_seed(check_count("seed", seed, 0, 2**32 - 1))
        order = torch.randperm(self.d_model, generator=generator, device="cpu")
        return self._keeping(k, self.values, order[self.values[order] != 0], "random_k")

    def _by_magnitude(self) -> Int[Tensor, "d_model"]:
        return self.values.abs().argsort(descending=True, stable=True)

    def _keeping(self, k: int, values: Tensor, order: Tensor, kind: str) -> "SteeringVector":
        """`values` at the first k indices of `order`, at this vector's norm."""
        self._check_direction()
        if check_count("k", k, 1, self.d_model) > (available := int(values.count_nonzero())):
            raise InputError(
                f"k is {k}, but the vector has only {available} non-zero coordinates. "
                "Lower k, or start from the dense vector."
            )
        kept = torch.zeros_like(values, dtype=torch.float64)
        kept[order[:k]] = values[order[:k]].double()
        return self.replace(values=kept * (self.norm / float(kept.norm())), kind=kind)

    def at_heads(self, heads: int | Iterable[int]) -> "SteeringVector":
        """A vector for "z" with every other head at zero. These heads keep their values."""
        if self.site != "z":
            raise InputError(
                f"A vector for {self.site} has no heads. Use "
                'steerlens.extract(model, pairs, site="z").'
            )
        if self.n_heads is None:
            raise InputError(
                "This vector does not record how many heads it has. Use "
                "steerlens.calibrate(model, vec), or vec.replace(n_heads=model.cfg.n_heads)."
            )
        listed = heads.tolist() if isinstance(heads, Tensor) else heads
        listed = listed if isinstance(listed, Iterable) else [listed]
        if not (chosen := [check_count("A head", head, 0, self.n_heads - 1) for head in listed]):
            raise InputError("There are no heads to keep. Give at least one.")
        is_kept = np.isin(range(self.n_heads), chosen).repeat(self.d_model // self.n_heads)
        values = self.values.numpy() * is_kept
        kind = "mixed" if self.kind in checks.FULL_WIDTH_KINDS else self.kind
        return self.replace(values=values, kind=kind, split_half=None)

    def with_strength(self, strength: float) -> "SteeringVector":
        """Rescale to a norm of |strength| × `resid_norm`. A negative strength flips the sign."""
        return self * factor_for([self], strength)

    def without(self, *others: "SteeringVector") -> "SteeringVector":
        """The part that is orthogonal to all the others, which may be from any block."""
        if not others or not all(isinstance(other, SteeringVector) for other in others):
            raise InputError("without takes one or more SteeringVectors, as in vec.without(a, b).")
        return self.replace(**orthogonal_fields(self, others))

    def _check_direction(self) -> None:
        if self.norm == 0:
            raise InputError(
                f"The vector for block {self.layer} is all zeros, so it has no direction. "
                "Check that the positive and negative texts differ, or use another block."
            )

    def cosine(self, other: "SteeringVector") -> float:
        """The cosine with a vector of the same width, from any block."""
        check_type(other, SteeringVector, "Wrap a tensor as SteeringVector(values, layer).")
        check_comparable([self, other], "compare")
        if not (norms := self.norm * other.norm):
            raise InputError("An all-zero vector has no cosine. Compare two non-zero vectors.")
        return max(-1.0, min(1.0, float(self.values.double() @ other.values.double()) / norms))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.values.numpy(), dtype)

    def __mul__(self, factor: float) -> "SteeringVector":
        if not checks.is_number(factor):
            return NotImplemented
        return self.replace(values=self.values.double() * checks.check_number("A factor", factor))

    __rmul__ = __mul__

    def __truediv__(self, divisor: float) -> "SteeringVector":
        if not checks.is_number(divisor):
            return NotImplemented
        if checks.check_number("A divisor", divisor) == 0:
            raise InputError("Cannot divide a vector by 0. Use a non-zero divisor.")
        return self.replace(values=self.values.double() / float(divisor))

    def __neg__(self) -> "SteeringVector":
        return self * -1

    def __add__(self, other: "SteeringVector") -> "SteeringVector":
        if not isinstance(other, SteeringVector):
            return NotImplemented
        return SteeringVector(**sum_fields(self, other))

    def __radd__(self, other: int) -> "SteeringVector":
        # sum() starts from 0.
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def __sub__(self, other: "SteeringVector") -> "SteeringVector":
        return self + -other if isinstance(other, SteeringVector) else NotImplemented

    def to_text(self) -> str:
        """The block, width, scale and signed indices of a one-bit vector, for pasting."""
        return signs.to_text(self.values, self.place)

    @classmethod
    def from_text(cls, text: str) -> "SteeringVector":
        """Read `to_text`'s form back, exactly. Line breaks and typeset minus signs are fine."""
        values, place = signs.from_text(text)
        return cls(values, place.layer, site=place.site, kind="one_bit")

    def to_dict(self) -> dict[str, Any]:
        """Every field, exactly, in types that JSON can hold."""
        fields = {name: getattr(self, name) for name in _FIELDS}
        plain = {name: v.tolist() if isinstance(v, Tensor) else v for name, v in fields.items()}
        return {"version": formats.VERSION, **plain}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> "SteeringVector":
        """The vector that `to_dict` described."""
        if not isinstance(data, Mapping) or not {"version", "values", "layer"} <= data.keys():
            raise InputError("from_dict needs to_dict's result, with version, values and layer.")
        fields = dict(data)
        check_version("The vector", fields.pop("version"), formats.VERSION)
        _check_names(fields)
        return cls(**fields)

    def save(self, path: PathLike, *, drop_block_0: bool = False) -> None:
        """Write safetensors, or a GGUF control vector if `path` ends in .gguf, atomically."""
        formats.write(path, formats.Contents([self.to_dict()]), drop_block_0)

    def plot(self, *, ax: Axes | None = None, caption: bool = True) -> Figure:
        """Draw the coordinates, with the largest ones numbered."""
        title = f"{summarise([self])}, {self.kind}, k = {self.k}"
        return coordinates_figure(pd.Series(self.values.numpy()), Canvas(ax, caption, title))

    def _repr_html_(self) -> str:
        values, largest = self.values, self._by_magnitude()[:12].tolist()
        listed = ", ".join(f"{index} ({values[index]:+.3g})" for index in largest if values[index])
        return vectors_view([self], f"Largest coordinates: {listed or 'none'}.").html()

    def __repr__(self) -> str:
        facts = {name: getattr(self, name) for name in ("layer", "site", "kind", "k", "d_model")}
        facts["norm"] = float(f"{self.norm:.4g}")
        facts["strength"] = self.resid_norm and float(f"{self.strength:.3g}")
        facts |= {"model": self.model, "concept": self.concept}
        shown = (f"{n}={fact!r}" for n, fact in facts.items() if fact not in (None, DEFAULT_SITE))
        return f"SteeringVector({', '.join(shown)})"


def vectors_table(vectors: Iterable[SteeringVector]) -> pd.DataFrame:
    names = ["layer", "kind", "k", "norm", "resid_norm", "split_half"]
    table = pd.DataFrame([[getattr(vec, name) for name in names] for vec in vectors], columns=names)
    table = table.astype({"resid_norm": float, "split_half": float})
    table.insert(5, "strength", table["norm"] / table["resid_norm"])
    return table


def vectors_view(vectors: list[SteeringVector], note: str = "") -> View:
    facts = [f"Steering for {summarise(vectors)}, of width {vectors[0].d_model}."]
    for name in ("architecture", "method", "read_at"):
        if known := dict.fromkeys(filter(None, (getattr(vec, name) for vec in vectors))):
            facts.append(f"{name.capitalize().replace('_', ' ')}: {'; '.join(known)}.")
    return View(" ".join(facts), vectors_table(vectors), "vectors", note, most=len(vectors))


def factor_for(vectors: Iterable[SteeringVector], strength: float) -> float:
    """The factor that gives the strongest of `vectors` this strength."""
    strongest = max(vectors, key=lambda vec: vec.strength)
    strongest._check_direction()
    return checks.check_number("strength", strength) / strongest.strength


def summarise(vectors: list[SteeringVector]) -> str:
    """The concept and model that the vectors share, if any, and their blocks."""
    labels = ({getattr(vector, name) for vector in vectors} for name in ("concept", "model"))
    shared = [label.pop() for label in labels if len(label) == 1]
    sites = {vec.site for vec in vectors} - {DEFAULT_SITE}
    return ", ".join([*filter(None, shared), describe_blocks([v.layer for v in vectors]), *sites])


def describe_blocks(blocks: list[int]) -> str:
    """Sorted block numbers in words: "block 9", "blocks 3, 9" or "blocks 0 to 11"."""
    if len(blocks) > 2 and blocks[-1] - blocks[0] == len(blocks) - 1:
        return f"blocks {blocks[0]} to {blocks[-1]}"
    noun = "blocks" if len(blocks) > 1 else "block"
    return f"{noun} {', '.join(map(str, blocks))}"


def _check_names(fields: Mapping[str, Any]) -> None:
    if unknown := [name for name in fields if name not in _FIELDS]:
        raise InputError(
            f"A vector has no field {unknown[0]!r}. Its fields are {', '.join(_FIELDS)}."
        )


def _freeze(tensor: Float[Tensor, "d_model"]) -> bytes:
    # Adding zero turns -0.0 into 0.0, so that equal vectors have equal bytes.
    return (tensor + 0.0).numpy().astype("<f4").tobytes()


def _thaw(data: bytes) -> Float[Tensor, "d_model"]:
    return torch.from_numpy(np.frombuffer(data, "<f4").astype(np.float32))
