"""Lanes through a `Network`, in waves of the nodes that they do not share."""

from collections.abc import Iterator, Sequence
from functools import partial
from itertools import pairwise, starmap

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from steerlens.data.tokenizing import Ids, shared_start
from steerlens.devices import to_device
from steerlens.engine.batch import Batch, Direction, Keeper, Runner, Spots, along, chained
from steerlens.engine.batching import token_bytes
from steerlens.engine.lanes import Lanes
from steerlens.engine.packed.attention import Cache
from steerlens.engine.packed.network import Network, Wave
from steerlens.engine.packed.tree import Nodes, Tree
from steerlens.engine.requests import Indices, Picked, Read, Request, Unedited, Workspace
from steerlens.models import Adapter, abilities
from steerlens.models.adapter import Logits, Resid
from steerlens.sites import Place
from steerlens.steering.schedule import Schedule

_CPU_WAVE, _DEVICE_WAVE = 1024, 8192  # tokens in one pass


class PackedRunner(Runner):
    """With `several` interventions, the unsteered model supplies the blocks below each edit.

    A lane that has ended adds no nodes, and so costs nothing.
    """

    def __init__(self, adapter: Adapter, read: Read, network: Network, several: bool) -> None:
        shares = several and read.logits and not read.new_tokens and not read.workspace
        super().__init__(adapter, read, twins=read.unsteered or shares)
        self._network, self._device, self._schedule = network, network.device, Schedule()

    def kind(self, request: Request) -> int:
        return (len(request.prompt) // 256).bit_length()

    def size(self, requests: Sequence[Request]) -> int:
        """Each lane is taken to share its start with the last one that had the same edits."""
        adapter, read, network = self.adapter, self.read, self._network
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
            for depth, (steering, first_block) in enumerate(self.chain(request)):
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

    def _begin(self, lanes: Lanes) -> None:
        self._lanes, read = lanes, self.read
        self._settle_first_blocks()
        self._tree = Tree(lanes, read.new_tokens, shares=not read.gradients_by_token)
        self._cache = Cache(partial(_slots_needed, self._tree.ends, _lowest_blocks(lanes)))
        self._inputs = {Place(block - 1) for block in lanes.first_blocks[lanes.depths > 0] if block}
        self._biases: Tensor | None = None

    def advance(self, lanes: Indices) -> None:
        depths, tree = self._lanes.depths, self._tree
        grown = [
            tree.grow(depth, lanes[depths[lanes] == depth])
            for depth in range(depths[lanes].max() + 1)
        ]
        nodes = Nodes(*map(np.concatenate, zip(*grown, strict=True)))
        nodes = nodes.part(self._lanes.first_blocks[nodes.lanes].argsort(kind="stable"))
        self._row_of_slot = np.empty(tree.ends[-1], np.int64)
        self._row_of_slot[nodes.slots] = np.arange(len(nodes.slots))
        self._kept = _Tables(len(nodes.slots))
        lenders = np.flatnonzero(depths[nodes.lanes] < len(grown) - 1)
        self._lent = _Tables(int(lenders.max(initial=-1)) + 1)
        """What deeper lanes start from, or are held at."""
        self._held = self._lanes.schedule.held_places()
        for rows in self._waves(nodes):
            self._run(nodes.part(rows), rows.start)

    def activations(self, place: Place | Unedited, spots: Spots) -> Picked:
        return self._picked(self._kept[place], spots)

    def logits(self, spots: Sequence[Spots], precise: bool) -> list[Picked]:
        twinned = len(spots) == 2 and np.array_equal(self._lanes.roots(spots[0][0]), spots[1][0])
        if twinned and (biases := self._logit_biases()) is not None:
            (plain,) = self.logits(spots[1:], precise)
            labels = to_device(self._lanes.labels[spots[0]], self._device)
            steered = plain.values().add_(biases.index_select(0, labels))
            return [Picked(steered, torch.arange(len(steered), device=self._device)), plain]
        if self.read.new_tokens and self._device.type != "cpu":
            # There, a few rows' products cost less than gathering every row's logits.
            outputs = torch.cat(
                [self._picked(self._kept["output"], each).values() for each in spots]
            )
            own = torch.arange(len(spots[0][0]), device=self._device)
            tables = self._network.logits(outputs, precise=precise).split(len(own))
            return [Picked(table, own, in_order=True) for table in tables]
        rows, where = np.unique([self._rows(each) for each in spots], return_inverse=True)
        outputs = self._kept["output"]
        table = self._network.logits(outputs[to_device(rows, outputs.device)], precise=precise)
        return [
            Picked(table, each) for each in to_device(where.reshape(len(spots), -1), self._device)
        ]

    def slopes(self, spots: Spots, direction: Direction) -> Logits:
        outputs = self._picked(self._kept["output"], spots).values()
        with forward_ad.dual_level():
            normed, precise = partial(along, direction), self.adapter.post_norm
            logits = self._network.logits(outputs, precise=precise, normed=normed)
            return forward_ad.unpack_dual(logits).tangent

    def _settle_first_blocks(self) -> None:
        lanes, read = self._lanes, self.read
        blocks = lanes.first_blocks
        if read.workspace is not None:
            blocks[:] = read.workspace.first_block
        if read.gradients and not self._network.joins:  # A backward pass needs one wave.
            blocks[:] = blocks.min()
        if read.new_tokens and self._device.type != "cpu":  # A join costs more than a few blocks.
            for depth in range(1, lanes.depths.max() + 1):
                blocks[lanes.depths == depth] = blocks[lanes.depths == depth].min()
        if read.places:
            np.minimum(blocks, min(place.first_block for place in read.places), out=blocks)

    def _waves(self, nodes: Nodes) -> Iterator[slice]:
        """Even runs of the nodes. Unless they are few, each run starts at one block."""
        most = _CPU_WAVE if self._device.type == "cpu" else _DEVICE_WAVE
        blocks = self._lanes.first_blocks[nodes.lanes]
        if self._network.joins and (len(blocks) <= most or self.read.gradients):
            blocks = np.zeros_like(blocks)
        for start, stop in pairwise(np.flatnonzero(np.diff(blocks, prepend=-1, append=-1))):
            count = 1 if self.read.gradients else -(-(stop - start) // most)
            yield from starmap(
                slice, pairwise(np.linspace(start, stop, count + 1).astype(int).tolist())
            )

    def _run(self, nodes: Nodes, first_row: int) -> None:
        lanes, read, device = self._lanes, self.read, self._device
        spots, blocks = (nodes.lanes, nodes.positions), lanes.first_blocks[nodes.lanes]
        lent = (self._inputs | self._held) if first_row < self._lent.rows else set()
        lending = {place: partial(self._lent.tap, place, first_row) for place in lent}
        joining = {
            Place(block - 1): partial(self._join, nodes.part(blocks == block), block)
            for block in np.unique(blocks[blocks > 0]).tolist()
        }
        edits = lanes.schedule.taps(lanes.labels[spots], device, partial(self._unsteered, nodes))
        keeper = Keeper(read, stop=not read.logits and not lent)
        taps = chained(lending, joining, keeper.early_taps(), edits, keeper.taps())
        counts = np.searchsorted(blocks, np.arange(self._network.n_layers), side="right").tolist()
        tokens = to_device(lanes.tokens[spots], device)
        output = self._network.run(
            Wave.of(tokens, nodes, counts, taps, self._cache, self._tree.paths)
        )
        for place, values in keeper.kept.items():
            self._kept.write(place, first_row, values)
        if read.logits and output is not None:
            self._kept.write("output", first_row, output.to(self._network.dtype))
        self.probes = keeper.probes

    def _join(self, nodes: Nodes, block: int, x: Resid) -> Resid:
        """Append what the block below gave these nodes' bases, before any edit there."""
        if self.read.workspace is not None:
            more = self._remembered(self.read.workspace, (nodes.lanes, nodes.positions), block)
        else:
            bases = self._lanes.bases[nodes.lanes]
            # A base that joins here too has just what its own base gives it.
            bases = np.where(
                self._lanes.first_blocks[bases] < block, bases, self._lanes.bases[bases]
            )
            more = self._picked(self._lent[Place(block - 1)], (bases, nodes.positions)).values()
        return torch.cat([x, more[None].to(x.device)], 1) if x.numel() else more[None]

    def _remembered(self, workspace: Workspace, spots: Spots, block: int) -> Resid:
        lanes, place = self._lanes, Place(block - 1)
        texts = [
            tuple(row[:n]) for row, n in zip(lanes.tokens.tolist(), lanes.lengths, strict=True)
        ]
        if new := [ids for ids in dict.fromkeys(texts) if ids not in workspace.below]:
            read = Read(lambda batch: batch, places=(place,))
            runner = PackedRunner(self.adapter, read, self._network, several=False)
            batch = Batch(runner, range(len(new)), [Request(ids) for ids in new])
            with torch.no_grad():
                found = batch.activations(place, batch.spots([range(len(ids)) for ids in new]))
            workspace.below.update(zip(new, found.values().split([*map(len, new)]), strict=True))
        every_token = torch.cat([workspace.below[ids] for ids in texts])
        first_rows = lanes.lengths.cumsum() - lanes.lengths
        return every_token.index_select(
            0, to_device(first_rows[spots[0]] + spots[1], every_token.device)
        )

    def _unsteered(self, nodes: Nodes, place: Place, x: Resid) -> Resid:
        spots = self._lanes.roots(nodes.lanes[: len(x)]), nodes.positions[: len(x)]
        return self._picked(self._lent[place], spots).values()

    def _rows(self, spots: Spots) -> Indices:
        """Where some of the newest nodes are in the tables."""
        return self._row_of_slot[self._tree.paths[spots]]

    def _picked(self, table: Tensor, spots: Spots) -> Picked:
        return Picked(table, to_device(self._rows(spots), table.device))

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
        self.rows, self._tables = rows, dict[object, Tensor]()

    def __getitem__(self, name: object) -> Tensor:
        return self._tables[name]

    def write(self, name: object, first_row: int, values: Tensor) -> None:
        if len(values) == self.rows and not first_row:
            self._tables[name] = values
            return
        if name not in self._tables:
            self._tables[name] = values.new_empty(self.rows, values.shape[1])
        self._tables[name][first_row : first_row + len(values)] = values

    def tap(self, name: object, first_row: int, x: Resid) -> Resid:
        self.write(name, first_row, x.flatten(0, -2)[: self.rows - first_row].clone())
        return x


def _lowest_blocks(lanes: Lanes) -> list[int]:
    depths = range(lanes.depths.max() + 1)
    return [int(lanes.first_blocks[lanes.depths == depth].min()) for depth in depths]


def _slots_needed(ends: Sequence[int], lowest_blocks: Sequence[int], layer: int) -> int:
    return max(end for end, lowest in zip(ends, lowest_blocks, strict=True) if lowest <= layer)
