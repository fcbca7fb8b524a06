"""The read of an alarm: what it makes of each token of a batch's texts, also while they grow."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from steerlens.engine.batch import Batch, Spots
from steerlens.engine.requests import Indices, Read, Request, Taken, Unedited
from steerlens.steering.alarms import NEVER, Alarm, TokenScores, chosen
from steerlens.steering.tokens import After


class Watch:
    """It reads what arrives at the alarm's place, before any edit there."""

    def __init__(self, alarm: Alarm, batch: Batch, rows: Iterable[int]) -> None:
        self.alarm, self._batch = alarm, batch
        self._texts = {row: batch.requests[row].tokenized(batch.adapter) for row in rows}
        lengths = [len(request.ids) for request in batch.requests]
        self._scores = np.full((len(lengths), max(lengths) + batch.read.new_tokens), np.nan)
        self._chosen = np.zeros(self._scores.shape, bool)
        for row, text in self._texts.items():
            self._chosen[row] = chosen(alarm.tokens, text, self._chosen.shape[1])
        self._hear(batch.spots([range(length) for length in lengths]))

    @property
    def scores(self) -> TokenScores:
        return np.where(self._chosen, self._scores, np.nan)

    def grown(self, rows: Indices, written: np.ndarray) -> None:
        """Hear the token that was just appended to these rows. `written` has all the new ones."""
        self._hear(self._batch.tips(rows))
        if isinstance(self.alarm.tokens, After):
            for row in self._texts.keys() & rows.tolist():
                text = replace(self._texts[row], generated=tuple(written[row].tolist()))
                self._chosen[row] = chosen(self.alarm.tokens, text, self._chosen.shape[1])

    def _hear(self, spots: Spots) -> None:
        x = self._batch.activations(Unedited(self.alarm.vector.place), spots).values()
        self._scores[spots] = self.alarm.scores(x)


def watching(read: Read[Taken], alarms: Iterable[Alarm]) -> Read[Taken]:
    """The same read, of whose batches these alarms can be asked too."""
    watched = [alarm.vector.place for alarm in alarms]
    places = tuple(dict.fromkeys([*read.places, *watched]))
    unedited = tuple(dict.fromkeys([*read.unedited, *watched]))
    return replace(read, places=places, unedited=unedited)


def watches(batch: Batch) -> list[Watch]:
    """One for each alarm that some of the batch's edits wait for."""
    alarms = [request.steering.alarm for request in batch.requests]
    return [
        Watch(alarm, batch, (row for row, own in enumerate(alarms) if own == alarm))
        for alarm in filter(None, dict.fromkeys(alarms))
    ]


def admitted(
    requests: Sequence[Request], heard: Sequence[Watch], rows: Indices
) -> dict[int, Request]:
    """Those of these rows' requests whose alarm has fired, with their edits let in from there."""
    found = {}
    for watch in heard:
        positions = watch.alarm.fired(watch.scores[rows])
        for row, position in np.column_stack([rows, positions])[positions != NEVER].tolist():
            steering = requests[row].steering.admitted({watch.alarm: position})
            found[row] = replace(requests[row], steering=steering)
    return found
