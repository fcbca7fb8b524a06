"""What the laws range over. A new model, operation or token choice joins them by one line here."""

import random
from dataclasses import dataclass
from functools import cache, cached_property

import torch
from jaxtyping import Float
from torch import Tensor

import steerlens as sl
from steerlens.models import adapt
from steerlens.steering.edit import Edit
from steerlens.steering.operation import Operation
from tests import tiny

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
PROMPTS = ["the room was, as ever, very", "we sat down, as ever, and it was", "as ever, it was"]
ASKED = sl.Pairs(
    [f"{prompt} good and warm" for prompt in PROMPTS],
    [f"{prompt} bad, too" for prompt in PROMPTS],
    prompts=PROMPTS,
)
PLAIN = sl.Pairs([*map(str, ASKED.positive)], [*map(str, ASKED.negative)])
LEVELS = sl.builtin_prompts()[:6]
LABELLED = sl.Pairs.builtin()[::13]


class LowRank(Operation):
    """x + (x · readersᵀ) · writers. It is all that a new kind of edit needs."""

    readers: Float[Tensor, "rank width"]
    writers: tuple[sl.SteeringVector, ...]
    mode, sized = "low rank", ("writers",)

    def apply(self, x):
        writers = torch.stack([writer.values for writer in self.writers])
        return x + x @ self.readers.to(x).T @ writers.to(x)


def low_rank(vec, positions=None):
    other = vec.replace(values=vec.values.roll(5))
    operation = LowRank(torch.stack([vec.unit.roll(9), vec.unit.roll(17)]), (vec, other))
    return sl.Intervention.of([Edit.of(operation, (vec.layer,), (vec.site,), positions)])


def with_a_hook(model):
    """Any hook sends a model down the general path."""
    adapt(model).blocks[0].register_forward_hook(lambda *_: None)
    return model


def of_mode(**options):
    return lambda model, vec, at: sl.Intervention(vec, positions=at, **options)


def one_head(model, vec, at):
    head = vec.replace(site="z", n_heads=4, resid_norm=1).at_heads(int(vec.values.argmax()) % 4)
    return sl.Intervention(head, positions=at)


def knocked_out(texts):
    def make(model, vec, at):
        chance = int(vec.values.argmax())
        return sl.knock_out(model, f"head {chance % 3}.{chance // 3 % 4}", texts, positions=at)

    return make


def once_it_fires(model, vec, at):
    watched = vec.replace(values=vec.values.roll(3), layer=0)
    watcher = sl.monitor(model, watched, negatives=sl.builtin_prompts()[:20], fpr=0.9)
    return sl.Intervention(vec, when=watcher, positions=at)


def projected_level(model, vec, at):
    level = sl.project(model, vec, LEVELS).mean()
    return sl.Intervention(vec, mode="ablate", sites="all", to=level, positions=at)


MODELS = {
    "bridge": lambda: tiny.build("llama", device=DEVICE),
    "general path": lambda: with_a_hook(tiny.build("llama", device=DEVICE)),
    "massive commas": lambda: tiny.bridged(tiny.with_massive(",", "gpt2").to(DEVICE)),
    "plain": lambda: tiny.build("plain-qwen2", device=DEVICE),
    "plain, general path": lambda: with_a_hook(tiny.build("plain-gpt2", device=DEVICE)),
    "peft": lambda: tiny.build("peft-llama", device=DEVICE),
    "gpt1": lambda: tiny.build("gpt1", device=DEVICE),
}
OPERATIONS = {
    "add": of_mode(),
    "add, keeping the norm": of_mode(keep_norm=True),
    "clamp": of_mode(mode="clamp"),
    "ablate": of_mode(mode="ablate", layers="all"),
    "ablate to texts": of_mode(mode="ablate", to=LEVELS),
    "ablate to a projection": projected_level,
    "cap": of_mode(mode="cap", limit=LEVELS, quantile=0.2),
    "function": of_mode(mode=lambda x, v: x + v * x[:, :1].tanh()),
    "one head": one_head,
    "knock out": knocked_out(None),
    "knock out to the mean": knocked_out(LEVELS),
    "erase": lambda model, vec, at: sl.eraser(model, LABELLED, 1, site=vec.site, positions=at),
    "low rank": lambda model, vec, at: low_rank(vec, at),
    "once a monitor fires": once_it_fires,
}
SITES = ["resid_pre", "attn_out", "resid_mid", "mlp_out", "resid_post"]
TOKENS = [
    None,
    "all",
    "prompt",
    "response",
    -1,
    slice(2, -1),
    sl.Tokens.new(2),
    sl.Tokens.matching("as ever"),
    sl.Tokens.after(" was"),
    sl.Tokens.before(" and"),
    sl.Tokens.where(lambda strings: [1, 2]),
]


def negated_values(model):
    model.blocks[0].attn.W_V.data[0] *= -1


def swapped_rows(model):
    weight = next(part for part in adapt(model).blocks[1].parameters() if part.ndim == 2)
    weight.data[[0, 1]] = weight.data[[1, 0]]


def unembedding_bias(model):
    model.unembed.b_U.data += torch.linspace(0, 3, tiny.VOCAB, device=DEVICE)


def larger_epsilon(model):
    model.cfg.eps = 0.5


def more_tokens(model):
    torch.manual_seed(0)
    model.resize_token_embeddings(tiny.VOCAB + 8, mean_resizing=False)


def one_block_fewer(model):
    del model.model.layers[2]
    model.config.num_hidden_layers -= 1


CHANGES = [
    ("neox", negated_values),
    ("gpt2", negated_values),
    ("neox", swapped_rows),
    ("plain-neox", swapped_rows),
    ("llama", unembedding_bias),
    *[("gpt2", larger_epsilon)] * tiny.TL3,  # Version 4 does not read it.
    ("plain-llama", more_tokens),
    ("plain-llama", one_block_fewer),
    ("peft-llama", lambda model: model.base_model.disable_adapter_layers()),
]


@cache
def model_of(name):
    return MODELS[name]()


@dataclass(frozen=True)
class Case:
    kind: str
    operation: str
    site: str
    tokens: object
    pairs: sl.Pairs
    seed: int

    @property
    def model(self):
        return model_of(self.kind)

    @property
    def adapter(self):
        return adapt(self.model)

    @cached_property
    def vec(self):
        return tiny.vector(1, self.seed, site=self.site)

    @cached_property
    def steering(self):
        return OPERATIONS[self.operation](self.model, self.vec, self.tokens)

    def __str__(self):
        return f"{self.kind}; {self.operation}; {self.site}; {self.tokens!r}"


def drawn(seed):
    """A case for each model and operation, with the rest drawn at random."""
    rng = random.Random(seed)
    return [
        Case(kind, name, rng.choice(SITES), rng.choice(TOKENS), rng.choice([ASKED, PLAIN]), number)
        for kind in MODELS
        for number, name in enumerate(OPERATIONS)
    ]
