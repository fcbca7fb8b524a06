"""`export`: a steering as weights, fitted by least squares, which run where steerlens does not."""

import json
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from steerlens.data.chat import Conversation
from steerlens.data.tokenizing import encode
from steerlens.drawing import Shown, View
from steerlens.engine import Batch, Read, Request, Sampling, Tick, Workspace, batching, run
from steerlens.engine.activations import listed_texts
from steerlens.engine.levels import ready
from steerlens.engine.products import quick_products
from steerlens.engine.requests import Unedited
from steerlens.errors import InputError, ModelError, NoEffectError, inert, warn
from steerlens.files import PathLike
from steerlens.fitting.exporting import updates as weights
from steerlens.fitting.exporting.updates import Update, altered, as_shipped, blank_updates
from steerlens.fitting.search.samples import Samples, Settings, answers, distinct_prompts
from steerlens.fitting.search.search import PREPARATION, Search, Teacher, share_matched
from steerlens.fitting.search.trials import LEAST_KL, PerToken, Trials, Values
from steerlens.models import Adapter, Model, adapt
from steerlens.models.loading import loader_of
from steerlens.progress import progress
from steerlens.sites import Place
from steerlens.stats.intervals import Interval
from steerlens.steering import Intervention, Steering, as_intervention

Rows = Float[Tensor, "token width"]

_MOST_RANK = 16  # what vLLM accepts by default
_LEAST_SHARE = 0.002  # of what a block adds, for a direction to be kept
_RIDGE = 0.003  # as a share of each input's own sum of squares
_MLP_RESPONSE = 0.1  # what an error before the MLP costs again through it, as a share
_TOKENS = 2048  # in a batch
_SETTINGS = Settings(steps=2, seed=0, samples=160, held_out=1 / 8, learning_rate=0.15)
_SAMPLING = Sampling(48, temperature=1.0, top_p=0.95)
_INPUTS_A_SAMPLE = 16  # A wider MLP has more numbers to fit, and gets more samples.
_POLISHED_ON = 96
_USELESS, _CLOSE, _NEEDS_NO_POLISH = 0.5, 0.9, 0.95  # shares of the KL


class Regression:
    """From the inputs of one block's matrices to what the edits at `places` add.

    What attention writes also passes through the MLP. So a second, smaller term asks that
    attention's share be what the edits add before the MLP.
    """

    def __init__(self, updates: list[Update], places: list[Place]) -> None:
        self.updates, self.places, self.output = updates, places, Place(updates[0].layer)
        self._widths = [update.readers.shape[1] for update in updates]
        self._heads = self._widths[0] if updates[0].in_attention else 0
        self._sums: list[Tensor] = []

    @property
    def size(self) -> int:
        """The bytes that it holds while texts run."""
        return 4 * sum(self._widths) * (sum(self._widths) + self._widths[0] + _TOKENS)

    def rows(self, batch: Batch) -> tuple[Rows, Rows, Rows]:
        """The inputs, all that is added and its early part, beside each token's own norm."""
        spots = batch.spots([range(len(request.ids)) for request in batch.requests])
        stream, tokens, _ = batch.activations(self.output, spots)
        added, early = stream.new_zeros(2, *stream.shape, dtype=torch.float32)
        for place in self.places:
            new, old = (batch.activations(each, spots).table for each in (place, Unedited(place)))
            if place.site == "z":
                self.updates[0].inputs = [old]  # Without the hook, the matrix will get this.
                new, old = map(self.updates[0].matrix, (new, old))
            change = (new.float() - old.float()).to(stream.device)
            added += change
            if place.layer == self.output.layer and place.precedes(Place(place.layer, "mlp_out")):
                early += change
        # Padding counts for nothing, and a token that texts share counts for each of them.
        weights = tokens.bincount(minlength=len(stream)).sqrt() / stream.float().norm(dim=1)
        inputs = torch.cat([torch.cat(update.inputs or []) for update in self.updates], 1)
        return inputs * weights[:, None], added * weights[:, None], early * weights[:, None]

    def add(self, inputs: Rows, added: Rows, early: Rows) -> None:
        columns = inputs.T.contiguous()
        with quick_products(columns.device, columns.dtype):
            sums = [F.linear(columns, columns), columns @ added, added.T @ added]
        sums[0][: self._heads, : self._heads] *= 1 + _MLP_RESPONSE
        sums[1][: self._heads] += _MLP_RESPONSE * columns[: self._heads] @ early
        self._sums = [*map(Tensor.add_, self._sums, sums)] or sums

    def solve(self) -> None:
        """Give the updates their values."""
        (gram, cross, spread), self._sums = self._sums, []
        energies, directions = torch.linalg.eigh(spread.cpu().double())
        kept = energies > _LEAST_SHARE * energies.sum()
        writers = directions.T[kept][-_MOST_RANK:].to(gram)
        squares = gram.diagonal()
        squares += _RIDGE * (squares + 0.1 * squares.median()) + 1e-30
        readers = torch.cholesky_solve(cross @ writers.T, torch.linalg.cholesky(gram)).T
        for update, own in zip(self.updates, readers.split(self._widths, 1), strict=True):
            update.readers, update.writers = own, writers


def regress(student: Adapter, blocks: list[Regression], steered: list[Request], tick: Tick) -> None:
    """Solve them all, with a pass over the texts for as many at a time as memory holds."""
    room = min(map(batching.memory_budget, student.devices))
    count = max(room // max(block.size for block in blocks) - 1, 1)  # Adding takes one more.
    most = max(_TOKENS // max(len(request.ids) for request in steered), 1)
    for group in (blocks[first : first + count] for first in range(0, len(blocks), count)):
        edited = tuple(place for block in group for place in block.places)
        places = tuple({*edited, *(block.output for block in group)})
        read = Read(partial(_rows, group), places, unedited=edited, most=most)
        for indices, found in run(student, steered, read):
            for block in group:
                block.add(*found.pop(0))
            tick(len(indices) / len(steered) * len(group) / len(blocks))
        for block in group:
            block.solve()


def _rows(group: Sequence[Regression], batch: Batch) -> list[tuple[Rows, Rows, Rows]]:
    updates = [update for block in group for update in block.updates]
    for update in updates:
        update.inputs = []
    found = [block.rows(batch) for block in group]
    for update in updates:
        update.inputs = None
    return found


@dataclass(frozen=True)
class WriterTrials(Trials):
    """Its values are the updates' writers, one below another, and `places` has their blocks."""

    updates: Sequence[Update]

    def write(self, values: Values) -> None:
        ranks = [len(update.writers) for update in self.updates]
        for update, own in zip(self.updates, values.split(ranks), strict=True):
            update.writers = own.to(update.readers.device)

    def log_probs(self, batch: Batch, values: Values | None = None) -> PerToken:
        self.write(self.zeros() if values is None else values)
        return super().log_probs(batch.of(batch.requests))


@dataclass(frozen=True, repr=False)
class Export(Shown):
    """What `export` wrote."""

    folder: Path
    matched: Interval
    """On held-out text, the share of `kl` that the files reproduce."""
    kl: Interval
    """KL(steered ‖ unsteered) a token, on the steered model's answers to the held-out prompts."""
    merged: bool
    """Whether the folder has a whole checkpoint, or else a LoRA."""

    def view(self) -> View:
        caution = "It is only roughly the steering that you measured, so measure it anew."
        return View(
            f"This {'checkpoint' if self.merged else 'LoRA'} reproduces {self.matched:.1%} of what "
            f"the steering does, which is a KL of {self.kl.estimate:.2g} on held-out text.",
            cautions=[caution] * (self.matched.estimate < _CLOSE),
        )


@torch.inference_mode(False)
def export(
    model: Model,
    steering: Steering,
    folder: PathLike,
    texts: Iterable[str | Conversation] | None = None,
    *,
    merge: bool = False,
) -> Export:
    """Write a PEFT LoRA under which the model acts as it does under `steering`.

    Raises `NoEffectError`, and writes nothing, if that would reproduce under half of the steering.

    Args:
        folder: It must be new, or empty.
        texts: At least 10 prompts like those that it will get. By default, varied built-in ones,
            in the chat template if there is one. An eighth are held out, and at most 512 are used.
        merge: Write a whole checkpoint, with its tokenizer, instead.
    """
    adapter, target = adapt(model), Path(folder).expanduser().resolve()
    steering, plain = ready(adapter, as_intervention(steering)), as_shipped(adapter)
    _check(adapter, plain, steering, merge)
    blocks = _regressions(plain, steering)
    updates = [update for block in blocks for update in block.updates]
    widest = max(update.readers.shape[1] for update in updates)
    settings = replace(_SETTINGS, samples=max(_SETTINGS.samples, widest // _INPUTS_A_SAMPLE))
    if texts is None:
        texts = distinct_prompts(adapter, None, None, {}, settings.seed)[: settings.samples]
    prompts = distinct_prompts(adapter, listed_texts(adapter, texts), False, {}, settings.seed)
    asked = dict(zip(encode(plain, prompts, room=_SAMPLING.max_new_tokens), prompts, strict=True))

    def steered(sample: Request) -> Request:
        return replace(sample, steering=steering, text=asked[sample.prompt])

    teacher = Teacher([steered], Trials(plain, (), Workspace(0)))
    total = 3 + PREPARATION + settings.steps
    with weights.new_folder(target) as scratch, progress(total, "Exporting") as bar:
        samples = answers(adapter, teacher.poles, list(asked), _SAMPLING, settings)
        bar.update()
        student = altered(plain, updates)
        regress(student, blocks, list(map(steered, samples.searched)), bar.update)
        _polish(student, updates, teacher, samples, bar.update)
        written = (weights.write_merged if merge else weights.write_lora)(plain, updates, scratch)
        files = Trials(written, (), Workspace(0))
        measured = share_matched(
            teacher.trials, teacher, samples.held_out, torch.empty(0, device="cpu"), files
        )
        result = Export(target, *measured, merge)
        if not result.matched.estimate >= _USELESS:
            raise NoEffectError(
                f"Weights would reproduce only {result.matched:.0%} of this steering, so nothing "
                "was written. They cannot pick out tokens as a hook can, and experts take no "
                "update. Steer all tokens, give more texts, or use steerlens.attach."
            )
        (scratch / "README.md").write_text(_card(result, plain, steering, len(prompts)), "utf-8")
    if result.view().cautions:
        warn(result.note, stacklevel=3)
    return result


def _check(adapter: Adapter, plain: Adapter, steering: Intervention, merge: bool) -> None:
    if steering.triggers or any(edit.when for edit in steering.edits):
        raise InputError(
            f"Weights cannot wait for a trigger or a when=, as {steering.description!r} does. "
            "Export it without that, or use steerlens.attach."
        )
    if merge and adapter.quantised:
        raise ModelError("Quantised weights cannot take an update. Leave merge=True out.")
    assembled = adapter.inner and loader_of(adapter.model) and plain.name != adapter.name
    if assembled and not merge:
        raise ModelError(
            f"{adapter.name} was put together on loading, from an adapter or a multimodal model, "
            "so a LoRA would have no checkpoint to go on. Use merge=True."
        )


def _regressions(plain: Adapter, steering: Intervention) -> list[Regression]:
    """One for each edited block. A block's input is the output of the one below."""
    places = defaultdict(list)
    for place in sorted(steering.places):
        places[max(place.layer - (place.site == "resid_pre"), 0)].append(place)
    return [Regression(blank_updates(plain, layer), own) for layer, own in sorted(places.items())]


def _polish(
    student: Adapter, updates: list[Update], teacher: Teacher, samples: Samples, tick: Tick
) -> None:
    """Search for better writers, as it takes where a norm or a scale follows the matrices."""
    rows = tuple(Place(update.layer, "resid_pre") for update in updates for _ in update.writers)
    values, few = torch.cat([update.writers.cpu() for update in updates]), samples.few
    unchanged = NoEffectError("This steering hardly changes what the model says. Make it stronger.")
    if not rows:
        raise unchanged
    trials = WriterTrials(student, rows, Workspace(rows[0].layer), updates)
    matched, kl = share_matched(trials, teacher, few, values)
    if not kl.estimate > LEAST_KL:
        raise unchanged
    if matched.estimate < _NEEDS_NO_POLISH:
        own = Samples(samples.searched[len(few) : _POLISHED_ON], few)
        search = Search(trials, teacher, own, None, _SETTINGS, tick)
        with suppress(NoEffectError):
            start = trials.scaled(few, values, kl.estimate)
            values = search.dense(torch.ones(len(rows), device="cpu"), [start, values])
    trials.write(values)


def _card(result: Export, plain: Adapter, steering: Intervention, count: int) -> str:
    base = plain.inner.name_or_path
    # The Hub accepts only its own names as a base model.
    named = f"base_model: {json.dumps(base)}\n" if base and not Path(base).exists() else ""
    edits = "".join(f"    {inert(edit)}\n" for edit in steering.edits)
    return (
        f"---\n{named}library_name: {'transformers' if result.merged else 'peft'}\n---\n\n"
        f"# A steered model\n\nsteerlens turned this steering into weights:\n\n"
        f"    model: {inert(base)}\n{edits}\n{result.note}\n\n"
        "That share is 1 − KL(steered ‖ these weights) / KL(steered ‖ unsteered), with its 95 % "
        f"interval. The steered model answered {count} prompts in up to {_SAMPLING.max_new_tokens} "
        "tokens. The matrices through which the edited blocks write were fitted on seven eighths "
        "of the prompts, and these files were measured on the rest. Other text may match less.\n"
    )
