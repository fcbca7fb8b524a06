"""The study's seven claims, the checks that test each one, and the rule that judges them."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd

from steerlens.analysis.channels import ChannelsResult
from steerlens.analysis.cosines import RetentionResult, among
from steerlens.analysis.lens import LensResult
from steerlens.evaluation import SweepResult
from steerlens.fitting.probing.fitted import ProbeResult
from steerlens.replication.stages import CLAIMED_KS, Choice, Design, scaled_k, support_number
from steerlens.stats.intervals import UNKNOWN, Interval, greatest, least
from steerlens.vectors import VectorSet

SUPPORTED, NOT_SUPPORTED, INCONCLUSIVE = "supported", "not supported", "inconclusive"
RULE = (
    "Each check has a range that was fixed in advance. It is supported if our 95 % interval lies "
    "inside the range, not supported if the interval lies wholly outside it, and otherwise "
    "inconclusive. A claim is not supported if any of its checks is not, and supported if all of "
    "them are. The ranges allow about 0.2 around the study's figures, which is two of its "
    "standard errors. Rows without a range give context and are not judged."
)
_MATCH = 0.2
_ALL_SIGNS = "0.93 at block 9, 0.71 at 11"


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


def judge(found: Findings) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a table with a row per claim, and one with a row per check."""
    claims, rows = [], []
    for number, (statement, test) in enumerate(_CLAIMS.items(), 1):
        checks = test(found)
        judged, verdict = [check for check in checks if check.accepted], verdict_of(checks)
        wanting = "; ".join(f"{check.label}: {check.needs}" for check in judged if check.needs)
        study = "; ".join(f"{check.label}: {check.study}" for check in judged)
        ours = "; ".join(f"{check.label}: {check.figure}" for check in judged)
        needs = wanting if verdict == INCONCLUSIVE else None
        claims.append((number, statement, study, ours, verdict, needs))
        rows += [{"claim": number} | columns for columns in map(_columns, checks)]
    scorer = found.sweep.scorers[0]
    checked = pd.DataFrame(rows).assign(scorer=scorer)
    names = ["claim", "statement", "study", "ours", "verdict", "needs"]
    return pd.DataFrame(claims, columns=names).assign(scorer=scorer), checked


def _columns(check: Check) -> dict[str, object]:
    low, high = check.accepted or (math.nan, math.nan)
    return (
        {"measure": check.measure, "label": check.label, "study": check.study, "ours": check.figure}
        | check.ours._asdict()
        | {"accepted_low": low, "accepted_high": high, "verdict": check.verdict}
        | {"needs": check.needs}
    )


def _sparsity(found: Findings) -> list[Check]:
    def kept(study_k: int, study: str, accepted: tuple[float, float]) -> Check:
        k = scaled_k(study_k, found.vectors[0].d_model)
        rows = [row for (_, size), row in _rows(found.retention, "top_k") if size == k]
        measure = f"share of the effect that the top {k} keep"
        return Check(measure, study, _mean(found.retention, rows), accepted, f"top {k}")

    many, few = CLAIMED_KS
    return [kept(many, "0.54–0.72", (0.34, 0.92)), kept(few, "0.29–0.47", (0.09, 0.67))]


def _one_bit(found: Findings) -> list[Check]:
    law = found.retention
    top, signs = dict(_rows(law, "top_k")), dict(_rows(law, "one_bit"))
    # At k = 1 the two are the same vector, which would flatter the match.
    both = [key for key in top if key in signs and key[1] > 1]
    compared = [signs[key] for key in both], [top[key] for key in both]
    gaps = [_mean(law, [signs[key]], [top[key]]) for key in both]
    apart = _exact(sum(gap.low > _MATCH or gap.high < -_MATCH for gap in gaps)) if gaps else UNKNOWN
    of_all = "one-bit share minus top-k share, mean over k"
    of_each = f"variants whose own gap is clearly beyond ±{_MATCH}"
    checks = [
        Check(of_all, "about 0", _mean(law, *compared), (-_MATCH, _MATCH), "mean gap"),
        Check(of_each, "0", apart, (0, 0), "clear gaps"),
    ]
    return checks + [
        Check(f"share that all signs keep at block {key[0]}", _ALL_SIGNS, _mean(law, [row]))
        for key, row in signs.items()
        if key not in top
    ]


def _cosine_law(found: Findings) -> list[Check]:
    law = found.cosine_law
    r, slope = (law.r, law.slope) if law else (UNKNOWN, UNKNOWN)
    return [
        Check("r of retained share with cosine", "0.90", r, (0.7, 1), "r"),
        Check("slope through the origin", "0.92", slope, (0.7, 1.2), "slope"),
    ]


def _random_supports(found: Findings) -> list[Check]:
    law, ratio = found.retention, UNKNOWN
    top, random = dict(_rows(law, "top_k")), _rows(law, "random_k")
    supports, twins = [row for _, row in random], [top[key] for key, _ in random]
    if law and _mean(law, twins).excludes_zero:
        ratio = law.ratio_of_draws(supports, twins)
    measure = "random supports' effect ÷ top-k's, over all k"
    return [Check(measure, "about 0.5", ratio, (0.3, 0.7), "ratio", "more prompts or supports")]


def _rogue_channels(found: Findings) -> list[Check]:
    layers = found.channels.summary()["layer"].tolist()
    upper = layers[len(layers) // 2 :]
    both, within = (found.channels.mean_rho(name, upper) for name in ("rho", "rho_within"))
    of_both = f"rho of |value| with the deviation, mean of blocks {upper[0]}–{upper[-1]}"
    of_within = "the same with the within-class deviation"
    return [
        Check(of_both, "0.40–0.56", both, (0.2, 1), "rho", "more pairs"),
        Check(of_within, "not measured", within, (0.2, 1), "within class", "more pairs"),
    ]


def _readability(found: Findings) -> list[Check]:
    table = found.probe.table
    first = len(table) // 2
    early, late = table[:first], table[first:]

    def accuracy(rows: pd.DataFrame, extreme: Callable[[list[Interval]], Interval]) -> Interval:
        if rows.empty or found.probe.tokens_differ:
            return UNKNOWN
        return extreme([Interval.of(row, "accuracy") for _, row in rows.iterrows()])

    def contrast(rows: pd.DataFrame) -> Interval:
        largest = rows.nlargest(1, "contrast")
        return UNKNOWN if rows.empty else Interval.of(largest.iloc[0], "contrast")

    lowest = f"lowest accuracy from block {first} on"
    highest = f"highest accuracy before block {first}"
    return [
        Check(lowest, "readable", accuracy(late, least), (0.8, 1), "late", "more pairs"),
        Check(highest, "unreadable", accuracy(early, greatest), (0, 0.7), "early", "more pairs"),
        Check(f"largest contrast after block 0, before {first}", "< 0.006", contrast(early[1:])),
        Check(f"contrast at block {first}", "0.34", contrast(late[:1])),
    ]


def _logit_bias(found: Findings) -> list[Check]:
    last, gap = max(found.vectors), UNKNOWN
    if lens := found.lenses.get(last):
        # In half precision, rounding alone can pass the limit, which is no evidence either way.
        gap = Interval(lens.max_error, max(0, lens.max_error - lens.rounding), lens.max_error)
    measure = f"largest gap from a fixed bias at block {last}"
    return [Check(measure, "0", gap, (0, 1e-3), "gap", "float32")] + [
        Check(f"the same at block {layer}", "not measured", _exact(other.max_error))
        for layer, other in found.lenses.items()
        if layer != last
    ]


def _rows(law: RetentionResult | None, kind: str) -> list[tuple[tuple[int, int], int]]:
    """((block, k), row number) for each variant of this kind that has a retained share."""
    if law is None:
        return []
    rows = law.table[(law.table["kind"] == kind) & law.table["retained"].notna()]
    return [((row.layer, row.k), row.Index) for row in rows.itertuples()]


def _mean(law: RetentionResult | None, rows: list[int], minus: list[int] | None = None) -> Interval:
    """The mean retained share of these rows, less that of as many others."""
    if law is None or not rows:
        return UNKNOWN
    columns = rows + (minus or [])
    weights = np.repeat([1, -1], [len(rows), len(columns) - len(rows)]) / len(rows)
    return law.estimate(lambda shares: shares[:, columns] @ weights)


def _exact(value: float) -> Interval:
    return Interval(value, value, value)


_CLAIMS: dict[str, Callable[[Findings], list[Check]]] = {
    "96 of 768 coordinates keep 54–72 % of the effect, and 12 keep 29–47 %.": _sparsity,
    "One-bit vectors match top-k at every k short of the full width.": _one_bit,
    "The retained effect is about the cosine with the dense vector.": _cosine_law,
    "Random supports keep about half as much as top-k.": _random_supports,
    "The strongest coordinates are the high-variance channels.": _rogue_channels,
    "The concept is linearly readable only from the middle block (6 of 12) on.": _readability,
    "Steering at the last block equals a fixed logit bias.": _logit_bias,
}
