"""What `run` needs from a sweep or an evaluation."""

from collections.abc import Iterator, Sequence
from typing import Protocol

import pandas as pd

from steerlens.engine import Request, Tick
from steerlens.models import Adapter
from steerlens.storage.manifest import Manifest


class Job(Protocol):
    """Some rows to make, in a form that can be sent to a worker."""

    @property
    def requests(self) -> Sequence[Sequence[Request]]:
        """Those behind each row."""
        ...

    def run(self, adapter: Adapter, batch_size: int | None, tick: Tick) -> Iterator[pd.DataFrame]:
        """Yield its rows a batch at a time."""
        ...


class Task(Protocol):
    """What tells a sweep from an evaluation."""

    @property
    def longest(self) -> int:
        """How many tokens a row may have."""
        ...

    def job(self, keys: pd.DataFrame, manifest: Manifest) -> Job: ...

    def agrees(self, stored: pd.DataFrame, again: pd.DataFrame, tolerance: float) -> bool:
        """Whether the same rows, made a second time, came out alike."""
        ...
