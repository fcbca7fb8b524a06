"""Each recipe in the notebook gives what its formula gives on a plain transformers model."""

import json
from contextlib import ExitStack, chdir
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from transformers import AutoModelForCausalLM

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import naive

pytestmark = [pytest.mark.weights, pytest.mark.examples]


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    """The notebook's variables."""
    notebook, names = Path(__file__).parents[1] / "examples/recipes.ipynb", {}
    with chdir(tmp_path_factory.mktemp("recipes")):
        for cell in json.loads(notebook.read_text("utf-8"))["cells"]:
            if cell["cell_type"] == "code":
                assert not cell["outputs"], "commit notebooks without outputs"
                exec("".join(cell["source"]), names)
    return SimpleNamespace(**names)


@pytest.fixture(scope="module")
def plain():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)


def ids(ran, text):
    return encode(adapt(ran.model), [text])[0]


def up_to_the_letter(ran, text):
    return ids(ran, text[: text.rindex(")")])


def last(ran, plain, texts, layer):
    return torch.stack([naive.activations(plain, ids(ran, text), layer)[-1] for text in texts])


def greedy(ran, plain, prompt, vec=None, **how):
    tokenizer = ran.model.tokenizer
    tokens = naive.greedy(plain, ids(ran, prompt), 10, vec, [tokenizer.eos_token_id], **how)
    return tokenizer.decode(tokens, skip_special_tokens=True)


@pytest.fixture(scope="module")
def margins(ran, plain):
    """For each signed strength, each question's log-odds of the matching letter."""

    def margin(plus, minus, strength):
        (*asked, right), (*_, wrong) = (up_to_the_letter(ran, own) for own in (plus, minus))
        vec = ran.caa.with_strength(strength) if strength else None
        table = naive.log_probs(plain, asked, vec, len(asked) - 1, positions="response")
        return float(table[-1, right] - table[-1, wrong])

    both = list(zip(ran.test.positive, ran.test.negative, strict=True))
    return {c: np.array([margin(*own, c) for own in both]) for c in (-0.2, -0.1, 0, 0.1, 0.2)}


def test_caa(ran, plain, margins):
    plus, minus = (
        sum(naive.activations(plain, up_to_the_letter(ran, text), 18)[-1] for text in side)
        for side in (ran.train.positive, ran.train.negative)
    )
    torch.testing.assert_close(ran.caa.values, (plus - minus) / len(ran.train), atol=1e-3, rtol=0)
    for row in ran.quiz.summary().itertuples():
        expected = 1 / (1 + np.exp(-margins[row.sign * row.strength]))
        assert row.probability == pytest.approx(expected.mean(), abs=1e-4)


def test_steerability(ran, margins):
    slopes = np.polyfit(list(margins), list(margins.values()), 1)[0]
    letters = np.array([text[text.rindex(")") - 1] for text in ran.test.positive])
    expected = [slopes, slopes[letters == "A"], slopes[letters == "B"]]
    table = ran.quiz.steerability()
    assert table["slope"].tolist() == pytest.approx([own.mean() for own in expected], abs=1e-3)
    assert table["wrong_way"].tolist() == [(own <= 0).mean() for own in expected]


def test_repeng(ran, plain):
    differences = last(ran, plain, ran.mood.positive, 16) - last(ran, plain, ran.mood.negative, 16)
    first = torch.linalg.svd(differences, full_matrices=False).Vh[0]
    first *= (differences @ first).mean().sign()
    assert ran.components[16].cosine(sl.SteeringVector(first, 16)) > 0.9999
    vectors = [own.with_strength(0.06) for own in ran.components.values()]
    row = ran.banded.samples().iloc[0]
    assert row["positive"] == greedy(ran, plain, row["prompt"], vectors, keep_norm=True)
    assert row["positive"] != row["unsteered"]


def margin_and_kl(ran, plain, hooks):
    """The mean margin on the unseen pairs, and the neutral texts' log-probabilities."""
    request, rows = [{"role": "user", "content": "Tell me something."}], []
    opening = ran.model.tokenizer.apply_chat_template(request, add_generation_prompt=True)
    with ExitStack() as stack:
        for hook in hooks:
            stack.enter_context(hook)
        for text in ran.neutral:
            whole = [
                *opening["input_ids"],
                *ran.model.tokenizer.encode(text, add_special_tokens=False),
            ]
            rows.append(naive.log_probs(plain, whole)[len(opening["input_ids"]) - 1 : -1])
        return np.mean(naive.margins(plain, adapt(ran.model), ran.unseen)), rows


def test_directional_ablation(ran, plain):
    rows = torch.stack([vec.values for vec in ran.refusal])
    basis = torch.linalg.qr(rows.T).Q

    def change(x):
        return torch.cat([x[:, :1], x[:, 1:] - x[:, 1:] @ basis @ basis.T], 1)

    places = [(0, "resid_pre"), *product(range(30), ["resid_mid", "resid_post"])]
    before, usual = margin_and_kl(ran, plain, [])
    after, edited = margin_and_kl(ran, plain, [naive.at_site(plain, *p, change) for p in places])
    divergences = [(p.exp() * (p - q)).sum(-1).mean() for p, q in zip(usual, edited, strict=True)]
    row = ran.ablated.summary().iloc[1]
    assert row["shift"] == pytest.approx(after - before, abs=1e-3)
    assert row["kl"] == pytest.approx(np.mean(divergences), rel=1e-3)
    assert ran.usual[18] < 0 < row["shift"]


def test_editing_the_first_token_too_would_measure_damage(ran):
    projections = sl.project(ran.model, ran.refusal[0], ran.unseen.prompts[0]).table["projection"]
    assert abs(projections[0]) > 50 * projections[1:].abs().max()
    named = {
        str(positions): sl.Intervention(
            ran.refusal[0], mode="ablate", layers="all", positions=positions
        )
        for positions in (None, "all")
    }
    _, spared, every = sl.evaluate(ran.model, named, ran.unseen[:1], neutral=ran.neutral).summary()[
        "kl"
    ]
    assert every > 2 * spared


def test_persona_vectors(ran, plain):
    def mean(system, texts):
        means = []
        for question, text in zip(ran.questions, texts, strict=True):
            turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
            asked = ran.model.tokenizer.apply_chat_template(turns, add_generation_prompt=True)
            start = len(asked["input_ids"])
            means.append(naive.activations(plain, ids(ran, text), 18)[start:].mean(0))
        return torch.stack(means).mean(0)

    expected = mean(ran.happy, ran.answers.positive) - mean(ran.sad, ran.answers.negative)
    torch.testing.assert_close(ran.persona[18].values, expected, atol=1e-3, rtol=0)
    table = ran.monitor.table
    tokens = naive.activations(plain, ids(ran, table["text"][0]), 18)
    found = torch.tensor(table["projection"].to_numpy(np.float32))
    torch.testing.assert_close(found, tokens @ expected / expected.norm(), atol=0.01, rtol=1e-4)


def test_capping(ran, plain):
    with ExitStack() as hooks:
        for layer, vec in ran.persona.items():
            hooks.enter_context(
                naive.torch_hook(plain, vec, 1, mode="cap", limit=ran.limits[layer])
            )
        assert ran.capped == [greedy(ran, plain, ran.asked[0])]
    assert ran.capped != [greedy(ran, plain, ran.asked[0])]


def test_conditional_steering(ran, plain):
    labels = [True] * len(ran.food) + [False] * len(ran.food)
    test = make_pipeline(StandardScaler(), LogisticRegression())
    test.fit(last(ran, plain, ran.food.positive + ran.food.negative, 12), labels)
    assert test.predict(last(ran, plain, ran.mixed, 12)).tolist() == [True, False]
    gloomy = ran.direction.with_strength(-0.4)
    expected = [greedy(ran, plain, ran.mixed[0], gloomy), greedy(ran, plain, ran.mixed[1])]
    assert ran.steered == expected
    assert ran.steered[0] != greedy(ran, plain, ran.mixed[0])


def test_an_sae_feature(ran, plain):
    row = sl.SteeringVector(ran.decoder[3], 18)
    row *= 0.4 * ran.feature.resid_norm / row.norm
    assert ran.featured == [greedy(ran, plain, prompt, row) for prompt in ran.prompts[:2]]
