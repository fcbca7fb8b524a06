"""A probe's balanced accuracy, on texts that are not independent of each other."""

from collections.abc import Sequence

import numpy as np

from steerlens.data import Pairs
from steerlens.data.relations import Flags, Relations
from steerlens.engine.reading import Reading
from steerlens.stats.intervals import Interval
from steerlens.stats.resampling import Replicates, Resampler


def relations_of(pairs: Pairs, readings: Sequence[Reading]) -> Relations:
    """Texts are duplicates if the model sees the same tokens, up to the last one that is read."""
    return pairs.relations([reading.seen for reading in readings])


def balanced_accuracy(resampler: Resampler, hits: Flags, labels: Flags) -> Replicates:
    """The mean of the two sides' accuracies."""
    return (resampler.means(hits, labels) + resampler.means(hits, ~labels)) / 2


def cross_validated(resampler: Resampler, accuracy: Replicates) -> Interval:
    """The interval of an accuracy whose texts also trained each other's probes.

    That ties their errors together, which resampling cannot see. At chance it adds about half to
    the variance, and it fades as the probe comes to rest on signal.
    """
    estimate = accuracy[0]
    widening = np.sqrt(2 - np.maximum(estimate, 0.5))
    return resampler.share_interval(estimate + widening * (accuracy - estimate))
