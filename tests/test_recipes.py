"""Each recipe in the notebook gives what its formula gives on a plain transformers model."""

import json
from contextlib import ExitStack, chdir
from functools import partial
from itertools import product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, DynamicCache

import steerlens as sl
from steerlens.data.tokenizing import encode, shared_start
from steerlens.models import adapt
from steerlens.models.massive import norm_ceiling
from steerlens.sites import Place
from tests import naive

pytestmark = [pytest.mark.weights, pytest.mark.examples]


def test_every_recipe(subtests, tmp_path):
    """One test, since each of xdist's workers would run the notebook for its share of several."""
    notebook, names = Path(__file__).parents[1] / "examples/recipes.ipynb", {}
    with chdir(tmp_path):
        for cell in json.loads(notebook.read_text("utf-8"))["cells"]:
            if cell["cell_type"] == "code":
                assert not cell["outputs"], "commit notebooks without outputs"
                exec("".join(cell["source"]), names)
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for check in [value for name, value in globals().items() if name.startswith("check_")]:
        with subtests.test(check.__name__):
            check(SimpleNamespace(**names), plain)


def ids(ran, text):
    return encode(adapt(ran.model), [text])[0]


def up_to_the_letter(ran, text):
    return ids(ran, text[: text.rindex(")")])


@torch.no_grad()
def outputs(plain, rows, layer):
    """A block's output for each row of tokens. No token sees the padding on its right."""
    tokens = pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
    found = []
    with naive.at_site(plain, layer, "resid_post", lambda x: found.append(x) or x):
        plain.base_model(tokens)
    return [states[: len(row)] for states, row in zip(found[0], rows, strict=True)]


def last(ran, plain, texts, layer, tokens=ids):
    rows = [tokens(ran, text) for text in texts]
    return torch.stack([states[-1] for states in outputs(plain, rows, layer)])


def greedy(ran, plain, prompt, vec=None, guess="", **how):
    """The greedy text, whatever the `guess`. One pass confirms as much of that as is right."""
    tokenizer, start, drawn = ran.model.tokenizer, ids(ran, prompt), []
    ahead = tokenizer.encode(guess, add_special_tokens=False)
    while len(drawn) < 10 and tokenizer.eos_token_id not in drawn:
        table = naive.log_probs(plain, [*start, *drawn, *ahead], vec, len(start), **how)
        best = table[-len(ahead) - 1 :].argmax(-1).tolist()
        drawn, ahead = drawn + best[: shared_start(best, ahead) + 1], []
    return tokenizer.decode(drawn[:10], skip_special_tokens=True)


@torch.no_grad()
def letter_margins(ran, plain):
    """For each signed strength, each question's log-odds of the matching letter."""
    strengths, margins = (-0.2, -0.1, 0, 0.1, 0.2), []
    added = torch.stack([ran.caa.with_strength(c).values for c in strengths])[:, None]
    for both in zip(ran.test.positive, ran.test.negative, strict=True):
        (*asked, right), (*_, wrong) = (up_to_the_letter(ran, text) for text in both)
        # The response is the prompt's last token and the bracket, so the rest runs only once.
        cache = DynamicCache()  # It goes in by position, since transformers has renamed it.
        plain.base_model(torch.tensor([asked[:-2]]), None, None, cache)
        cache.batch_repeat_interleave(len(strengths))
        with naive.at_site(plain, 18, "resid_post", lambda x: x + added):
            logits = plain(torch.tensor([asked[-2:]] * len(strengths)), None, None, cache).logits
        margins.append((logits[:, -1, right] - logits[:, -1, wrong]).tolist())
    return dict(zip(strengths, np.transpose(margins), strict=True))


def check_caa_and_steerability(ran, plain):
    plus, minus = (
        last(ran, plain, side, 18, up_to_the_letter).sum(0)
        for side in (ran.train.positive, ran.train.negative)
    )
    torch.testing.assert_close(ran.caa.values, (plus - minus) / len(ran.train), atol=1e-3, rtol=0)
    margins = letter_margins(ran, plain)
    for row in ran.quiz.summary().itertuples():
        expected = 1 / (1 + np.exp(-margins[row.sign * row.strength]))
        assert row.probability == pytest.approx(expected.mean(), abs=1e-4)

    slopes = np.polyfit(list(margins), list(margins.values()), 1)[0]
    letters = np.array([text[text.rindex(")") - 1] for text in ran.test.positive])
    expected = [slopes, slopes[letters == "A"], slopes[letters == "B"]]
    table = ran.quiz.steerability()
    assert table["slope"].tolist() == pytest.approx([own.mean() for own in expected], abs=1e-3)
    assert table["wrong_way"].tolist() == [(own <= 0).mean() for own in expected]


def check_repeng(ran, plain):
    differences = last(ran, plain, ran.mood.positive, 16) - last(ran, plain, ran.mood.negative, 16)
    first = torch.linalg.svd(differences, full_matrices=False).Vh[0]
    first *= (differences @ first).mean().sign()
    assert ran.components[16].cosine(sl.SteeringVector(first, 16)) > 0.9999
    vectors = [own.with_strength(0.06) for own in ran.components.values()]
    row = ran.banded.samples().iloc[0]
    assert row["positive"] == greedy(
        ran, plain, row["prompt"], vectors, row["positive"], keep_norm=True
    )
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


def check_directional_ablation(ran, plain):
    rows = torch.stack([vec.values for vec in ran.refusal])
    basis, adapter = torch.linalg.qr(rows.T).Q, adapt(ran.model)

    def change(layer, x):
        spared = x.norm(dim=-1, keepdim=True) > norm_ceiling(adapter, Place(layer))
        spared[:, 0] = True
        return torch.where(spared, x, x - x @ basis @ basis.T)

    places = [(0, "resid_pre"), *product(range(30), ["resid_mid", "resid_post"])]
    before, usual = margin_and_kl(ran, plain, [])
    after, edited = margin_and_kl(
        ran, plain, [naive.at_site(plain, *p, partial(change, p[0])) for p in places]
    )
    divergences = [(q.exp() * (q - p)).sum(-1).mean() for p, q in zip(usual, edited, strict=True)]
    row = ran.ablated.summary().iloc[1]
    assert row["shift"] == pytest.approx(after - before, abs=1e-3)
    assert row["kl"] == pytest.approx(np.mean(divergences), rel=1e-3)
    usual = sl.project(ran.model, ran.refusal[0], ran.requests.negative).mean()
    assert usual[18] < 0 < row["shift"]


def check_editing_the_first_token_too_would_measure_damage(ran, plain):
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


def check_persona_vectors(ran, plain):
    def mean(system, texts):
        means, found = [], outputs(plain, [ids(ran, text) for text in texts], 18)
        for question, states in zip(ran.questions, found, strict=True):
            turns = [{"role": "system", "content": system}, {"role": "user", "content": question}]
            asked = ran.model.tokenizer.apply_chat_template(turns, add_generation_prompt=True)
            start = len(asked["input_ids"])
            means.append(states[start:].mean(0))
        return torch.stack(means).mean(0)

    expected = mean(ran.happy, ran.answers.positive) - mean(ran.sad, ran.answers.negative)
    torch.testing.assert_close(ran.persona[18].values, expected, atol=1e-3, rtol=0)
    table = ran.projected.table
    tokens = naive.activations(plain, ids(ran, table["text"][0]), 18)
    found = torch.tensor(table["projection"].to_numpy(np.float32))
    torch.testing.assert_close(found, tokens @ expected / expected.norm(), atol=0.01, rtol=1e-4)


def check_capping(ran, plain):
    limits = sl.project(ran.model, ran.persona, ran.answers.negative).quantile(0.25)
    with ExitStack() as hooks:
        for layer, vec in ran.persona.items():
            hooks.enter_context(naive.torch_hook(plain, vec, 1, mode="cap", limit=limits[layer]))
        assert ran.capped == [greedy(ran, plain, ran.asked[0], guess=ran.capped[0])]
    assert ran.capped != [greedy(ran, plain, ran.asked[0])]


def check_conditional_steering(ran, plain):
    labels = [True] * len(ran.food) + [False] * len(ran.food)
    test = make_pipeline(StandardScaler(), LogisticRegression())
    test.fit(last(ran, plain, ran.food.positive + ran.food.negative, 12), labels)
    assert test.predict(last(ran, plain, ran.mixed, 12)).tolist() == [True, False]
    gloomy = ran.direction.with_strength(-0.4)
    cases = zip(ran.mixed, (gloomy, None), ran.steered, strict=True)
    assert ran.steered == [greedy(ran, plain, *case) for case in cases]
    assert ran.steered[0] != greedy(ran, plain, ran.mixed[0])


def check_an_sae_feature(ran, plain):
    row = sl.SteeringVector(ran.decoder[3], 18)
    row *= 0.4 * ran.feature.resid_norm / row.norm
    for prompt, text in zip(ran.prompts[:2], ran.featured, strict=True):
        assert text == greedy(ran, plain, prompt, row, text)


def check_the_harness(ran, plain):
    tokenizer, scores = ran.model.tokenizer, {}
    for strength, run in ran.runs.items():
        vec, samples = ran.direction.with_strength(strength), run["samples"]
        start = tokenizer.encode("The party was")
        endings = [tokenizer.encode(f"The party was very {word}") for word in ("good", "bad")]
        expected = [
            -2 * naive.nll(plain, start, whole[-2:], vec, positions="response") for whole in endings
        ]
        scores[strength] = [score for score, _ in samples["chooses_good"][0]["filtered_resps"]]
        assert scores[strength] == pytest.approx(expected, abs=1e-3)
        written = tokenizer.decode(naive.greedy(plain, start, 4, vec, positions="response"))
        assert samples["writes_nightmare"][0]["filtered_resps"] == [written.partition(".")[0]]
    assert np.subtract(*scores[-0.4]) < 0 < np.subtract(*scores[0])
