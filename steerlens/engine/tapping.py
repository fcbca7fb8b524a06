"""Taps that keep what a pass shows at the places that are read."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor
from torch.autograd import forward_ad

from steerlens.engine.requests import Read, Unedited
from steerlens.models.adapter import Enough, Resid, Tap, Taps
from steerlens.sites import Place


class Keeper:
    """For one pass. With `stop`, it ends the pass once it has seen every place."""

    def __init__(self, read: Read, stop: bool) -> None:
        self._read, self._stop = read, stop
        self.kept: dict[Place | Unedited, Tensor] = {}
        self.probes: dict[Place, Tensor] = {}

    def taps(self) -> dict[Place, Tap]:
        return {place: partial(self._keep, place) for place in self._read.places}

    def early_taps(self) -> Taps:
        """Those that go ahead of the edits."""
        return {place: partial(self._keep_unedited, place) for place in self._read.unedited}

    def _keep_unedited(self, place: Place, x: Resid) -> Resid:
        self.kept[Unedited(place)] = x.flatten(0, -2)
        return x

    def _keep(self, place: Place, x: Resid) -> Resid:
        if self._read.gradients:
            self.probes[place] = torch.zeros_like(x.flatten(0, -2), requires_grad=True)
            x = x + self.probes[place].view_as(x)
        self.kept[place] = x.flatten(0, -2).clone()  # A later layer may add to it in place.
        if self._stop and self.kept.keys() >= set(self._read.places):
            raise Enough
        return x


def along(direction: Tensor, x: Resid) -> Resid:
    """`x`, carrying this direction as its forward derivative."""
    return forward_ad.make_dual(x, direction.to(x).expand_as(x))


def chained(*stages: Taps) -> Taps:
    """At each place, the stages' taps one after another."""

    def apply(taps: Sequence[Tap], x: Resid) -> Resid:
        for tap in taps:
            x = tap(x)
        return x

    places = {place for stage in stages for place in stage}
    return {p: partial(apply, [stage[p] for stage in stages if p in stage]) for p in places}
