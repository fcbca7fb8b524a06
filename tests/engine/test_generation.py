import json
from pathlib import Path

import pandas as pd
import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode, tokenize
from steerlens.models import adapt
from tests import naive, tiny


@pytest.mark.parametrize("family", ["gpt1", "neox"])
def test_a_sample_depends_only_on_seed_prompt_and_number(tiny_model, family):
    model = tiny_model(family)
    texts = sl.generate(model, tiny.PROMPTS * 2, max_new_tokens=8)
    assert sl.generate(model, tiny.PROMPTS * 2, max_new_tokens=8, batch_size=3) == texts
    assert sl.generate(model, [tiny.PROMPTS[1]] * 2, max_new_tokens=8) == texts[1::4]
    assert texts[:4] != texts[4:]
    assert sl.generate(model, tiny.PROMPTS, max_new_tokens=8, seed=1) != texts[:4]


def test_attachments_and_the_vector_argument_add_up(tiny_model):
    model, a, b = tiny_model("llama"), tiny.vector(0), tiny.vector(2, seed=1)
    both = sl.generate(model, tiny.PROMPTS, [a, b])
    with sl.attach(model, a):
        assert sl.generate(model, tiny.PROMPTS, b) == both != sl.generate(model, tiny.PROMPTS)
        assert list(sl.attached(model)) == ["default"]


def test_a_users_own_hooks_apply(tiny_model):
    model, vec = tiny_model("gpt2"), tiny.vector()
    expected = sl.generate(model, tiny.PROMPTS, vec, positions="response")
    with model.hooks(fwd_hooks=sl.steering_hooks(vec, positions="response", model=model)):
        assert (
            sl.generate(model, tiny.PROMPTS) == expected != sl.generate(model, tiny.PROMPTS, -vec)
        )


@pytest.mark.parametrize("family", ["gpt1", "gpt2", "qwen2"])
@pytest.mark.parametrize("positions", ["all", "prompt", "response", [0, -1]])
def test_nll_runs_the_model_as_it_stands(tiny_model, family, positions):
    model, vec = tiny_model(family), tiny.vector()
    endings = [" nice and warm", " it", " was a long day.", " dull"]
    adapter, plain = adapt(model), tiny.reference(family)
    ids = zip(encode(adapter, tiny.PROMPTS), tokenize(adapter, endings), strict=True)
    expected = [naive.nll(plain, *pair, vec, positions=positions) for pair in ids]
    with sl.attach(model, vec, positions=positions):
        assert sl.nll(model, tiny.PROMPTS, endings) == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("family", ["gpt1", "llama", "neox"])
def test_half_precision_stays_close(tiny_model, family, dtype):
    half, full = tiny.build(family, dtype), tiny_model(family)
    pairs = sl.Pairs(["it was good", "a fine day"], ["it was bad", "a dull day"])
    vec = sl.extract(half, pairs)[1]
    assert vec.values.dtype == torch.float32
    assert vec.cosine(sl.extract(full, pairs)[1]) > 0.99
    results = [
        sl.sweep(
            m, vec, tiny.PROMPTS, scorers=len, strengths=0.5, samples=4, max_new_tokens=2
        ).generations
        for m in (half, full)
    ]
    same = results[0]["text"] == results[1]["text"]
    assert same.mean() > 0.7
    assert results[0]["nll"][same].tolist() == pytest.approx(
        results[1]["nll"][same].tolist(), abs=0.1
    )


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "no prompts"),
        (["a", " "], {}, "number 2 is empty"),
        ([3], {}, "must be strings"),
        (["a"], {"max_new_tokens": tiny.CONTEXT}, "past the model's limit of 96"),
        (["a"], {"max_new_tokens": 0}, "max_new_tokens"),
        (["a"], {"temperature": -1}, "temperature"),
        (["a"], {"top_p": float("nan")}, "top_p"),
        (["a"], {"top_k": -1}, "top_k"),
        (["a"], {"repetition_penalty": 0}, "repetition_penalty"),
        (["a"], {"temprature": 1}, "no option 'temprature'"),
        (pd.DataFrame({"prompt": ["a"]}), {}, "one column"),
        ({"first": "a"}, {}, "values"),
        ("data/prompts.txt", {}, "read_prompts"),
        (Path("prompts.txt"), {}, "read_prompts"),
        ([[{"role": "user", "content": "a"}]], {}, "chat_prompts"),
        (["a \ud83d"], {}, "half of a character"),
        (["a"], {"batch_size": 0}, "batch_size"),
        (["a"], {"strength": 0.5}, "Pass a vector"),
        (["a"], {"vec": tiny.vector(), "positions": [50]}, "never reached"),
    ],
)
def test_bad_input(tiny_model, prompts, options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.generate(tiny_model(), prompts, **options)


def test_a_greedy_penalty_matches_transformers_generate(tiny_model):
    model, plain = tiny_model("gpt2"), tiny.reference("gpt2")
    tokens, how = (
        torch.tensor(encode(adapt(model), ["it"])),
        {"max_new_tokens": 12, "repetition_penalty": 1.5},
    )
    expected = plain.generate(
        tokens, attention_mask=torch.ones_like(tokens), do_sample=False, **how
    )
    assert sl.generate(model, "it", temperature=0, **how) == [
        model.tokenizer.decode(expected[0, -12:])
    ]


@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_stream_adds_up_to_what_generate_gives(tiny_model, family):
    model, vec = tiny_model(family), tiny.vector()
    (prompt,) = sl.chat_prompts(model, "hello")
    pieces = list(sl.stream(model, prompt, vec, positions="response", seed=3))
    assert len(pieces) > 10
    assert ["".join(pieces)] == sl.generate(model, prompt, vec, positions="response", seed=3)
    assert torch.is_grad_enabled()


@pytest.mark.parametrize("family", ["gpt1", "bloom"])
def test_nan_activations_are_an_error_in_nll(tiny_model, family):
    model = tiny_model(family)
    with (
        sl.attach(model, tiny.vector(), mode=lambda resid, values: resid * torch.nan),
        pytest.raises(sl.ModelError, match="NaN"),
    ):
        sl.nll(model, "the room", " was")


def test_nll_needs_a_continuation_for_each_prompt(tiny_model):
    with pytest.raises(sl.InputError, match="2 prompts but 1"):
        sl.nll(tiny_model(), ["a", "b"], ["c"])
    with pytest.raises(sl.InputError, match="empty"):
        sl.nll(tiny_model(), ["a"], [""])


@pytest.mark.weights
def test_nll_and_vader_reproduce_the_studys_samples(gpt1, shared):
    lines = (shared / "paper/generations.jsonl").read_text().splitlines()
    prompts, texts, vader, nll = zip(*(json.loads(line).values() for line in lines), strict=True)
    assert sl.nll(gpt1, prompts, texts) == pytest.approx(nll, abs=1e-3)
    assert sl.vader()(texts) == pytest.approx(vader, abs=1e-4)


@pytest.mark.weights
def test_greedy_text_is_the_same_by_every_route(gpt1, study_vectors, study_prompts):
    vec, prompts = study_vectors[9].with_strength(0.25), study_prompts[1:3]
    texts = sl.generate(gpt1, prompts, vec, temperature=0, max_new_tokens=8)
    assert texts == sl.generate(gpt1, prompts, vec, temperature=0, max_new_tokens=8, batch_size=1)
    with sl.attach(gpt1, vec):
        for cached in (True, False):
            own = gpt1.generate(
                prompts, max_new_tokens=8, do_sample=False, use_past_kv_cache=cached, verbose=False
            )
            assert own == [f"{prompt} {text}" for prompt, text in zip(prompts, texts, strict=True)]


def test_samples_are_those_of_a_repeated_prompt(tiny_model):
    model, (a, b) = tiny_model(), tiny.PROMPTS[:2]
    assert sl.generate(model, [a, b], samples=2) == sl.generate(model, [a, a, b, b])


def test_a_vector_that_is_attached_too_is_doubled_with_a_warning(tiny_model):
    model, vec = tiny_model(), tiny.vector()
    expected = sl.generate(model, tiny.PROMPTS, 2 * vec)
    with sl.attach(model, vec), pytest.warns(sl.SteerlensWarning, match="twice"):
        assert sl.generate(model, tiny.PROMPTS, vec) == expected


@pytest.mark.parametrize("family", ["gpt1", "llama", "bloom", "mamba"])
def test_a_prefix_pays_its_nll_and_kl_against_the_bare_prompt(tiny_model, family):
    model, plain = tiny_model(family), tiny.reference(family)
    controls = sl.Controls(kinds=["prefix"], prefixes=("so good.", "bad."))
    options = {"controls": controls, "scorers": len, "temperature": 0, "max_new_tokens": 4}
    rows = sl.sweep(model, tiny.vector(), tiny.PROMPTS[:2], **options).generations
    for row in rows.query("vector == 'prefix' and sign == 1").itertuples():
        led, bare = encode(adapt(model), [f"so good. {row.prompt}", row.prompt])
        drawn = naive.greedy(plain, led, 4)
        q, p = (naive.log_probs(plain, [*ids, *drawn])[-5:-1] for ids in (led, bare))
        assert row.kl == pytest.approx(float((q.exp() * (q - p)).sum(-1).mean()), abs=1e-4)
        assert row.nll == pytest.approx(naive.nll(plain, bare, drawn), abs=1e-4)
