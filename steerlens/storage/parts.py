"""A run's rows in memory, batch by batch, and their copies in its folder if it has one."""

from collections.abc import Mapping

import numpy as np
import pandas as pd

from steerlens.storage.conditions import KEY
from steerlens.storage.folder import Folder
from steerlens.storage.manifest import Manifest


class Parts:
    """Rows reach memory before the disk, so that a failed write loses none."""

    def __init__(
        self,
        manifest: Manifest,
        folder: Folder | None = None,
        stored: Mapping[str, pd.DataFrame] | None = None,
    ) -> None:
        self._manifest, self._folder = manifest, folder
        self.tables = list((stored or {}).values())
        self._file_names = dict(enumerate(stored or {}))

    def add(self, rows: pd.DataFrame) -> int:
        """Keep a new part, and return its index in `tables`."""
        index = len(self.tables)
        self.tables.append(rows.reset_index(drop=True))
        self._write(index)
        return index

    def update(self, index: int, rows: pd.DataFrame) -> None:
        """Replace a part, if `rows` differ from it."""
        if rows is not self.tables[index] and not rows.equals(self.tables[index]):
            self.tables[index] = rows
            self._write(index)

    def find(self, wanted: pd.DataFrame) -> tuple[list[int], pd.DataFrame]:
        """The indices of the parts that hold any of the `wanted` keys, and the keys in none."""
        if not self.tables:
            return [], wanted
        owners = np.repeat(range(len(self.tables)), [len(rows) for rows in self.tables])
        held = pd.concat(self.tables)[[*KEY]].assign(part=owners)
        matched = wanted.merge(held, how="left")
        indices = sorted(matched["part"].dropna().astype(int).unique().tolist())
        return indices, matched.loc[matched["part"].isna(), [*KEY]]

    def _write(self, index: int) -> None:
        if self._folder is not None:
            self._file_names[index] = self._folder.write_part(
                self._manifest, self.tables[index], replacing=self._file_names.get(index)
            )
