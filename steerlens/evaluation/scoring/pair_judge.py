"""A judge that is learned from the user's own pairs, by a sentence encoder."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from jaxtyping import Float, Int
from scipy import stats
from torch import Tensor

from steerlens.data import Pairs, check_pairs
from steerlens.data.relations import Flags
from steerlens.engine.text_models import TextModel
from steerlens.errors import InputError, ModelError
from steerlens.evaluation.scoring.scorer import Scorer, Scores
from steerlens.files import PathLike, fetch, reported_as_damage
from steerlens.stats.folds import make_folds

ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
_LEAST_ACCURACY = 0.7
_MOST_LUCK = 0.1  # the chance that a coin would do as well

Embeddings = Float[np.ndarray, "text feature"]
States = Float[Tensor, "text token feature"]
Mask = Int[Tensor, "text token"]  # The padding is on the right.
Pooler = Callable[[States, Mask], Float[Tensor, "text feature"]]


@dataclass(frozen=True)
class PairJudge(Scorer):
    accuracy: float
    """How often it puts a held-out positive text above its negative one."""
    limits: tuple[float, float]
    """The lowest and the highest score of the pairs' own texts. No text scores beyond them."""
    pairs: Pairs = field(repr=False, compare=False)


def pair_judge(
    pairs: Pairs, encoder: PathLike = ENCODER, *, name: str = "pairs", device: str | None = None
) -> PairJudge:
    """Score a text by where it lies between the negative texts, at 0, and the positive, at 1.

    It reads the responses alone, and knows nothing of the steered model. It refuses pairs whose
    sides it cannot tell apart when they are held out. `encoder` is a Hub name or a folder.
    """
    from transformers import AutoModel

    check_pairs(pairs)
    reader = TextModel(AutoModel, encoder, "a sentence encoder", device)
    if missing := [key for key in reader.missing if "pooler" not in key]:
        raise ModelError(f"{encoder} lacks weights, such as {missing[0]}. Name a sentence encoder.")
    pool = pooling_of(reader.name)
    embedded = _embed(reader, pool, [t.response.strip() or t.question for t in pairs.texts])
    accuracy = _held_out_accuracy(embedded, pairs)
    origin, axis = _axis(embedded, np.arange(len(embedded)) < len(pairs.positive))
    examples = (embedded - origin) @ axis
    limits = float(examples.min()), float(examples.max())

    def score(texts: list[str]) -> Scores:
        # A loop of one telling word lies further along the axis than any sentence does.
        return np.clip((_embed(reader, pool, texts) - origin) @ axis, *limits)

    about = f"{encoder} on {len(embedded):,} texts, with a held-out accuracy of {accuracy:.2f}"
    return PairJudge(name, score, accuracy, limits, pairs, about=about, follow=reader.follow)


def _embed(reader: TextModel, pool: Pooler, texts: list[str]) -> Embeddings:
    """At unit length. A text past the encoder's limit is read in pieces, weighted by length."""
    pieces = reader.tokenizer(
        texts, truncation=True, max_length=reader.limit, return_overflowing_tokens=True
    )
    rows = [ids or [0] for ids in pieces["input_ids"]]
    pooled = reader.run(rows, lambda output, mask: pool(output.last_hidden_state.float(), mask))
    sums = pooled.double() * torch.tensor([len(ids) for ids in rows], device="cpu")[:, None]
    owners = torch.tensor(pieces["overflow_to_sample_mapping"], device="cpu")
    whole = sums.new_zeros(len(texts), sums.shape[1]).index_add_(0, owners, sums)
    return torch.nn.functional.normalize(whole).numpy()


def _axis(embedded: Embeddings, positive: Flags) -> tuple[np.ndarray, np.ndarray]:
    origin = embedded[~positive].mean(0)
    difference = embedded[positive].mean(0) - origin
    return origin, difference / max(difference @ difference, 1e-12)


def _held_out_accuracy(embedded: Embeddings, pairs: Pairs) -> float:
    """Within pairs or, if the texts are unpaired, between any two from opposite sides."""
    remedy = "Give more pairs, whose sides differ in meaning, or use another scorer."
    for candidate in (pairs.with_template_groups(), pairs):
        related = candidate.relations()
        if folds := make_folds(related, np.random.default_rng(0)):
            break
    else:
        raise InputError(f"Too few of these pairs are unrelated to check a judge on. {remedy}")
    scores, positive = np.empty(len(embedded)), related.positive
    for train, test in folds:
        origin, axis = _axis(embedded[train], positive[train])
        scores[test] = (embedded[test] - origin) @ axis
    if candidate.paired:
        wins = scores[positive] > scores[~positive] + 1e-6
        accuracy = float(wins.mean())
        luck = stats.binomtest(int(wins.sum()), len(wins), alternative="greater").pvalue
    else:
        test = stats.mannwhitneyu(scores[positive], scores[~positive], alternative="greater")
        accuracy, luck = float(test.statistic / positive.sum() / (~positive).sum()), test.pvalue
    if accuracy < _LEAST_ACCURACY or luck > _MOST_LUCK:
        raise InputError(
            f"A judge cannot tell these sides apart: its held-out accuracy on {len(pairs):,} "
            f"pairs is {accuracy:.2f}, which could be chance. {remedy}"
        )
    return accuracy


def _mean(states: States, weights: Mask) -> Float[Tensor, "text feature"]:
    return (states * weights[..., None]).sum(1) / weights.sum(1, keepdim=True)


_POOLS: dict[str, Pooler] = {
    "cls": lambda states, mask: states[:, 0],
    "max": lambda states, mask: states.masked_fill(mask[..., None] == 0, -torch.inf).amax(1),
    "mean": _mean,
    "mean_sqrt_len": lambda states, mask: _mean(states, mask) * mask.sum(1, keepdim=True).sqrt(),
    "weightedmean": lambda states, mask: _mean(states, mask.cumsum(1) * mask),
    "lasttoken": lambda states, mask: states[range(len(mask)), mask.sum(1) - 1],
}


def pooling_of(encoder: str) -> Pooler:
    """The encoder's own pooling, or the mean if it records none."""
    remedy = "Check that its modules.json and its pooling's config.json are complete."
    with reported_as_damage(encoder, "an encoder that says how it pools its tokens", remedy):
        modes = _recorded_modes(encoder)
    if not modes or not _POOLS.keys() >= set(modes):
        raise ModelError(
            f"{encoder} pools its tokens by {modes}. Name an encoder that uses one of "
            f"{', '.join(_POOLS)}."
        )
    return lambda states, mask: torch.cat([_POOLS[mode](states, mask) for mode in modes], -1)


def _recorded_modes(encoder: str) -> list[str]:
    listing = fetch(encoder, ["modules.json"]) / "modules.json"
    modules = json.loads(listing.read_bytes()) if listing.exists() else []
    paths = [module["path"] for module in modules if module["type"].endswith(".Pooling")]
    if not paths:
        return ["mean"]
    file = f"{paths[0]}/config.json"
    config = json.loads((fetch(encoder, [file]) / file).read_bytes())
    if named := config.get("pooling_mode"):
        modes = [named] if isinstance(named, str) else named
    else:  # Older files have a flag for each, such as pooling_mode_cls_token.
        modes = [key for key, used in config.items() if used and key.startswith("pooling_mode_")]
    return [re.sub(r"^pooling_mode_|_tokens?$", "", mode) for mode in modes]
