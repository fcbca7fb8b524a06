"""`Probe`: a logistic regression on one block's activations, to keep and to apply."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from jaxtyping import Float
from scipy.special import expit

from steerlens.data import Pairs
from steerlens.data.texts import Text, as_texts
from steerlens.documents import read_document, write_document
from steerlens.engine.gates import Gate
from steerlens.engine.reading import pair_readings, readings
from steerlens.files import PathLike
from steerlens.fitting.probing.accuracy import balanced_accuracy, relations_of
from steerlens.models import Model, adapt
from steerlens.stats.intervals import Interval
from steerlens.stats.resampling import Resampler
from steerlens.steering.attachments import standing

VERSION = 1

Probabilities = Float[np.ndarray, " text"]


@dataclass(frozen=True, repr=False)
class Probe(Gate):
    """p(positive) = sigmoid((x − centre) · weights + intercept), with the scaling in `weights`.

    `vector` is the direction of `weights` at the mean difference's norm. It also records the
    model, the place and the tokens that the probe reads.
    """

    @property
    def layer(self) -> int:
        return self.vector.layer

    def predict(self, model: Model, texts: str | Iterable[str]) -> Probabilities:
        """Return each text's probability of being positive, under whatever is attached."""
        adapter, listed = adapt(model), [Text.of(text) for text in as_texts(texts, "text")]
        return expit(self.scores(adapter, readings(adapter, listed, self.pool), standing(adapter)))

    def score(self, model: Model, pairs: Pairs) -> Interval:
        """Return the balanced accuracy on `pairs`, with its 95 % interval."""
        adapter = adapt(model)
        read = pair_readings(adapter, pairs, self.pool)
        related = relations_of(pairs.with_template_groups(), read)
        resampler, labels = Resampler.of(related), related.positive
        hits = (self.scores(adapter, read) > 0) == labels
        return resampler.share_interval(balanced_accuracy(resampler, hits, labels))

    def save(self, path: PathLike) -> None:
        """Write a safetensors file for `load_probe`."""
        write_document(path, "probe", VERSION, self.to_dict())

    def __repr__(self) -> str:
        return f"Probe({self.vector.hook}, model={self.vector.model!r}, pool={self.pool!r})"


def load_probe(path: PathLike) -> Probe:
    """Read what `Probe.save` wrote. No file can run code."""
    return read_document(path, "probe", VERSION, Probe.from_dict)
