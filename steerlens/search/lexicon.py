"""A score for every token, from the model and the pairs alone, that stands in for a scorer."""

from collections import defaultdict

import torch
from jaxtyping import Float
from torch import Tensor

from steerlens.extraction.reading import pair_readings
from steerlens.models import Adapter
from steerlens.pairs import Pairs

Lexicon = Float[Tensor, " d_vocab"]
Direction = Float[Tensor, " d_model"]

_EDGE = 1.5  # standard deviations


def word_contrast(adapter: Adapter, pairs: Pairs) -> Direction:
    """The unembedding of the tokens that positive texts use more, less those they use less."""
    read, split = pair_readings(adapter, pairs, "last"), len(pairs.positive)
    excess: dict[int, float] = defaultdict(float)
    for side, sign in ((read[:split], 1), (read[split:], -1)):
        for reading in side:
            for token in set(reading.ids):
                excess[token] += sign / len(side)
    unembedding = adapter.model.W_U.detach()
    columns = unembedding[:, list(excess)].float() - unembedding.mean(1, keepdim=True)
    return columns @ columns.new_tensor(list(excess.values()))


def lexicon(adapter: Adapter, promoted: Direction, words: Direction) -> Lexicon:
    """Score tokens by their cosine with `promoted`, and with `words` as far as the two agree."""
    unembedding = adapter.model.W_U.detach()
    centre, directions = unembedding.mean(1, keepdim=True), torch.stack([promoted, words])
    # Cosines, because common tokens have short unembeddings and would be missed by dot products.
    units = (
        torch.nn.functional.normalize((part - centre).float(), dim=0)
        for part in unembedding.split(8192, 1)
    )
    by_vector, by_words = map(_standard, torch.cat([directions @ unit for unit in units], 1))
    trust = (4 * (by_vector * by_words).mean()).clamp(-1, 1)
    scores = _standard(by_vector + trust * by_words)
    # Middling scores are style, not the concept, and no single rare word may dominate.
    return torch.nn.functional.softshrink(scores, _EDGE).clamp(-_EDGE, _EDGE)


def _standard(scores: Lexicon) -> Lexicon:
    return (scores - scores.mean()) / scores.std().clamp(min=1e-30)
