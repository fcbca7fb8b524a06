"""`Settings`: every choice that the search makes about its own effort."""

from dataclasses import dataclass

from steerlens.errors import check_count


@dataclass(frozen=True)
class Settings:
    steps: int
    """How many times the search goes over its samples."""
    seed: int
    samples: int = 96
    held_out: float = 0.2
    """The share of the samples that only judges what was found."""
    batch: int = 4
    """Samples in one update."""
    vocabulary: int = 6144
    """While searching, only the logits of this many likely tokens are computed."""
    learning_rate: float = 0.5
    """Adam's, as a share of the best length for a first step."""
    draws: int = 6
    """Next tokens drawn at each position, for the Fisher matrix."""
    sketch: int = 2048
    """The rows into which single tokens' gradients are folded, for the Fisher matrix."""
    ridge: float = 0.3
    """What is added to its diagonal, as a share of each block's median entry there."""
    finalists: int = 4
    """The last few choices of signs, which compete on the held-out samples."""
    rehearsals: int = 64
    """Real generations for each sign, in one of `train`'s rounds."""

    def __post_init__(self) -> None:
        for name in ("steps", "seed"):
            vars(self)[name] = check_count(name, getattr(self, name), 0)
