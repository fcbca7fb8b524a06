"""`Probe`: a logistic regression on one block's activations, to keep and to apply."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, cast

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from steerlens.data import Pairs
from steerlens.data.texts import Text, as_texts
from steerlens.data.tokenizing import Ids
from steerlens.documents import read_document, write_document
from steerlens.errors import InputError
from steerlens.files import PathLike
from steerlens.fitting.extraction.activations import pooled_batches
from steerlens.fitting.extraction.reading import Pool, Reading, pair_readings, reading, readings
from steerlens.fitting.probing.accuracy import balanced_accuracy, relations_of
from steerlens.models import Adapter, Model, adapt
from steerlens.stats.intervals import Interval
from steerlens.stats.resampling import Resampler
from steerlens.vectors import SteeringVector
from steerlens.vectors.fitting import fitted

VERSION = 1

Probabilities = Float[np.ndarray, " text"]


@dataclass(frozen=True, repr=False)
class Probe:
    """p(positive) = sigmoid((x − centre) · weights + intercept), with the scaling in `weights`.

    `vector` is the direction of `weights` at the mean difference's norm. It also records the
    model, the place and the tokens that the probe reads.
    """

    vector: SteeringVector
    centre: tuple[float, ...]
    weights: tuple[float, ...]
    intercept: float

    def __post_init__(self) -> None:
        numbers = np.array([*self.centre, *self.weights, self.intercept], float)
        if len(numbers) != 2 * self.vector.d_model + 1 or not np.isfinite(numbers).all():
            raise InputError("A probe needs a finite centre and weight for each coordinate.")

    @property
    def layer(self) -> int:
        return self.vector.layer

    def predict(self, model: Model, texts: str | Iterable[str]) -> Probabilities:
        """Return each text's probability of being positive."""
        adapter, listed = adapt(model), [Text.of(text) for text in as_texts(texts, "text")]
        return self._read(adapter, readings(adapter, listed, self._pool))

    def score(self, model: Model, pairs: Pairs) -> Interval:
        """Return the balanced accuracy on `pairs`, with its 95 % interval."""
        adapter = adapt(model)
        read = pair_readings(adapter, pairs, self._pool)
        related = relations_of(pairs.with_template_groups(), read)
        resampler, labels = Resampler.of(related), related.positive
        hits = (self._read(adapter, read) > 0.5) == labels
        return resampler.share_interval(balanced_accuracy(resampler, hits, labels))

    def accepts(self, adapter: Adapter, prompts: Sequence[Ids]) -> list[bool]:
        """Whether it calls each of these unsteered prompts positive."""
        read = [reading(adapter, "A prompt", ids, 0, self._pool) for ids in prompts]
        return (self._read(adapter, read) > 0.5).tolist()

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `load_probe`."""
        write_document(path, "probe", VERSION, self.to_dict())

    def to_dict(self) -> dict[str, Any]:
        return vars(self) | {"vector": self.vector.to_dict()}

    @classmethod
    def from_dict(cls, data: Mapping[str, Any]) -> Self:
        vector = SteeringVector.from_dict(data["vector"])
        return cls(vector, tuple(data["centre"]), tuple(data["weights"]), data["intercept"])

    def __repr__(self) -> str:
        return f"Probe({self.vector.hook}, model={self.vector.model!r}, pool={self._pool!r})"

    @property
    def _pool(self) -> Pool:
        return cast(Pool, "last" if self.vector.pool is None else self.vector.pool)

    def _read(self, adapter: Adapter, read: Sequence[Reading]) -> Probabilities:
        logits = np.empty(len(read))
        for batch in pooled_batches(adapter, read, [fitted(adapter, self.vector).place], None):
            centred = batch.values[:, 0].double().numpy() - self.centre
            logits[batch.indices] = centred @ self.weights + self.intercept
        return expit(logits)


def load_probe(path: PathLike) -> Probe:
    """Read what `Probe.save` wrote. No file can run code."""
    return read_document(path, "probe", VERSION, Probe.from_dict)
