"""Everything that a replication measured."""

from dataclasses import dataclass
from functools import cached_property

import pandas as pd

from steerlens.analysis.channels import ChannelsResult
from steerlens.analysis.cosine_law import RetentionResult, among
from steerlens.analysis.lens import LensResult
from steerlens.evaluation import SweepResult
from steerlens.fitting.probing import ProbeResult
from steerlens.replication.design import Design
from steerlens.replication.stages import Choice, support_number
from steerlens.vectors import VectorSet


@dataclass(frozen=True, repr=False, eq=False)
class Findings:
    """`sweep` holds both stages. If nothing steers, `stage_b` is empty and `retention` is None.

    `lenses` maps blocks to their logit lens, and has the last block unless its vector is zero.
    """

    design: Design
    vectors: VectorSet
    sweep: SweepResult
    stage_a: pd.DataFrame
    chosen: list[Choice]
    stage_b: pd.DataFrame
    retention: RetentionResult | None
    probe: ProbeResult
    channels: ChannelsResult
    lenses: dict[int, LensResult]

    @cached_property
    def cosine_law(self) -> RetentionResult | None:
        """`retention` over the study's variants. More supports would change what is fitted."""
        if self.retention is None:
            return None
        numbers = self.retention.table["vector"].map(support_number)
        return among(self.retention, numbers.index[numbers <= self.design.supports].tolist())
