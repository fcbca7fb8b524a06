"""The fast path: a tree of tokens through the model's own layers."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from steerlens.data.tokenizing import Ids
from steerlens.engine.attention import Cache, Indices, Wave
from steerlens.engine.network import Network, Run
from steerlens.engine.requests import Choose, Index, Likelihood, Request, Schedule
from steerlens.engine.tree import PLAIN, STEERED, Lane, Node, Tree, node_counts
from steerlens.engine.vocabulary import divergences, log_probs, tiles
from steerlens.models.adapter import Logits, Resid, Taps
from steerlens.sites import Place

_WAVE = 1024  # tokens in one pass

Picked = tuple[Logits, Index]
"""Logits, and the row in them of each node that was asked for."""


class FastPath:
    """Runs batches of requests that are `new_tokens` longer than what they give.

    With `scored`, the unsteered model is followed too, and supplies the blocks below each edit.
    """

    def __init__(self, network: Network, d_vocab: int, new_tokens: int, scored: bool) -> None:
        self.network, self.d_vocab, self.scored = network, d_vocab, scored
        self.schedule, self._new_tokens = Schedule(), new_tokens
        self._forks: dict[int, int] = {}

    def lanes(self, requests: Sequence[Request]) -> list[Lane]:
        return [
            Lane(
                given := own.given,
                self.schedule.labels(own, len(given) + self._new_tokens),
                self._fork(own),
            )
            for own in requests
        ]

    def size(self, requests: Sequence[Request]) -> int:
        """The bytes that the cache and the residuals take."""
        net, lanes = self.network, self.lanes(requests)
        plain, steered = node_counts(lanes, self.scored)
        forks = {lane.fork for lane in lanes}
        cache = (plain * net.n_layers + steered * (net.n_layers - min(forks))) * net.kv_bytes
        given = plain + steered - len(lanes) * self._new_tokens
        return cache + max(given, 0) * (2 + len(forks)) * net.d_model * net.dtype.itemsize

    def decoder(self, requests: Sequence[Request]) -> "TreeDecoder":
        return TreeDecoder(self, self.lanes(requests))

    def likelihoods(self, requests: Sequence[Request], divergence: bool) -> list[Likelihood]:
        decoder = self.decoder(requests)
        decoder.grow(range(len(requests)), [own.given for own in requests])
        counts = [len(own.continuation) for own in requests]
        rows = np.repeat(np.arange(len(requests)), counts)
        positions = np.concatenate(
            [len(own.prompt) - 1 + np.arange(len(own.continuation)) for own in requests]
        )
        targets = np.concatenate([own.continuation for own in requests])
        # Sorting brings together the conditions that share a twin, and its logits with it.
        order = np.argsort(decoder.tree.paths[2 * rows, positions], kind="stable")
        found = torch.zeros(2, len(order), device=self.network.device)
        for tile in tiles(len(order), self.d_vocab, found.device, held=True):
            own = order[tile]
            steered, plain = decoder.logits(
                rows[own], positions[own], divergence, precise=not divergence
            )
            found[0, tile] = log_probs(*steered, decoder.tensor(targets[own]))
            if divergence:
                found[1, tile] = divergences(*plain, *steered)
        parts = found.cpu()[:, order.argsort()].split(counts, 1)
        return [
            Likelihood(own[0].tolist(), float(own[1].mean()) if divergence else None)
            for own in parts
        ]

    def _fork(self, request: Request) -> int:
        if (key := id(request.steering)) not in self._forks:
            firsts = (p.first_block for edit in request.steering.edits for p in edit.places)
            self._forks[key] = min(firsts, default=self.network.n_layers) if self.scored else 0
        return self._forks[key]


class TreeDecoder:
    """A `Decoder` for one batch. A request that has stopped adds no nodes, and so costs nothing."""

    def __init__(self, path: FastPath, lanes: Sequence[Lane]) -> None:
        self._path, self._network = path, path.network
        self._forks = np.array([lane.fork for lane in lanes])
        self.tree = Tree(lanes, twins=path.scored)
        lowest, ends = self._forks.min(), self.tree.ends
        self._cache = Cache(lambda layer: ends[int(layer >= lowest)], self.tree.padding)
        self._costs = torch.zeros(len(lanes), 2, device=path.network.device)
        self._lanes, self._biases = lanes, _biases(path, lanes)

    def step(self, live: Sequence[int], suffixes: Sequence[Ids], choose: Choose) -> list[int]:
        self.grow(live, suffixes)
        rows, scored, chosen = np.array(live), self._path.scored, []
        tips = np.array(self.tree.lengths)[rows] - 1
        width = self._path.d_vocab * (2 if scored and not self._biases else 1)
        for tile in tiles(len(rows), width, self._network.device, held=True):
            steered, plain = self.logits(rows[tile], tips[tile], scored)
            chosen.append(choose(live[tile], *steered))
            if scored:
                costs = [-log_probs(*plain, chosen[-1]), divergences(*steered, *plain)]
                self._costs.index_add_(0, self.tensor(rows[tile]), torch.stack(costs, 1))
        return torch.cat(chosen).cpu().tolist()

    def costs(self, continuations: Sequence[Ids]) -> list[tuple[float, float]]:
        totals = zip(self._costs.cpu().tolist(), continuations, strict=True)
        return [(nll / len(ids), kl / len(ids)) for (nll, kl), ids in totals]

    def grow(self, live: Sequence[int], suffixes: Sequence[Ids]) -> None:
        """Add tokens, and keep the last block's output for each new node."""
        self._firsts = list(self.tree.next)
        plain, steered = (
            np.array(own, np.int64).reshape(-1, len(Node._fields))
            for own in self.tree.grow(live, suffixes)
        )
        net, forks = self._network, self._forks[steered[:, 2] // 2]
        self._outputs = torch.empty(
            len(plain) + len(steered), net.d_model, dtype=net.dtype, device=net.device
        )
        self._plain_count = len(plain)
        below: dict[int, list[Resid]] = {fork: [] for fork in np.unique(forks).tolist()}
        readers = {Place(fork - 1): partial(_keep, kept) for fork, kept in below.items() if fork}
        for start in range(0, len(plain), _WAVE):
            nodes = plain[start : start + _WAVE]
            self._outputs[start : start + len(nodes)] = self._run(nodes, readers)
        for fork, kept in below.items():
            inputs, chosen = torch.cat(kept) if fork else None, np.flatnonzero(forks == fork)
            for start in range(0, len(chosen), _WAVE):
                nodes = steered[own := chosen[start : start + _WAVE]]
                twins = self.tree.paths[nodes[:, 2] - 1, nodes[:, 1]] - self._firsts[PLAIN]
                resid = None if inputs is None else inputs[self.tensor(twins)]
                taps = self._path.schedule.taps(nodes[:, 3].tolist(), net.device)
                self._outputs[self.tensor(len(plain) + own)] = self._run(nodes, taps, fork, resid)

    def logits(
        self, rows: Indices, positions: Indices, twins: bool, precise: bool = False
    ) -> tuple[Picked, Picked]:
        """The logits at some new nodes, each computed once: the requests' own and, if `twins`,
        the unsteered ones.
        """
        kinds = [STEERED] * (not self._biases) + [PLAIN] * (twins or bool(self._biases))
        wanted = np.stack([self.tree.paths[2 * rows + kind, positions] for kind in kinds])
        slots, where = np.unique(wanted, return_inverse=True)
        is_plain = slots < self.tree.ends[PLAIN]
        shift = np.where(is_plain, self._firsts[PLAIN], self._firsts[STEERED] - self._plain_count)
        logits = self._network.logits(self._outputs[self.tensor(slots - shift)], precise=precise)
        found = self.tensor(where.reshape(len(kinds), -1))
        plain = logits[: is_plain.sum()], found[-1]
        if not self._biases:
            return (logits, found[0]), plain
        steered = logits.new_empty(len(rows), logits.shape[1])
        for own, row, position, twin in zip(steered, rows, positions, where.flat, strict=True):
            torch.add(logits[twin], self._biases[self._lanes[row].labels[position]], out=own)
        return (steered, torch.arange(len(rows))), plain

    def tensor(self, indices: Indices) -> Index:
        return torch.from_numpy(np.ascontiguousarray(indices)).to(self._network.device)

    def _run(
        self, nodes: np.ndarray, taps: Taps, first: int = 0, resid: Resid | None = None
    ) -> Resid:
        tokens, positions, lanes, _ = nodes.T
        wave = Wave(self._cache, self.tree.paths, lanes, positions, self._network.device)
        run = Run(self.tensor(tokens), self.tensor(positions), wave.attend, taps, first, resid)
        return self._network.run(run).to(self._network.dtype)


@torch.no_grad()
def _biases(path: FastPath, lanes: Sequence[Lane]) -> dict[int, Tensor]:
    """What each label adds to the logits, if that is all that these lanes' edits do.

    It saves half the work of the head. A GPU would lose more by adding row by row.
    """
    net = path.network
    if not (net.linear_head and path.scored and net.device.type == "cpu"):
        return {}
    labels = sorted({0}.union(*(lane.labels for lane in lanes)))
    if (additions := path.schedule.additions(labels, Place(net.n_layers - 1))) is None:
        return {}
    sums = [sum((e.vector.values for e in own), torch.zeros(net.d_model)) for own in additions]
    logits = net.logits(torch.stack(sums))
    return dict(zip(labels, logits - logits[0], strict=True))


def _keep(kept: list[Resid], resid: Resid) -> Resid:
    kept.append(resid[0])
    return resid
