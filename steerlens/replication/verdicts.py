"""The one rule by which every claim is judged."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from steerlens.stats.intervals import Interval

SUPPORTED, NOT_SUPPORTED, INCONCLUSIVE = "supported", "not supported", "inconclusive"
RULE = (
    "Each check has a range that was fixed in advance. It is supported if our 95 % interval lies "
    "inside the range, not supported if the interval lies wholly outside it, and otherwise "
    "inconclusive. A claim is not supported if any of its checks is not, and supported if all of "
    "them are. The ranges allow about 0.2 around the study's figures, which is two of its "
    "standard errors. Rows without a range give context and are not judged."
)


@dataclass(frozen=True)
class Check:
    """One figure of ours beside the study's. Without an `accepted` range it is only context.

    Attributes:
        label: names it briefly, in its claim's row.
        narrowed_by: what a run needs for a narrower interval.
    """

    measure: str
    study: str
    ours: Interval
    accepted: tuple[float, float] | None = None
    label: str = ""
    narrowed_by: str = "more prompts or samples"

    @property
    def needs(self) -> str | None:
        return self.narrowed_by if self.verdict == INCONCLUSIVE else None

    @property
    def verdict(self) -> str | None:
        if self.accepted is None:
            return None
        low, high = self.accepted
        if low <= self.ours.low and self.ours.high <= high:
            return SUPPORTED
        return NOT_SUPPORTED if self.ours.high < low or self.ours.low > high else INCONCLUSIVE

    @property
    def figure(self) -> str:
        """Our estimate and interval, as text."""
        estimate, low, high = self.ours
        if math.isnan(estimate):
            return "not measurable"
        style = ".2g" if 0 < abs(estimate) < 0.01 or float(estimate).is_integer() else "z.2f"
        bounds = f" ({low:{style}} to {high:{style}})" if low < high else ""
        return f"{estimate:{style}}{bounds}"


def verdict_of(checks: Iterable[Check]) -> str:
    """A claim's verdict, from those of its checks."""
    verdicts = {check.verdict for check in checks} - {None}
    if NOT_SUPPORTED in verdicts:
        return NOT_SUPPORTED
    return SUPPORTED if verdicts == {SUPPORTED} else INCONCLUSIVE
