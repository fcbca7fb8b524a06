"""What stands in for each direction, tensor and part in one draw of a random control."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from jaxtyping import Bool, Float
from torch import Tensor

from steerlens.engine import noise_key
from steerlens.errors import InputError
from steerlens.models import Adapter, has_place
from steerlens.sites import Component
from steerlens.steering import Intervention
from steerlens.steering.operations import KnockOut
from steerlens.vectors import SteeringVector

Values = Float[Tensor, " width"]
Shuffled = Callable[[SteeringVector, torch.Generator], Values]
"""The mean difference at a vector's place, under shuffled labels."""


class RandomDraw:
    """One draw of a `kind` for `steering`. `which` is the seed, its name and the draw's number."""

    def __init__(
        self,
        adapter: Adapter,
        steering: Intervention,
        kind: str,
        which: tuple[int, str, int],
        shuffled: Shuffled,
    ) -> None:
        self._adapter, self._steering, self._kind = adapter, steering, kind
        self._which, self._shuffled = which, shuffled
        self._rng, self._tensors = self._generator("others"), dict[int, Tensor]()
        operations = [edit.operation for edit in steering.edits]
        self._taken = {each.part for each in operations if isinstance(each, KnockOut)}

    def vector(self, vec: SteeringVector) -> SteeringVector:
        # One shuffle of the labels serves a whole band, as one labelling made the real one.
        # Vectors at one place each get their own, or else their span would collapse.
        shuffles = self._kind == "shuffled"
        peers = [each for each in self._steering.vectors if not shuffles or each.place == vec.place]
        rng, used = self._generator(peers.index(vec)), _used_heads(vec)
        values = torch.zeros_like(vec.values)
        if shuffles:
            values[used] = self._shuffled(vec, rng).float()[used]
        elif self._kind == "random":
            noise = torch.randn(int(used.sum()), generator=rng, dtype=torch.float32, device="cpu")
            values[_other_heads(vec, used, rng)] = noise
        else:
            order = torch.randperm(int(used.sum()), generator=rng, device="cpu")
            values[_other_heads(vec, used, rng)] = vec.values[used][order]
        if vec.norm and not values.any():
            raise InputError("These pairs give no shuffled-label vector. Give more pairs.")
        return vec.replace(
            values=values * (vec.norm and vec.norm / values.norm()),
            kind=self._kind if used.all() and self._kind != "random_support" else "mixed",
            **dict.fromkeys(("method", "split_half", "fingerprint")),
        )

    def tensor(self, like: Tensor) -> Tensor:
        """Each row points anywhere, and keeps its norm."""
        if id(like) not in self._tensors:
            noise = torch.randn(like.shape, generator=self._rng, device="cpu").to(like)
            self._tensors[id(like)] = F.normalize(noise, dim=-1) * like.norm(dim=-1, keepdim=True)
        return self._tensors[id(like)]

    def component(self, part: Component) -> Component:
        """Another of its kind, anywhere in the model."""
        heads = [None] if part.head is None else range(self._adapter.n_heads)
        alike = [Component(part.kind, n, h) for n in range(self._adapter.n_layers) for h in heads]
        free = [
            other
            for other in alike
            if str(other) not in self._taken and has_place(self._adapter, other.place)
        ]
        if not free:
            raise InputError(
                f"The model has too few other {part.kind}s for a control of as many. Knock out "
                "fewer, or leave controls out."
            )
        chosen = free[int(torch.randint(len(free), (), generator=self._rng, device="cpu"))]
        self._taken.add(str(chosen))
        return chosen

    def _generator(self, purpose: object) -> torch.Generator:
        seed, name, number = self._which
        key = noise_key(seed, f"{name}:{self._kind}:{purpose}", number)
        return torch.Generator().manual_seed(key % 2**32)


def _used_heads(vec: SteeringVector) -> Bool[Tensor, " width"]:
    """The coordinates of the heads in which it acts. At other sites than "z", that is all."""
    by_head = vec.values.view(vec.n_heads or 1, -1)
    return (by_head.any(1, keepdim=True) | (vec.norm == 0)).expand_as(by_head).flatten()


def _other_heads(
    vec: SteeringVector, used: Bool[Tensor, " width"], rng: torch.Generator
) -> Bool[Tensor, " width"]:
    """As many heads as are `used`, and others as far as there are any."""
    if used.all():
        return used
    by_head = used.view(vec.n_heads or 1, -1)
    order = (torch.rand(len(by_head), generator=rng, device="cpu") + by_head[:, 0]).argsort()
    chosen = torch.zeros_like(by_head)
    chosen[order[: by_head[:, 0].sum()]] = True
    return chosen.flatten()
