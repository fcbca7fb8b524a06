"""`rogue_channels`: whether a vector's largest coordinates are the high-variance channels."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, get_args

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import stats

from steerlens.data import Pairs, check_pairs
from steerlens.data.relations import Flags
from steerlens.drawing import Axes, Canvas, Figure, Shown, View
from steerlens.drawing.analyses import channels_figure, energy_figure
from steerlens.engine.pooling import Layers
from steerlens.engine.reading import Pool
from steerlens.errors import InputError, check_choice, check_count
from steerlens.fitting.extraction import LabelledActivations, labelled_activations
from steerlens.fitting.probing.validation import relations_of
from steerlens.models import Model
from steerlens.stats.intervals import Interval, Replicates, Resampler

ChannelsView = Literal["channels", "energy"]
PerChannel = Float[np.ndarray, "replicate d_model"]


@dataclass(frozen=True, repr=False, eq=False)
class ChannelsResult(Shown):
    """`.table` has a row per block and channel. `k` is by default an eighth of the width.

    `value` is the mean difference, `std` the deviation over both sides, and `within_class_std` the
    pooled deviation around each side's own mean. Each has a `_rank` by magnitude, from 1.
    """

    table: pd.DataFrame
    _resampler: Resampler
    _replicates: Mapping[str, Mapping[int, Replicates]]
    """Each of the two correlations, by block."""

    def mean_rho(self, name: str, layers: Iterable[int]) -> Interval:
        """Return the mean of "rho" or "rho_within" over these blocks."""
        mean = np.mean([self._replicates[name][layer] for layer in layers], axis=0)
        return self._resampler.interval(mean, -1, 1)

    def summary(self, k: int | None = None) -> pd.DataFrame:
        """Return a row per block: Spearman's rho of |value| with each deviation, and top-k figures.

        `energy` is the share of the squared norm in the k largest coordinates, and `top_std_rank`
        is their median `std_rank`.
        """
        count, energy = self._check_k(k), self.energy()
        return self._correlations.assign(
            k=count,
            energy=energy.loc[energy["k"] == count, "energy"].to_numpy(),
            top_std_rank=self.top(count).groupby("layer")["std_rank"].median(),
        ).reset_index()

    def top(self, k: int | None = None) -> pd.DataFrame:
        """Return each block's k coordinates of largest magnitude, the largest first."""
        ordered = self.table.sort_values(["layer", "value_rank"])
        kept = (ordered["value_rank"] <= self._check_k(k)) & (ordered["value"] != 0)
        return ordered[kept].reset_index(drop=True)

    def energy(self) -> pd.DataFrame:
        """Return, by block and k, the share of the squared norm in the k largest coordinates."""
        ordered = self.table.sort_values(["layer", "value_rank"], ignore_index=True)
        squares = (ordered["value"] ** 2).groupby(ordered["layer"])
        shares = squares.cumsum() / squares.transform("sum")
        return ordered[["layer"]].assign(k=ordered["value_rank"], energy=shares)

    def overlap(self, k: int | None = None) -> pd.DataFrame:
        """Return, for each two blocks, the share of their k largest coordinates that both have."""
        count, top = self._check_k(k), self.top(k)
        member = pd.crosstab(top["layer"], top["channel"]).reindex(self._correlations.index)
        return (member @ member.T / count).rename_axis(columns=None)

    def plot(
        self,
        view: ChannelsView = "channels",
        layer: int | None = None,
        *,
        ax: Axes | None = None,
        caption: bool = True,
    ) -> Figure:
        """Draw one block's "channels" against each deviation, or all blocks' "energy" and overlap.

        The block is by default the deepest one.
        """
        check_choice("view", view, get_args(ChannelsView))
        canvas = Canvas(ax, caption)
        if view == "energy":
            return energy_figure(self.energy(), self.overlap(), self._check_k(None), canvas)
        layers = self._correlations.index.tolist()
        block = layers[-1] if layer is None else layer
        if block not in layers:
            raise InputError(f"Block {block!r} was not measured. Choose from {layers}.")
        channels, rho = self.table[self.table["layer"] == block], self._correlations.loc[block]
        return channels_figure(channels, rho["rho"], rho["rho_within"], canvas)

    def view(self) -> View:
        rho, within = (self.mean_rho(n, self._correlations.index) for n in ("rho", "rho_within"))
        said = (
            f"The sizes of the coordinates follow their channels' deviations at a mean rho of "
            f"{rho:z.2f}, and at {within:z.2f} within each side."
        )
        note = "Noise is greatest where channels vary most, so even noise gives a rho above zero."
        return View(said, self.summary(), "channels", note)

    @cached_property
    def _correlations(self) -> pd.DataFrame:
        rows = [
            {"layer": layer}
            | self.mean_rho("rho", [layer]).columns("rho")
            | self.mean_rho("rho_within", [layer]).columns("rho_within")
            for layer in self._replicates["rho"]
        ]
        return pd.DataFrame(rows).set_index("layer")

    def _check_k(self, k: int | None) -> int:
        width = self.table["channel"].nunique()
        return max(1, width // 8) if k is None else check_count("k", k, 1, width)


def rogue_channels(
    model: Model,
    pairs: Pairs,
    *,
    layers: Layers = None,
    pool: Pool = "last",
    batch_size: int | None = None,
) -> ChannelsResult:
    """Rank each block's channels by their deviation, beside the mean difference's coordinates."""
    check_pairs(pairs)
    read = labelled_activations(model, pairs, layers=layers, pool=pool, batch_size=batch_size)
    return rank_channels(read, pairs)


def rank_channels(read: LabelledActivations, pairs: Pairs) -> ChannelsResult:
    """`rogue_channels`, for activations that are already at hand."""
    if len(read.readings) < 3:
        raise InputError("A within-class deviation needs at least three texts. Give more pairs.")
    related = relations_of(pairs.with_template_groups(), read.readings)
    resampler = Resampler.of(related)
    tables, rho, rho_within = [], {}, {}
    for index, layer in enumerate(read.layers):
        features = read.values[:, index].double().numpy()
        value, std, within = _moments(features, related.positive, resampler)
        table = pd.DataFrame({"layer": layer, "channel": np.arange(std.shape[1])})
        for name, found in {"std": std, "within_class_std": within, "value": value}.items():
            table[name] = found[0]
            table[f"{name}_rank"] = table[name].abs().rank(method="first", ascending=False)
        tables.append(table.astype(dict.fromkeys(table.filter(like="_rank"), int)))
        rho[layer], rho_within[layer] = _spearman(np.abs(value), np.stack([std, within]))
    table = pd.concat(tables, ignore_index=True)
    return ChannelsResult(table, resampler, {"rho": rho, "rho_within": rho_within})


def _moments(
    features: Float[np.ndarray, "text d_model"], positive: Flags, resampler: Resampler
) -> tuple[PerChannel, PerChannel, PerChannel]:
    """The mean difference, and the sample deviations over both sides and within them."""
    centred = features - features[0]  # A large mean would swamp a small deviation.
    count, share = len(centred), resampler.means(positive)[:, None]
    means = np.array([resampler.means(centred, side) for side in (positive, ~positive)])
    squares = np.array([resampler.means(centred**2, side) for side in (positive, ~positive)])
    plus, minus = (squares - means**2).clip(0)
    difference, within = means[0] - means[1], share * plus + (1 - share) * minus
    total = within + share * (1 - share) * difference**2
    return difference, np.sqrt(total * count / (count - 1)), np.sqrt(within * count / (count - 2))


def _spearman(a: PerChannel, b: Float[np.ndarray, "table replicate d_model"]) -> Replicates:
    """Row by row, with each of `b`'s tables. NaN where a row is constant."""
    x, y = (stats.rankdata(side, axis=-1) - (side.shape[-1] + 1) / 2 for side in (a, b))
    with np.errstate(invalid="ignore"):
        return (x * y).sum(-1) / np.sqrt((x**2).sum(-1) * (y**2).sum(-1))
