from contextlib import ExitStack

import numpy as np
import pytest
import torch

import steerlens as sl
from steerlens.data.concepts import builtin_questions
from steerlens.data.tokenizing import encode
from steerlens.fitting.search import distillation
from steerlens.models import adapt
from tests import naive, tiny

QUESTIONS = [" ".join(prompt.split()[:3]) for prompt in sl.builtin_prompts()[:20]]
GLAD, SAD = "be very glad", "oh no, so sad"


def distil(model, system=GLAD, questions=QUESTIONS, **options):
    return sl.distil(model, system, questions, **{"max_new_tokens": 8, "steps": 1} | options)


def table(family, prompt, answer, vectors=()):
    plain = tiny.reference(family)
    with ExitStack() as hooks:
        for vec in vectors:
            shift = lambda x, vec=vec: x + vec.values  # noqa: E731
            hooks.enter_context(naive.at_site(plain, vec.layer, "resid_post", shift))
        return naive.log_probs(plain, [*prompt, *answer])[len(prompt) - 1 : -1]


def kl(first, second):
    return float((first.exp() * (first - second)).sum())


@pytest.mark.parametrize(
    ("family", "chat", "system"),
    [("llama", True, GLAD), ("gpt1", False, GLAD), ("gpt2", True, (GLAD, SAD))],
)
def test_the_share_matched_is_that_of_transformers_on_questions_that_were_not_searched(
    tiny_model, monkeypatch, family, chat, system
):
    model, drawn, answers = tiny_model(family), [], distillation.answers
    monkeypatch.setattr(distillation, "answers", lambda *a: drawn.append(answers(*a)) or drawn[0])
    result = distil(model, system, chat=chat)
    searched, held_out = drawn[0]
    assert len({sample.prompt for sample in held_out}) == 3
    assert not {sample.prompt for sample in held_out} & {sample.prompt for sample in searched}

    def rows(prefix):
        if chat:
            return encode(adapt(model), sl.chat_prompts(model, QUESTIONS, system=prefix))
        return encode(adapt(model), [f"{prefix} {q}" if prefix else q for q in QUESTIONS])

    poles = [system] if isinstance(system, str) else system
    prompted = dict(zip(rows(None), zip(*map(rows, poles), strict=True), strict=True))
    before = after = length = 0
    for sample in held_out:
        answer, plain = sample.continuation, table(family, sample.prompt, sample.continuation)
        first, *other = (table(family, prompt, answer) for prompt in prompted[sample.prompt])
        for sign in (1, -1) if other else (1,):
            target = (plain + sign * (first - other[0]) / 2).log_softmax(-1) if other else first
            steered = table(family, sample.prompt, answer, (sign * result.vectors).values())
            before, after = before + kl(target, plain), after + kl(target, steered)
            length += len(answer)
    assert result.matched.estimate == pytest.approx(1 - after / before, abs=2e-3)
    assert result.kl.estimate == pytest.approx(before / length, rel=2e-3)
    assert result.matched.low < result.matched.estimate < result.matched.high <= 1
    assert result.matched.estimate > 0


@pytest.fixture(scope="module")
def distilled(tiny_model):
    return distil(tiny_model("llama"))


def test_it_can_be_scaled_negated_swept_explained_and_saved(tiny_model, distilled, tmp_path):
    model, steering = tiny_model("llama"), distilled.intervention
    prompts, pairs = sl.chat_prompts(model, QUESTIONS), sl.Pairs.builtin()[::29]
    named = {"whole": steering, "half back": -0.5 * steering}
    costs = sl.sweep(model, named, prompts, scorers=tiny.vowels, max_new_tokens=8).summary()["kl"]
    assert costs[0] > 2 * costs[1] > 0
    assert sl.readers(model, steering, sl.chat_pairs(model, pairs)).table["effect"].any()
    assert list(sl.trace(model, steering, prompts).table["norm"] > 0) == [False, True, True]
    steering.save(tmp_path / "glad.safetensors")
    assert sl.load_intervention(tmp_path / "glad.safetensors") == steering
    assert f"{distilled.matched.estimate:.0%}" in repr(distilled)


def test_it_is_repeatable_and_ignores_attachments_and_grad_mode(tiny_model, distilled):
    model = tiny_model("llama")
    with sl.attach(model, tiny.vector(0)), torch.inference_mode():
        assert distil(model) == distilled
    assert all(parameter.grad is None for parameter in model.parameters())


def test_the_general_path_finds_the_same(tiny_model, distilled):
    model = tiny_model("llama")
    model.add_hook("blocks.0.hook_resid_pre", lambda resid, hook: resid)
    assert distil(model).matched == pytest.approx(distilled.matched, abs=0.01)


def test_questions_in_the_template_already_give_the_same(tiny_model, distilled):
    model = tiny_model("llama")
    assert distil(model, questions=sl.chat_prompts(model, QUESTIONS), seed=np.int64(0)) == distilled


def test_signs_in_several_blocks_in_half_precision():
    result = distil(tiny.build("llama", torch.bfloat16), k=9, layers=[0, -2])
    assert sum(vec.k for vec in result.vectors.values()) == 9
    assert set(result.vectors) <= {0, 1}
    back = sl.VectorSet.from_text(result.vectors.to_text())
    assert [vec.values.tolist() for vec in back.values()] == [
        vec.values.tolist() for vec in result.vectors.values()
    ]


def test_its_own_questions_are_not_the_prompts_of_a_sweep():
    asked = [*builtin_questions(chat=True), *builtin_questions(chat=False)]
    assert len(set(asked)) == len(asked) > 250
    assert not set(asked) & set(sl.builtin_prompts())


def test_a_prompt_that_changes_nothing_is_refused(tiny_model, monkeypatch):
    monkeypatch.setattr(distillation, "prefixed", lambda _adapter, text, _prefix: text)
    with pytest.raises(sl.NoEffectError, match="hardly changes"):
        distil(tiny_model(), chat=False)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"system": " "}, "one prompt, or two"),
        ({"system": (GLAD, SAD, "x")}, "one prompt, or two"),
        ({"system": (GLAD, GLAD)}, "the same"),
        ({"questions": QUESTIONS[:3] * 5}, "at least 10 different"),
        ({"chat": False, "template": {"tools": []}}, "none is in use"),
        ({"k": 65}, "k must be"),
        ({"max_new_tokens": 10**4}, "past the model's limit"),
    ],
)
def test_bad_input(tiny_model, options, message):
    with pytest.raises(sl.InputError, match=message):
        distil(tiny_model("llama"), **options)
