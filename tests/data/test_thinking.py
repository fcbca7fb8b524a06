"""Models that reason before they answer, on templates in the shapes that such models use."""

import pytest
import torch

import steerlens as sl
from steerlens.data.chat import prefixed
from steerlens.models import adapt
from tests import tiny

TURN = "[{{ m.role }}]%s[end]"
THOUGHTS = "{%% if m.role == 'assistant' %%}%s{%% endif %%}{{ m.content }}"
BLOCK = "<think>{{ m.reasoning_content or m.thinking or '' }}</think>"


def template(turn, opening=""):
    ending = "{% if add_generation_prompt %}[assistant]" + opening + "{% endif %}"
    return "{% for m in messages %}" + TURN % turn + "{% endfor %}" + ending


LEAVES_IT = template(THOUGHTS % BLOCK)
OPENS_IT = template(THOUGHTS % BLOCK, "<think>")
ESCAPES = template("{{ m.content | tojson if m.role == 'tool' else m.content }}")
QUESTION = [{"role": "user", "content": "it?"}]


def chat_model(source):
    tokens = tiny.tokenizer()
    tokens.chat_template = source
    return tiny.bridged(tiny.reference("llama"), tokens=tokens)


def steered_text(model, text, positions, attached=False):
    """The tokens whose activation changes."""
    vec, ids = tiny.vector(2), model.tokenizer.encode(text, add_special_tokens=False)
    steering = sl.Intervention(vec, positions=positions)
    if attached:
        before = model(torch.tensor([ids]))[0]
        with sl.attach(model, steering):
            after = model(torch.tensor([ids]))[0]
    else:
        before, after = (
            sl.activations(model, [text], pool=None, steering=s)[2][0] for s in (None, steering)
        )
    return model.tokenizer.decode(
        [t for t, moved in zip(ids, (before != after).any(1), strict=True) if moved]
    )


@pytest.mark.parametrize("attached", [False, True])
def test_a_trigger_counts_only_in_this_turn(attached):
    model = chat_model(OPENS_IT)
    model.cfg.n_ctx = 200
    earlier = [*QUESTION, {"role": "assistant", "content": "a", "thinking": "a"}, *QUESTION]
    (prompt,) = sl.chat_prompts(model, earlier, system="</think>")
    (text,) = sl.chat_prompts(
        model,
        [*prompt.messages, {"role": "assistant", "content": "good", "thinking": "let me see"}],
    )
    assert steered_text(model, text, sl.Tokens.after("</think>"), attached) == ">good"
    assert steered_text(model, text, sl.Tokens.before("</think>"), attached) == "let me see</think"
    assert steered_text(model, prompt, sl.Tokens.after("</think>"), attached) == ""
    assert (
        steered_text(model, prompt, sl.Tokens.after("it?"), attached) == "?[end][assistant]<think>"
    )


def test_a_separator_is_not_the_bos_and_a_trigger_must_be_somewhere(tiny_model):
    model = tiny_model("gpt2")
    text = f"{tiny.END}it was{tiny.END} so"
    assert steered_text(model, text, sl.Tokens.after(tiny.END)) == f"{tiny.END} so"
    with pytest.raises(sl.InputError, match="none of these texts"):
        sl.evaluate(model, tiny.vector(), sl.Pairs.builtin()[:4], positions=sl.Tokens.after("zz"))


@pytest.mark.parametrize("field", ["reasoning_content", "thinking"])
@pytest.mark.parametrize("source", [LEAVES_IT, OPENS_IT])
def test_reasoning_is_kept_and_read_apart_from_the_answer(field, source):
    model = chat_model(source)
    sides = [
        [*QUESTION, {"role": "assistant", "content": a, field: "let me see"}]
        for a in ("good", "bad")
    ]
    pairs = sl.chat_pairs(model, sl.Pairs.from_table([{"chosen": sides[0], "rejected": sides[1]}]))
    for text, turns in zip(pairs.texts, sides, strict=True):
        assert text + "[end]" == model.tokenizer.apply_chat_template(turns, tokenize=False)
        assert prefixed(adapt(model), text, "be brief") == f"[system]be brief[end]{text}"
    thoughts, answers = (
        sl.tokens_read(model, pairs, pool=choice("</think>"))["read"].tolist()
        for choice in (sl.Tokens.before, sl.Tokens.after)
    )
    assert [text.split(">")[1] for text in thoughts] == ["let me see</think"] * 2
    assert answers == [">good", ">bad"]
    assert torch.equal(sl.activations(model, sides)[1], sl.activations(model, pairs)[1])


@pytest.mark.parametrize("source", [LEAVES_IT, OPENS_IT])
def test_reasoning_can_be_prefilled(source):
    model = chat_model(source)
    begun = [*QUESTION, {"role": "assistant", "content": "", "reasoning_content": "let me"}]
    expected = model.tokenizer.apply_chat_template(
        begun, tokenize=False, continue_final_message="reasoning_content"
    )
    assert expected.endswith("[assistant]<think>let me")
    assert sl.chat_prompts(model, begun) == [expected]
    assert sl.chat_prompts(model, QUESTION, prefill="<think>let me") == [expected]
    assert sl.chat_prompts(model, QUESTION, prefill="so")[0].endswith("<think></think>so")


def test_persona_pairs_hold_what_the_model_wrote():
    model = chat_model(OPENS_IT)
    pairs = sl.persona_pairs(model, "be glad", "be sad", ["how was it?"], max_new_tokens=4)
    (prompt,) = sl.chat_prompts(model, "how was it?", system="be glad")
    assert pairs.positive[0] == prompt + sl.generate(model, prompt, max_new_tokens=4)[0].rstrip()
    assert pairs.texts[0].prompt == prompt


def test_a_tools_reply_is_found_where_the_template_escapes_it():
    model = chat_model(ESCAPES)
    (text,) = sl.chat_prompts(model, [*QUESTION, {"role": "tool", "content": 'a "b"\nc'}])
    assert steered_text(model, text, sl.Tokens.turn("tool")) == r"a \"b\"\nc"
