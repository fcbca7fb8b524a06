"""The texts on which a level is measured, for whichever direction or part needs one."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import pandas as pd

from steerlens.data.texts import Text
from steerlens.vectors import SteeringVector


@dataclass(frozen=True)
class Reference:
    """The level is the mean over the texts' ordinary tokens, or else that `quantile`."""

    texts: tuple[Text, ...]
    quantile: float | None = None

    def to_dict(self) -> dict[str, Any]:
        """What decides each text's tokens."""
        texts = [
            [str(text), text.prompt, text.chat is not None, text.closing] for text in self.texts
        ]
        return {"texts": texts, "quantile": self.quantile}

    @classmethod
    def from_dict(cls, record: Mapping[str, Any]) -> Self:
        texts = [
            Text(text, prompt, chat={} if templated else None, closing=closing)
            for text, prompt, templated, closing in record["texts"]
        ]
        return cls(tuple(texts), record["quantile"])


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
