"""Each choice of tokens, for steering and for reading, against plain transformers."""

from functools import cache

import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import decode, encode
from steerlens.models import adapt
from tests import naive, tiny

reference = cache(tiny.reference)
VEC = tiny.vector(norm=8)
PROMPTS = ["the room was very", "we left the room and the other room"]
GREEDY = {"temperature": 0, "max_new_tokens": 7}
OWN_GREEDY = {"max_new_tokens": 7, "do_sample": False, "stop_at_eos": False, "verbose": False}


def overlapping(model, ids, word):
    """By decoding every prefix."""
    ends = [len(model.tokenizer.decode(ids[:count])) for count in range(len(ids) + 1)]
    text = model.tokenizer.decode(ids)
    starts = [at for at in range(len(text)) if text.startswith(word, at)]
    return [
        n
        for n in range(len(ids))
        if any(ends[n] < s + len(word) and s < ends[n + 1] for s in starts)
    ]


def greedy(model, family, prompt, choose):
    """`choose(ids, prompt_length)` gives the steered positions of the text so far."""
    ids = list(prompt)
    for _ in range(7):
        chosen = choose(ids, len(prompt))
        table = naive.log_probs(reference(family), ids, VEC, positions=lambda *_, c=chosen: c)
        ids.append(int(table[-1].argmax()))
    return tuple(ids[len(prompt) :])


def after(model, trigger):
    def choose(ids, _):
        return [n for n in range(len(ids)) if trigger in model.tokenizer.decode(ids[: n + 1])]

    return sl.Tokens.after(trigger), choose


def written_trigger(model):
    """The first two tokens that the unsteered model writes for the second prompt."""
    return sl.generate(model, PROMPTS[1], temperature=0, max_new_tokens=2)[0]


def choice(name, model):
    shorter = len(encode(adapt(model), PROMPTS)[0])

    def matching(words):
        rows = dict(zip(encode(adapt(model), PROMPTS), words, strict=True))
        return lambda ids, n: overlapping(model, ids[:n], rows[tuple(ids[:n])])

    def long(strings):
        return [n for n, string in enumerate(strings) if len(string) > 3 and "<" not in string]

    def long_tokens(ids, n):
        return long([model.tokenizer.decode([token]) for token in ids[:n]])

    return {
        "new": lambda: (sl.Tokens.new(2), lambda _, n: [n - 1, n]),
        "matching": lambda: (sl.Tokens.matching("e room"), matching(["e room"] * 2)),
        "each": lambda: (sl.Tokens.matching(["was", "other"]), matching(["was", "other"])),
        "after": lambda: after(model, "room"),
        "written": lambda: after(model, written_trigger(model)),
        "never": lambda: after(model, "</think>"),
        "where": lambda: (sl.Tokens.where(long), long_tokens),
        "indices": lambda: ([[1], [2, 3]], lambda _, n: [1] if n == shorter else [2, 3]),
    }[name]()


@pytest.mark.parametrize("family", ["gpt2", "llama", "mamba"])
@pytest.mark.parametrize(
    "name", ["new", "matching", "each", "after", "written", "never", "where", "indices"]
)
def test_steering_matches_transformers_by_every_route(tiny_model, family, name):
    model = tiny_model(family)
    tokens, choose = choice(name, model)
    rows = encode(adapt(model), PROMPTS)
    drawn = [greedy(model, family, ids, choose) for ids in rows]
    expected, divergences = [decode(adapt(model), ids) for ids in drawn], []
    for ids, new in zip(rows, drawn, strict=True):
        chosen = choose([*ids, *new], len(ids))
        divergences.append(
            naive.kl(reference(family), ids, new, VEC, positions=lambda *_, c=chosen: c)
        )
    assert (max(divergences) > 1e-6) == (name != "never")
    assert sl.generate(model, PROMPTS, VEC, positions=tokens, **GREEDY) == expected
    swept = sl.sweep(model, VEC, PROMPTS, positions=tokens, scorers=len, **GREEDY).generations
    assert swept.query("sign == 1")["text"].tolist() == expected
    assert swept.query("sign == 1")["kl"].tolist() == pytest.approx(divergences, abs=1e-5)
    if family == "mamba":  # It has no cache, and takes the general path already.
        return
    with sl.attach(model, VEC, positions=tokens):
        for cached in (True, False):
            ids = model.generate(
                PROMPTS, use_past_kv_cache=cached, return_type="tokens", **OWN_GREEDY
            )
            assert list(map(tuple, ids[:, -7:].tolist())) == drawn
    model.add_hook("hook_embed", lambda x, hook: x)
    assert sl.generate(model, PROMPTS, VEC, positions=tokens, **GREEDY) == expected


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
@pytest.mark.parametrize("general", [False, True])
def test_a_turn_is_that_roles_last_content(tiny_model, role, general):
    model = tiny_model("llama")
    if general:
        model.add_hook("hook_embed", lambda x, hook: x)
    said = {"system": "be so kind", "user": "user", "assistant": "well the"}
    turns = [("user", "hello"), ("assistant", "hi"), ("user", said["user"])]
    messages = [{"role": who, "content": content} for who, content in turns]
    (prompt,) = sl.chat_prompts(model, messages, system=said["system"], prefill=said["assistant"])
    (ids,), tokens = encode(adapt(model), [prompt]), sl.Tokens.turn(role)
    with_colon = overlapping(model, ids, f": {said[role]}")
    content = [n for n in with_colon if n in overlapping(model, ids, said[role])]
    read = sl.activations(model, [prompt], layers=1, pool=tokens)[1][0]
    torch.testing.assert_close(read, naive.activations(reference("llama"), ids, 1)[content].mean(0))

    def choose(so_far, _):
        return range(content[0], len(so_far)) if role == "assistant" else content

    expected = decode(adapt(model), greedy(model, "llama", ids, choose))
    with sl.attach(model, VEC, positions=tokens):
        assert sl.generate(model, [prompt], **GREEDY) == [expected]
        with pytest.raises(sl.InputError, match=r"needs a chat.*steerlens\.generate"):
            model.generate(str(prompt), **OWN_GREEDY)


@pytest.mark.parametrize(
    "pool",
    [
        sl.Tokens.matching("room"),
        sl.Tokens.matching(["was", "other"]),
        sl.Tokens.where(lambda strings: [n in (1, 3) for n in range(len(strings))]),
        slice(-2, None),
        [2, -1],
        "masks",
    ],
    ids=repr,
)
def test_reading_matches_transformers_and_controls_read_alike(tiny_model, pool, tmp_path):
    model, pairs = tiny_model("llama"), sl.Pairs(PROMPTS[:1], PROMPTS[1:])
    rows = encode(adapt(model), PROMPTS)
    words = ["was", "other"] if "each" in repr(pool) else ["room"] * 2
    spans = [overlapping(model, ids, word) for ids, word in zip(rows, words, strict=True)]
    if isinstance(pool, slice | list):
        spans = [[-2, -1]] * 2 if isinstance(pool, slice) else [[2], [-1]]
    if "where" in repr(pool):
        spans = [[1, 3]] * 2
    if pool == "masks":
        pool = [[n in span for n in range(len(ids))] for ids, span in zip(rows, spans, strict=True)]
    each = zip(rows, spans, strict=True)
    expected = torch.stack(
        [naive.activations(reference("llama"), i, 1)[s].mean(0) for i, s in each]
    )
    torch.testing.assert_close(sl.activations(model, PROMPTS, pool=pool)[1], expected)
    sl.extract(model, pairs, pool=pool).save(tmp_path / "vectors.safetensors")
    vec = sl.load_vectors(tmp_path / "vectors.safetensors")[1]
    torch.testing.assert_close(vec.values, expected[0] - expected[1])
    torch.testing.assert_close(sl.activations(model, pairs, pool=vec.pool)[1], expected)


def test_controls_follow_the_tokens_that_were_read_and_steered(tiny_model, run, few_pairs):
    model, pool = tiny_model(), sl.Tokens.where(lambda strings: [len(strings) - 3])
    by_choice, by_index = (sl.extract(model, few_pairs, pool=each)[1] for each in (pool, -3))
    controls = sl.Controls(few_pairs, ["shuffled"], draws=1)
    first, second = (
        run(vectors={"a": vec}, positions=sl.Tokens.new(2), controls=controls).interventions
        for vec in (by_choice, by_index)
    )
    (ours,), (expected,) = (found["a: shuffled #1"].vectors for found in (first, second))
    torch.testing.assert_close(ours.values, expected.values)
    assert "Tokens.new(2)" in first["a: shuffled #1"].description


@pytest.mark.parametrize(
    ("stored", "other"),
    [
        (sl.Tokens.new(2), sl.Tokens.new(3)),
        (sl.Tokens.matching(["was", "other"]), sl.Tokens.matching(["was", "left"])),
        (sl.Tokens.where(lambda _: [1]), sl.Tokens.where(lambda _: [-1])),
    ],
    ids=repr,
)
def test_a_stored_sweep_knows_its_tokens(run, tmp_path, stored, other):
    options = {"vectors": {"a": VEC}, "prompts": PROMPTS, "out": tmp_path}
    result = run(positions=stored, **options)
    assert run(positions=stored, **options).generations.equals(result.generations)
    assert sl.SweepResult.load(tmp_path).summary()["steering"][0] == result.summary()["steering"][0]
    with pytest.raises(sl.FileError, match="holds a run with"):
        run(positions=other, **options)


def test_a_choice_for_each_prompt_does_not_move_to_other_prompts(run, tmp_path):
    options = {"vectors": {"a": VEC}, "positions": [[1], [2]], "out": tmp_path}
    run(prompts=PROMPTS, **options)
    with pytest.raises(sl.FileError, match="holds a run with"):
        run(prompts=PROMPTS[::-1], **options)
    with pytest.raises(sl.InputError, match="listed twice"):
        run(prompts=PROMPTS[:1] * 2, **options | {"out": None})


def test_evaluate_steers_a_word_in_each_pair_and_the_response_of_neutral_text(tiny_model):
    model = tiny_model("llama")
    pairs = sl.Pairs(*([f"{p} {end}" for p in PROMPTS] for end in ("good", "bad")), prompts=PROMPTS)
    tokens = sl.Tokens.matching(["was", "other"])
    result = sl.evaluate(model, VEC, pairs, positions=tokens, neutral=tiny.PROMPTS[:2])
    margins = result.table.query("sign == 1")["margin"]
    for number, (ids, word) in enumerate(
        zip(encode(adapt(model), PROMPTS), ["was", "other"], strict=True)
    ):
        one, chosen = pairs[number : number + 1], overlapping(model, ids, word)
        (expected,) = naive.margins(reference("llama"), adapt(model), one, VEC, positions=chosen)
        assert margins.iloc[number] == pytest.approx(expected, abs=1e-4)
    response = sl.evaluate(model, VEC, pairs, positions="response", neutral=tiny.PROMPTS[:2])
    assert result.summary()["kl"].tolist() == pytest.approx(response.summary()["kl"].tolist())


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (sl.Tokens.matching("very"), "matches nothing in 'we left the room"),
        (sl.Tokens.matching(["a", "b", "c"]), "for 3 texts, but there are 2"),
        (sl.Tokens.where(lambda _: []), "picks nothing in '"),
        (sl.Tokens.where(lambda _: [99]), "must return their indices"),
        (sl.Tokens.turn("user"), "needs a chat"),
        (torch.ones(2, 40, dtype=torch.bool), "no padding"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_choice_that_does_not_fit_a_text_names_it(tiny_model, tokens, message):
    model = tiny_model("llama")
    with pytest.raises(sl.InputError, match=message):
        sl.generate(model, PROMPTS, VEC, positions=tokens)
    with pytest.raises(sl.InputError, match=message):
        sl.activations(model, PROMPTS, pool=tokens)


def test_a_character_of_several_tokens_is_matched_whole(tiny_model):
    table = sl.tokens_read(
        tiny_model("llama"), sl.Pairs(["so 喜 it"], ["no 喜 it"]), pool=sl.Tokens.matching("喜")
    )
    assert table["read"].tolist() == ["喜", "喜"]


def test_a_beam_search_is_refused_where_the_text_matters(tiny_model):
    model = tiny_model("llama")
    with (
        sl.attach(model, VEC, positions=sl.Tokens.after("room")),
        pytest.raises(sl.ModelError, match=r"steerlens\.generate"),
    ):
        model.hf_generate(PROMPTS[0], max_new_tokens=3, num_beams=2, do_sample=False)


@pytest.mark.weights
def test_gpt1_matches_words_whatever_their_case(gpt1):
    pairs = sl.Pairs(["My Border Collie barks."], ["My border collie sleeps."])
    table = sl.tokens_read(gpt1, pairs, pool=sl.Tokens.matching("Border Collie"))
    assert table["read"].tolist() == ["border collie"] * 2
