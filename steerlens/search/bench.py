"""A differentiable trial of a vector, on text that the model wrote itself."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from steerlens.engine import Engine, Row, Sampling, noise_key
from steerlens.models import Adapter
from steerlens.models.adapter import Mask, Resid, Tokens
from steerlens.models.text import Ids, encode, pad
from steerlens.pairs import Pairs
from steerlens.search.lexicon import Lexicon

Vector = Float[Tensor, " d_model"]
Hidden = Float[Tensor, "position d_model"]
PerToken = Float[Tensor, "position kept"]

_TOKENS = 2048
_BATCH_TOKENS = 512
_OPENING = 5  # Tokens that stand in for a prompt: steered, but not measured.
_LEAD = 20  # The end of a text that sets the scene for a sample.
_VOCABULARY = 4096
_HOW = Sampling()


@dataclass(frozen=True)
class Batch:
    """Some samples, with their unsteered residuals at the steered block."""

    tokens: Tokens
    mask: Mask
    measured: Bool[Tensor, "batch pos"]
    resid: Resid


@dataclass(frozen=True)
class Outcome:
    """What a vector does under both signs, per position, and the gradients of that."""

    gain: float
    """How far each sign moves a sample's expected lexicon score in its own direction."""
    cost: float
    """KL divergence from the unsteered model, plus `nll_rise`."""
    nll_rise: float
    """The rise in the sampled token's expected NLL under the unsteered model."""
    gain_gradient: Vector
    cost_gradient: Vector


class Bench:
    """Runs the blocks above `layer` on fixed samples. Keep attachments aside while using it."""

    def __init__(self, adapter: Adapter, layer: int, pairs: Pairs, seed: int) -> None:
        self._adapter, self._layer = adapter, layer
        self._rng = torch.Generator(adapter.device).manual_seed(seed)
        self.batches = list(self._batches(*_own_samples(adapter, pairs, seed)))
        self._count = sum(int(batch.measured.sum()) for batch in self.batches)
        self._weight, self._bias = adapter.model.W_U.detach(), adapter.model.b_U.detach()

    @torch.no_grad()
    def mean_shift(self, values: Vector) -> Vector:
        """What reaches the unembedding under +`values` less that under −`values`, on average."""
        shifts = [self._hidden(b, values) - self._hidden(b, -values) for b in self.batches]
        return torch.cat(shifts).float().mean(0)

    @torch.no_grad()
    def score_by(self, lexicon: Lexicon, dense: Vector) -> None:
        """Set the lexicon, and keep only the tokens that are likely or that it marks strongly.

        Each sign's gain is measured against how far `dense` moves a sample under that sign.
        """
        hidden = [self._hidden(batch, 0) for batch in self.batches]
        mass = sum(self._log_probs(h[::2]).exp().sum(0) for h in hidden)
        size = min(_VOCABULARY, len(lexicon))
        kept = torch.cat([mass.topk(size).indices, lexicon.abs().topk(size // 4).indices]).unique()  # type: ignore[union-attr]
        self._weight, self._bias, self._lexicon = (
            self._weight[:, kept],
            self._bias[kept],
            lexicon[kept],
        )
        self._plain = [self._log_probs(h) for h in hidden]
        self._units = {sign: self._typical_shift(sign * dense) for sign in (1, -1)}

    @torch.enable_grad()
    def outcome(self, values: Vector) -> Outcome:
        """Measure `values` at its real size."""
        totals = torch.zeros(3, device=values.device)
        gradients = torch.zeros(3, len(values), device=values.device)
        for batch, plain in zip(self.batches, self._plain, strict=True):
            for sign in (1, -1):
                shift = values.clone().requires_grad_()
                terms = self._terms(
                    batch, self._log_probs(self._hidden(batch, sign * shift)), plain, sign
                )
                totals += terms.detach()
                gradients[0] += torch.autograd.grad(terms[0], shift, retain_graph=True)[0]
                gradients[1] += torch.autograd.grad(terms[1] + terms[2], shift)[0]
        gain, divergence, rise = totals.tolist()
        return Outcome(
            gain, max(divergence + rise, divergence / 2), rise, gradients[0], gradients[1]
        )

    @torch.enable_grad()
    def fisher(self, values: Vector) -> Float[Tensor, "d_model d_model"]:
        """The per-position Fisher matrix under ±`values`, from sampled next tokens.

        Position 0 is left out: it is an attention sink, whose response is far from quadratic.
        """
        fisher = torch.zeros(len(values), len(values), device=values.device)
        for batch in self.batches:
            for sign in (1, -1):
                shift = (sign * values).expand(batch.resid.shape).clone().requires_grad_()
                log_probs = self._log_probs(self._hidden(batch, shift))
                drawn = torch.multinomial(log_probs.exp(), 1, generator=self._rng)
                rows = torch.autograd.grad(log_probs.gather(1, drawn).sum(), shift)[0][
                    :, 1:
                ].flatten(0, 1)
                fisher += rows.T @ rows
        return fisher / (2 * self._count)

    def _terms(
        self, batch: Batch, steered: PerToken, plain: PerToken, sign: int
    ) -> Float[Tensor, "3"]:
        moved = _sampled(steered) - _sampled(plain)
        # Diminishing returns favour moving every sample, both ways, over moving a few far.
        relative = sign * self._shifts(batch, moved) / self._units[sign]
        gain = torch.tanh(relative / 2).sum() * _HOW.max_new_tokens
        divergence = (steered.exp() * (steered - plain)).sum() / 2
        return torch.stack([gain, divergence, -(moved * plain).sum() / 2]) / self._count

    def _typical_shift(self, values: Vector) -> Float[Tensor, ""]:
        shifts = []
        for batch, plain in zip(self.batches, self._plain, strict=True):
            steered = self._log_probs(self._hidden(batch, values))
            shifts.append(self._shifts(batch, _sampled(steered) - _sampled(plain)))
        return torch.cat(shifts).abs().mean().clamp(min=1e-30)

    def _shifts(self, batch: Batch, moved: PerToken) -> Float[Tensor, " sample"]:
        """What a change in the next-token probabilities adds to each sample's expected score."""
        scores = moved.new_zeros(batch.measured.shape)
        return scores.masked_scatter(batch.measured, moved @ self._lexicon).sum(1)

    def _hidden(self, batch: Batch, shift: Tensor | int) -> Hidden:
        resid = (batch.resid + shift).to(batch.resid.dtype)
        return self._adapter.hidden_from(batch.tokens, batch.mask, self._layer, resid)[
            batch.measured
        ]

    def _log_probs(self, hidden: Hidden) -> PerToken:
        return torch.addmm(self._bias, hidden, self._weight).log_softmax(-1, dtype=torch.float32)

    def _batches(self, samples: Sequence[Ids], starts: Sequence[int]) -> Iterator[Batch]:
        size = max(1, _BATCH_TOKENS // max(map(len, samples)))
        for first in range(0, len(samples), size):
            tokens, mask = pad(self._adapter, samples[first : first + size])
            start: Int[Tensor, "batch 1"] = tokens.new_tensor(starts[first : first + size])[:, None]
            measured = mask.bool() & (mask.cumsum(-1) >= start)
            with torch.no_grad():
                resid = self._adapter.residuals(tokens, mask, [self._layer])[self._layer]
            yield Batch(tokens, mask, measured, resid)


def _sampled(log_probs: PerToken) -> PerToken:
    return (log_probs / _HOW.temperature).softmax(-1)


def _own_samples(adapter: Adapter, pairs: Pairs, seed: int) -> tuple[list[Ids], list[int]]:
    """Unsteered samples, and how many of each one's tokens count as its prompt.

    They answer the pairs' prompts if there are any. Otherwise they are what the model writes a few
    tokens after the texts of both sides, which keeps them in the domain but free of the templates.
    """
    rng, texts = random.Random(seed), pairs.prompts or pairs.positive + pairs.negative
    how = Sampling(_HOW.max_new_tokens + (0 if pairs.prompts else _OPENING))
    leads = encode(adapter, rng.choices(texts, k=_TOKENS // how.max_new_tokens))
    if pairs.prompts:
        leads = leads[: max(16, 2 * _TOKENS // (max(map(len, leads)) + how.max_new_tokens))]
    keep = min(adapter.n_ctx - how.max_new_tokens, adapter.n_ctx if pairs.prompts else _LEAD)
    rows = [Row(ids[-keep:], noise_key(seed, "", number)) for number, ids in enumerate(leads)]
    bos = tuple(token for token in leads[0][:1] if token == adapter.tokenizer.bos_token_id)
    samples, starts = [], []
    for indices, completions in Engine(adapter, how).run(rows, []):
        for index, completion in zip(indices, completions, strict=True):
            head = rows[index].prompt if pairs.prompts else bos
            samples.append(head + completion.tokens)
            starts.append(
                len(head) if pairs.prompts else min(len(head) + _OPENING, len(samples[-1]))
            )
    return samples, starts
