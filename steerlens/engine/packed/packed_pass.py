"""Lanes through a `Network`, in waves of the nodes that they do not share."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from steerlens.data.tokenizing import Ids, shared_start
from steerlens.devices import to_device
from steerlens.engine.batch import Batch, Direction, Spots
from steerlens.engine.batching import token_bytes
from steerlens.engine.lanes import Lanes, Levels
from steerlens.engine.packed.attention import Cache, Wave
from steerlens.engine.packed.network import Flight, Network
from steerlens.engine.packed.tree import Nodes, Tree
from steerlens.engine.requests import Indices, Picked, Read, Request, Unedited, Workspace
from steerlens.engine.tapping import Keeper, along, chained
from steerlens.models import Adapter, abilities
from steerlens.models.adapter import Logits, Resid
from steerlens.sites import Place
from steerlens.steering.schedule import Schedule

_CPU_WAVE, _DEVICE_WAVE = 1024, 8192  # tokens in one pass


class PackedBackend:
    """With `several` interventions, the unsteered model supplies the blocks below each edit."""

    def __init__(self, adapter: Adapter, read: Read, network: Network, several: bool) -> None:
        self.adapter, self.read, self.network = adapter, read, network
        shares = several and read.logits and not read.new_tokens and not read.workspace
        self.levels, self._schedule = Levels(twins=read.unsteered or shares), Schedule()

    def kind(self, request: Request) -> int:
        return (len(request.prompt) // 256).bit_length()

    def size(self, requests: Sequence[Request]) -> int:
        """Each lane is taken to share its start with the last one that had the same edits."""
        adapter, read, network = self.adapter, self.read, self.network
        lowest = read.workspace.first_block if read.workspace else 0
        kept = (2 + len(read.places)) * network.d_model * network.dtype.itemsize
        logits = 0  # Other reads take them a few rows at a time.
        if read.gradients or read.workspace is not None:
            kept = token_bytes(adapter, read, blocks=network.n_layers - lowest)
            logits = 12 * abilities(adapter).d_vocab
        total, before = 0, dict[int, Ids]()
        for request in requests:
            given, text = read.given(request), request.tokenized(adapter)
            total += logits * (len(given) + 1 - len(request.prompt))
            for depth, (steering, first_block) in enumerate(self.levels.of(request)):
                last = () if read.gradients_by_token else before.get(id(steering), ())
                shared = shared_start(given, last)
                before[id(steering)] = given
                if depth == 1:
                    labels = self._schedule.labels(steering, text, len(given))
                    unedited = int(labels.argmax() if labels.any() else len(given))
                    blocks = network.n_layers - first_block
                if depth == 0:
                    unedited, blocks = 0, network.n_layers - lowest
                nodes = len(given) - max(shared, unedited) + read.new_tokens
                total += nodes * (blocks * network.kv_bytes + kept)
        return total

    def start(self, lanes: Lanes) -> "PackedPass":
        return PackedPass(self, lanes)


class PackedPass:
    """A lane that has ended adds no nodes, and so costs nothing."""

    def __init__(self, backend: PackedBackend, lanes: Lanes) -> None:
        self._backend, self._lanes = backend, lanes
        self._read, self._network = read, network = backend.read, backend.network
        self._device = network.device
        self._settle_first_blocks()
        self._tree = Tree(lanes, read.new_tokens, shares=not read.gradients_by_token)
        self._cache = Cache(partial(_slots_needed, self._tree.ends, _lowest_blocks(lanes)))
        self._inputs = {Place(block - 1) for block in lanes.first_blocks[lanes.levels > 0] if block}
        self._biases: Tensor | None = None
        self.probes: dict[Place, Tensor] = {}

    def advance(self, lanes: Indices) -> None:
        levels = self._lanes.levels[lanes]
        grown = [
            self._tree.grow(level, lanes[levels == level]) for level in range(levels.max() + 1)
        ]
        counts = np.array([len(nodes.lanes) for nodes in grown])
        self._first_slots = np.array([nodes.first_slot for nodes in grown])
        self._first_rows = counts.cumsum() - counts
        self._kept = _Tables(int(counts.sum()))
        self._lent = _Tables(int(counts[:-1].sum()))
        """What later levels start from, or are held at."""
        self._held = self._lanes.schedule.held_places()
        for level, nodes in enumerate(grown):
            for wave in self._waves(nodes):
                self._run(wave, lends=level < len(grown) - 1)

    def activations(self, place: Place | Unedited, spots: Spots) -> Picked:
        return Picked(self._kept[place], to_device(self._rows(spots), self._device))

    def logits(self, spots: Sequence[Spots], precise: bool) -> list[Picked]:
        twinned = len(spots) == 2 and np.array_equal(self._lanes.roots(spots[0][0]), spots[1][0])
        if twinned and (biases := self._logit_biases()) is not None:
            (plain,) = self.logits(spots[1:], precise)
            labels = to_device(self._lanes.labels[spots[0]], self._device)
            steered = plain.values().add_(biases.index_select(0, labels))
            return [Picked(steered, torch.arange(len(steered))), plain]
        rows, where = np.unique([self._rows(each) for each in spots], return_inverse=True)
        outputs = self._kept["output"].index_select(0, to_device(rows, self._device))
        table = self._network.logits(outputs, precise=precise)
        return [
            Picked(table, each) for each in to_device(where.reshape(len(spots), -1), self._device)
        ]

    def slopes(self, spots: Spots, direction: Direction) -> Logits:
        outputs = self._kept["output"][to_device(self._rows(spots), self._device)]
        with forward_ad.dual_level():
            logits = self._network.logits(outputs, precise=True, normed=partial(along, direction))
            return forward_ad.unpack_dual(logits).tangent

    def _settle_first_blocks(self) -> None:
        lanes, read = self._lanes, self._read
        blocks = lanes.first_blocks
        if read.workspace is not None:
            blocks[:] = read.workspace.first_block
        if self._device.type != "cpu":  # A launch costs more there than a few blocks' arithmetic.
            for level in range(1, lanes.levels.max() + 1):
                blocks[lanes.levels == level] = blocks[lanes.levels == level].min()
        if read.places:
            np.minimum(blocks, min(place.first_block for place in read.places), out=blocks)

    def _waves(self, nodes: Nodes) -> Iterator[Nodes]:
        """Even runs of the nodes that start at one block. A backward pass needs them in one."""
        most = _CPU_WAVE if self._device.type == "cpu" else _DEVICE_WAVE
        blocks = self._lanes.first_blocks[nodes.lanes]
        for start, stop in pairwise(np.flatnonzero(np.diff(blocks, prepend=-1, append=-1))):
            count = 1 if self._read.gradients else -(-(stop - start) // most)
            for first, last in pairwise(np.linspace(start, stop, count + 1).astype(int).tolist()):
                yield nodes.part(first, last)

    def _run(self, nodes: Nodes, lends: bool) -> None:
        lanes, read, device = self._lanes, self._read, self._device
        spots = nodes.lanes, nodes.positions
        first_block, first_row = int(lanes.first_blocks[nodes.lanes[0]]), self._rows(spots)[0]
        keeper = Keeper(read, stop=not read.logits and not lends)
        edits = lanes.schedule.taps(lanes.labels[spots], device, partial(self._unsteered, spots))
        lent = (self._inputs | self._held) if lends else set()
        lending = {place: partial(self._lent.tap, place, first_row) for place in lent}
        taps = chained(lending, keeper.early_taps(), edits, keeper.taps())
        tokens, positions = to_device(np.stack([lanes.tokens[spots], nodes.positions]), device)
        attend = Wave(self._cache, self._tree.paths, nodes, device).attend
        resid = self._input(spots, first_block) if first_block else None
        length = int(nodes.positions.max()) + 1
        flight = Flight(tokens, positions, attend, taps, first_block, resid, length)
        output = self._network.run(flight)
        for place, values in keeper.kept.items():
            self._kept.write(place, first_row, values)
        if read.logits and output is not None:
            self._kept.write("output", first_row, output.to(self._network.dtype))
        self.probes = keeper.probes

    def _input(self, spots: Spots, block: int) -> Resid:
        """What the block below gave, before any edit there."""
        if self._read.workspace is not None:
            return self._remembered(self._read.workspace, spots, block)
        rows = self._rows((self._lanes.bases[spots[0]], spots[1]))
        return self._lent[Place(block - 1)].index_select(0, to_device(rows, self._device))

    def _remembered(self, workspace: Workspace, spots: Spots, block: int) -> Resid:
        lanes, place = self._lanes, Place(block - 1)
        texts = [
            tuple(row[:n]) for row, n in zip(lanes.tokens.tolist(), lanes.lengths, strict=True)
        ]
        if new := [ids for ids in dict.fromkeys(texts) if ids not in workspace.below]:
            read = Read(lambda batch: batch, places=(place,))
            backend = PackedBackend(self._backend.adapter, read, self._network, several=False)
            batch = Batch(backend, range(len(new)), [Request(ids) for ids in new])
            with torch.no_grad():
                found = batch.activations(place, batch.spots([range(len(ids)) for ids in new]))
            workspace.below.update(zip(new, found.values().split([*map(len, new)]), strict=True))
        every_token = torch.cat([workspace.below[ids] for ids in texts])
        first_rows = lanes.lengths.cumsum() - lanes.lengths
        return every_token.index_select(0, to_device(first_rows[spots[0]] + spots[1], self._device))

    def _unsteered(self, spots: Spots, place: Place, _x: Resid) -> Resid:
        rows = self._rows((self._lanes.roots(spots[0]), spots[1]))
        return self._lent[place].index_select(0, to_device(rows, self._device))

    def _rows(self, spots: Spots) -> Indices:
        """Where some of the newest nodes are in the tables."""
        slots = self._tree.paths[spots]
        levels = np.searchsorted(self._tree.ends, slots, side="right")
        return slots - self._first_slots[levels] + self._first_rows[levels]

    def _logit_biases(self) -> Tensor | None:
        """What each label adds to the logits, if that is all it does. It halves the head's work."""
        network = self._network
        if not (network.linear_head and self._device.type == "cpu"):
            return None
        if (shifts := self._lanes.schedule.shifts(Place(network.n_layers - 1))) is None:
            return None
        if self._biases is None or len(self._biases) < len(shifts):
            logits = network.logits(shifts)
            self._biases = logits - logits[0]
        return self._biases


class _Tables:
    """Tables with a row for each of some nodes, which waves fill in."""

    def __init__(self, rows: int) -> None:
        self._rows, self._tables = rows, dict[object, Tensor]()

    def __getitem__(self, name: object) -> Tensor:
        return self._tables[name]

    def write(self, name: object, first_row: int, values: Tensor) -> None:
        if len(values) == self._rows:
            self._tables[name] = values
            return
        if name not in self._tables:
            self._tables[name] = values.new_empty(self._rows, values.shape[1])
        self._tables[name][first_row : first_row + len(values)] = values

    def tap(self, name: object, first_row: int, x: Resid) -> Resid:
        self.write(name, first_row, x.flatten(0, -2).clone())
        return x


def _lowest_blocks(lanes: Lanes) -> list[int]:
    levels = range(lanes.levels.max() + 1)
    return [int(lanes.first_blocks[lanes.levels == level].min()) for level in levels]


def _slots_needed(ends: Sequence[int], lowest_blocks: Sequence[int], layer: int) -> int:
    return max(end for end, lowest in zip(ends, lowest_blocks, strict=True) if lowest <= layer)
