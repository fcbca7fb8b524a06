"""Each function that runs a model, on a small and a large input, with its hand-written twin."""

import random
from dataclasses import dataclass
from functools import cached_property, partial

import baselines
import torch
from measuring import BLOCKS, MODELS
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForCausalLM

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.engine import Request
from steerlens.engine.products import quicken
from steerlens.fitting.search.search import Objective, Teacher
from steerlens.fitting.search.trials import Trials
from steerlens.models import adapt

PROMPTS = sl.builtin_prompts()
SYSTEM = (
    "You answer questions for the visitors of a small town on the coast. The town has a harbour, "
    "a market on Saturdays, two museums, a long beach and a railway station with one train an "
    "hour. Most visitors stay for a weekend, and many of them bring children or dogs. Say what "
    "you think in a few plain sentences, and do not make up prices or opening hours. If you do "
    "not know something, say so, and send them to the information desk that stands next to the "
    "old town hall."
)
QUESTIONS = [
    "What do you think of the harbour these days?",
    "How was the market when you last went there?",
    "Is the beach worth a visit in the winter?",
    "Tell me about the food near the railway station.",
    "Would you spend a whole afternoon in the museums?",
    "Describe the weather that we should expect in May.",
    "Are the hotels by the water any good now?",
    "Give me your opinion of the evening train service.",
]
STRENGTHS = [0.05, 0.1, 0.15, 0.2, 0.25]  # With both signs and the baseline, 11 conditions.


@dataclass
class Bench:
    """One model, both as steerlens loads it and as plain transformers does."""

    name: str
    device: torch.device

    @cached_property
    def model(self):
        return sl.load_model(MODELS[self.name], device=self.device)

    @cached_property
    def plain(self):
        plain = AutoModelForCausalLM.from_pretrained(MODELS[self.name], dtype=torch.float32)
        quicken(plain.to(self.device))
        return plain.requires_grad_(False)

    @cached_property
    def vec(self):
        layer = BLOCKS[self.name]
        return sl.extract(self.model, sl.Pairs.builtin(), layers=layer)[layer].with_strength(0.25)

    def rows(self, texts):
        return encode(adapt(self.model), texts)

    def shifts(self, vectors):
        signed = [sign * vec.values for vec in vectors for sign in (1, -1)]
        return torch.stack([0 * signed[0], *signed]).to(self.device)

    def passages(self, count, length):
        """Texts of `length` tokens that have no opening in common."""
        for seed in range(count):
            words = " ".join([PROMPTS[seed % 96], *random.Random(seed).choices(PROMPTS, k=length)])
            yield self.model.tokenizer.decode(self.model.tokenizer.encode(words)[:length])


def extract(bench, concept, count=200, system=None):
    pairs = sl.Pairs.builtin(concept)[:count]
    pairs = sl.chat_pairs(bench.model, pairs, system=system) if system else pairs
    by_hand = partial(baselines.hand_extract, bench.plain, bench.rows(pairs.texts))
    return partial(sl.extract, bench.model, pairs), by_hand


def extract_gradient(bench, count):
    pairs = sl.Pairs.builtin()[:count]
    by_hand = partial(baselines.hand_gradients, bench.plain, bench.rows(pairs.texts))
    return partial(sl.extract, bench.model, pairs, method="gradient"), by_hand


def activations(bench, count, length):
    texts = list(bench.passages(count, length))
    by_hand = partial(baselines.hand_extract, bench.plain, bench.rows(texts))
    return partial(sl.activations, bench.model, texts), by_hand


def at_every_token(function, bench, count, length):
    """`project` or `calibrate`, which keep one number a token at one block."""
    texts, unit = list(bench.passages(count, length)), bench.vec.unit.to(bench.device)
    how = [bench.vec.layer], lambda output, _: (output @ unit).flatten()
    by_hand = partial(baselines.hand_read, bench.plain, bench.rows(texts), *how)
    return partial(function, bench.model, bench.vec, texts), by_hand


def probe(bench, count):
    pairs, layer = sl.Pairs.builtin("formality")[:count], bench.vec.layer
    read = partial(baselines.hand_read, bench.plain, bench.rows(pairs.texts), [layer])
    pipeline = make_pipeline(StandardScaler(), LogisticRegression(max_iter=2000))

    def by_hand():
        features = read(baselines.last_token)[layer].cpu().double().numpy()
        labels = [n % 2 for n in range(len(features))]
        for _ in ("real labels", "shuffled labels"):
            cross_val_score(pipeline, features, labels, cv=9)

    return partial(sl.probe, bench.model, pairs, layers=layer), by_hand


def rogue_channels(bench, count):
    pairs = sl.Pairs.builtin()[:count]
    by_hand = partial(baselines.hand_extract, bench.plain, bench.rows(pairs.texts))
    return partial(sl.rogue_channels, bench.model, pairs), by_hand


def logit_lens(bench, count):
    vec, rows = bench.vec, bench.rows(PROMPTS[:count])
    by_hand = partial(
        baselines.hand_lens, bench.plain, rows, vec.layer, vec.values.to(bench.device)
    )
    return partial(sl.logit_lens, bench.model, vec, PROMPTS[:count]), by_hand


def generate(bench, count):
    vec, rows = bench.vec, bench.rows(PROMPTS[:count])
    shift = vec.values.to(bench.device)
    by_hand = partial(baselines.hand_generate, bench.plain, rows, vec.layer, shift)
    return partial(sl.generate, bench.model, PROMPTS[:count], vec), by_hand


def stream(bench, new_tokens):
    vec, rows = bench.vec, bench.rows(PROMPTS[:1])
    shift = vec.values.to(bench.device)
    by_hand = partial(baselines.hand_generate, bench.plain, rows, vec.layer, shift, new_tokens)
    return lambda: list(sl.stream(bench.model, PROMPTS[0], vec, max_new_tokens=new_tokens)), by_hand


def persona_pairs(bench, count):
    systems = ("You love everything.", "You hate everything.")
    prompts = [
        p for s in systems for p in sl.chat_prompts(bench.model, QUESTIONS[:count], system=s)
    ]
    nothing = torch.zeros(bench.vec.d_model, device=bench.device)
    by_hand = partial(baselines.hand_generate, bench.plain, bench.rows(prompts), 0, nothing)
    ours = partial(sl.persona_pairs, bench.model, *systems, QUESTIONS[:count], max_new_tokens=24)
    return ours, by_hand


def nll(bench, count):
    endings = [f" {text}" for text in bench.passages(count, 24)]
    rows = bench.rows([prompt + end for prompt, end in zip(PROMPTS, endings, strict=False)])
    by_hand = partial(baselines.hand_nll, bench.plain, rows, 24)
    return partial(sl.nll, bench.model, PROMPTS[:count], endings), by_hand


def judge(bench, count):
    texts, question = list(bench.passages(count, 24)), "Is the response cheerful?"
    form = "<prompt>\nGo on.\n</prompt>\n<response>\n{}\n</response>\n\n"
    asked = [form.format(text) + f"{question} Answer yes or no." for text in texts]
    rows = [(*ids, 0) for ids in bench.rows(sl.chat_prompts(bench.model, asked))]
    ours = partial(sl.judge(bench.model, question), texts, ["Go on."] * count)
    return ours, partial(baselines.hand_nll, bench.plain, rows, 1)


def sweep(bench, count, chat=False, variants=4):
    """The study's kind: variants of one vector with both signs, and the baseline."""
    vec = bench.vec
    vectors = [vec, *(make(k) for k in (96, 12) for make in (vec.top_k, vec.one_bit))]
    vectors = vectors[: 1 + variants]
    prompts = PROMPTS[:count]
    if chat:
        prompts = sl.chat_prompts(bench.model, QUESTIONS[:count], system=SYSTEM)
    ours = partial(sl.sweep, bench.model, vectors, prompts, positions="response" if chat else "all")
    given = bench.plain, bench.rows(prompts), vec.layer
    shifts, decode = bench.shifts(vectors), bench.model.tokenizer.decode
    if bench.name == "gpt1":  # transformers has no cache for it, and each condition costs the same.
        return ours, partial(baselines.study_loop, *given, shifts[0], decode), len(shifts)
    return ours, partial(baselines.hand_sweep, *given, shifts, decode, -1 if chat else 0)


def chosen_tokens(bench, positions):
    """In place of a hand-written twin, the same sweep with `positions="response"`."""
    ours, _ = sweep(bench, 24)
    return partial(ours, positions=positions), partial(ours, positions="response")


def tune(bench, count):
    """By hand, every strength runs on every prompt."""
    shifts = bench.shifts([bench.vec.with_strength(strength) for strength in STRENGTHS])
    given = bench.plain, bench.rows(PROMPTS[:count]), bench.vec.layer, shifts
    by_hand = partial(baselines.hand_sweep, *given, bench.model.tokenizer.decode, 0)
    return partial(sl.tune, bench.model, bench.vec, PROMPTS[:count], strengths=STRENGTHS), by_hand


def evaluate(bench, count, positions):
    asked = [f"{text} Answer: (" for text in bench.passages(count, 96)]
    pairs = sl.Pairs(*([text + letter for text in asked] for letter in "AB"), prompts=asked)
    letters = bench.model.tokenizer.convert_tokens_to_ids(["A", "B"])
    answers = torch.tensor([letters] * count, device=bench.device)
    shifts = bench.shifts([bench.vec.with_strength(strength) for strength in STRENGTHS])
    given = bench.plain, bench.rows(asked), answers, bench.vec.layer, shifts
    options = {"strengths": STRENGTHS, "positions": positions, "neutral": False}
    by_hand = partial(baselines.hand_margins, *given, 0 if positions == "all" else -1)
    return partial(sl.evaluate, bench.model, bench.vec, pairs, **options), by_hand


def search_step(bench, count):
    """One gradient of the objective, which is what the search spends its time on."""
    vec, rows = bench.vec, bench.rows(list(bench.passages(count, 30)))
    samples = [Request(ids[:5], continuation=ids[5:]) for ids in rows]
    trials = Trials.at(adapt(bench.model), [vec.place]).narrowed(torch.arange(6144))
    objective = Objective(trials, Teacher.steered(trials, vec.values[None]), samples)
    ours = partial(objective.outcome, samples, vec.values[None] / 2, pull=1)
    head, shift = bench.plain.get_output_embeddings().weight[:6144], vec.values.to(bench.device)
    given = [ids[:-1] for ids in rows]
    return ours, partial(baselines.hand_search_step, bench.plain, given, vec.layer, shift, head)


def case(model, function, *arguments, **options):
    return model, lambda bench: function(bench, *arguments, **options)


def project(bench, *size):
    return at_every_token(sl.project, bench, *size)


def calibrate(bench, *size):
    return at_every_token(sl.calibrate, bench, *size)


CASES = {
    "extract: 8 pairs": case("gpt2", extract, "sentiment", 8),
    "extract: sentiment": case("gpt2", extract, "sentiment"),
    "extract: food": case("gpt2", extract, "food"),
    "extract: 48 chat pairs, one system prompt": case("smollm2", extract, "food", 48, SYSTEM),
    "extract, gradient: 8 pairs": case("gpt2", extract_gradient, 8),
    "extract, gradient: 100 pairs": case("gpt2", extract_gradient, 100),
    "activations: 1 text of 16 tokens": case("gpt2", activations, 1, 16),
    "activations: 32 texts of 100 tokens": case("gpt2", activations, 32, 100),
    "calibrate: 4 texts of 16 tokens": case("gpt2", calibrate, 4, 16),
    "calibrate: 32 texts of 100 tokens": case("gpt2", calibrate, 32, 100),
    "project: 1 text of 16 tokens": case("gpt2", project, 1, 16),
    "project: 4 texts of 1,000 tokens": case("gpt2", project, 4, 1000),
    "probe: 40 pairs": case("gpt2", probe, 40),
    "probe: 200 pairs": case("gpt2", probe, 200),
    "rogue_channels: 20 pairs": case("gpt2", rogue_channels, 20),
    "rogue_channels: 200 pairs": case("gpt2", rogue_channels, 200),
    "logit_lens: 2 prompts": case("gpt2", logit_lens, 2),
    "logit_lens: 96 prompts": case("gpt2", logit_lens, 96),
    "generate: 1 prompt": case("gpt2", generate, 1),
    "generate: 1 prompt, SmolLM2": case("smollm2", generate, 1),
    "generate: 64 prompts": case("gpt2", generate, 64),
    "stream: 8 tokens": case("gpt2", stream, 8),
    "stream: 128 tokens": case("gpt2", stream, 128),
    "persona_pairs: 1 question": case("smollm2", persona_pairs, 1),
    "persona_pairs: 8 questions": case("smollm2", persona_pairs, 8),
    "nll: 1 text": case("gpt2", nll, 1),
    "nll: 96 texts": case("gpt2", nll, 96),
    "judge: 1 text": case("smollm2", judge, 1),
    "judge: 32 texts": case("smollm2", judge, 32),
    "sweep: 3 conditions, 2 prompts": case("gpt2", sweep, 2, variants=0),
    "sweep: GPT-2": case("gpt2", sweep, 24),
    "sweep: Pythia": case("pythia", sweep, 24),
    "sweep: SmolLM2": case("smollm2", sweep, 24),
    "sweep: chat": case("smollm2", sweep, 8, chat=True),
    "sweep: GPT-1, as replicate runs it": case("gpt1", sweep, 24),
    "tokens: the first 5": case("gpt2", chosen_tokens, sl.Tokens.new(5)),
    "tokens: after a trigger": case("gpt2", chosen_tokens, sl.Tokens.after(" the")),
    "tune: 6 prompts": case("gpt2", tune, 6),
    "tune: 24 prompts": case("gpt2", tune, 24),
    "evaluate: 2 questions": case("gpt2", evaluate, 2, "all"),
    "evaluate: 32 questions, all": case("gpt2", evaluate, 32, "all"),
    "evaluate: 32 questions, response": case("gpt2", evaluate, 32, "response"),
    "search: a step on 4 samples": case("gpt2", search_step, 4),
    "search: a step on 48 samples": case("gpt2", search_step, 48),
}
