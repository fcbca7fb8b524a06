"""A stand-in for a scorer: how much each token belongs to the concept, by three witnesses.

They are what a vector promotes, what the gradient of the pairs' likelihood promotes, and which
tokens resemble the pairs' own words. Their errors differ, so their sum beats each of them.
"""

import torch
import torch.nn.functional as F
from jaxtyping import Float
from torch import Tensor

from steerlens.fitting.search.objective import PLENTY, Shares
from steerlens.fitting.search.samples import Examples

Rows = Float[Tensor, "text feature"]

_UNRELATED, _RELATED = 0.1, 0.25  # correlations between a vector's witness and the pairs'
_SHUFFLES = 4000


def promotion(plus: Shares, minus: Shares) -> Shares:
    """How much more often each token comes under one sign than under the other."""
    return _standard((plus.clamp(min=1e-30) / minus.clamp(min=1e-30)).log().cpu())


def word_contrast(examples: Examples, d_vocab: int) -> Float[Tensor, " d_vocab"]:
    """For each token, the share of positive texts that have it, less that of negative texts."""
    contrast = torch.zeros(d_vocab, dtype=torch.float32)
    for sign, side in ((1, examples.positive), (-1, examples.negative)):
        for ids, start in side:
            contrast[list(set(ids[start:] if start > 1 else ids))] += sign / len(side)
    return contrast


def resemblance(readers: Float[Tensor, "token d_model"], contrast: Shares) -> Shares:
    """How like the contrasted words each token is, by its whitened row of the unembedding."""
    centred = readers - readers.mean(0)
    covariance = centred.T @ centred
    covariance.diagonal().add_(1e-3 * covariance.diagonal().mean())
    root = torch.linalg.cholesky(covariance)
    white = F.normalize(torch.linalg.solve_triangular(root, centred.T, upper=False).T, dim=1)
    return _standard(white @ (contrast @ white))


def chance_of_difference(rows: Rows, examples: Examples, seed: int) -> float:
    """How often the sides' mean rows lie as far apart when the labels are shuffled."""
    rng, count = torch.Generator().manual_seed(seed), len(examples.positive)
    others = len(rows) - count
    weights = rows.new_tensor([1 / count] * count + [-1 / others] * others)
    luck = torch.rand(_SHUFFLES, len(rows), generator=rng, dtype=rows.dtype)
    if examples.paired:
        shuffled = weights * (luck[:, :count] < 0.5).repeat(1, 2).mul(2).sub(1)
    else:
        shuffled = weights[luck.argsort(1)]
    distances = (torch.cat([weights[None], shuffled]) @ rows).norm(dim=1)
    return float((distances >= distances[0] * (1 - 1e-5)).float().mean())


def relatedness(of_vector: Shares, of_pairs: Shares) -> float:
    """1 if a vector does what the pairs say, −1 if the opposite, and 0 if something else."""
    correlation = torch.corrcoef(torch.stack([of_vector, of_pairs]))[0, 1].nan_to_num()
    clear = ((correlation.abs() - _UNRELATED) / (_RELATED - _UNRELATED)).clamp(0, 1)
    return float(correlation.sign() * clear)


def centred(scores: Shares, share: Shares) -> Shares:
    """Shift scores so that moving probability from common tokens to rare ones gains nothing."""
    weights = share.cpu() / (1 + share.cpu() / PLENTY)
    return scores - scores @ weights / weights.sum()


def _standard(scores: Shares) -> Shares:
    return (scores - scores.median()) / scores.std().clamp(min=1e-30)
