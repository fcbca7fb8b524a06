"""Small templates of our own, each with one habit of a real one."""

from datetime import datetime
from unittest.mock import patch

import pytest
import torch
from tokenizers import pre_tokenizers

import steerlens as sl
from steerlens.data.chat import prefixed
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from tests import naive, tiny

TURNS = "{% for m in messages %}<{{ m.role }}>{{ m.content }}\n{% endfor %}"
OPEN = "{% if add_generation_prompt %}<assistant>{% endif %}"
TEMPLATES = {
    "with BOS": tiny.TEMPLATE,
    "no BOS": TURNS + OPEN,
    "thinking that can be turned off": (
        "{% for m in messages %}<{{ m.role }}>{% if loop.last and m.role == 'assistant' %}"
        "<think></think>{% endif %}{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}"
        "<assistant>{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
    ),
    "opens a thought": TURNS + "{% if add_generation_prompt %}<assistant><think>{% endif %}",
    "a space before the answer": (
        "{% for m in messages %}{% if m.role == 'assistant' %} {{ m.content | trim }} </s>"
        "{% else %}[Q] {{ m.content }} [/Q]{% endif %}{% endfor %}"
    ),
    "dated": "{{ strftime_now('%d %b %Y %f') }}" + TURNS + OPEN,
}
NO_SYSTEM = (
    "{% if messages[0].role == 'system' %}{{ raise_exception('No system role') }}{% endif %}"
)
HISTORY = [
    {"role": "user", "content": "hello"},
    {"role": "assistant", "content": "yes?"},
    {"role": "user", "content": "how was it?"},
]
QUESTIONS = ["how was it?", "and the room?", "was it far?", "who came?"]


@pytest.fixture
def model(tiny_model, request, monkeypatch):
    model = tiny_model("llama")
    monkeypatch.setattr(model.tokenizer, "chat_template", getattr(request, "param", tiny.TEMPLATE))
    return model


every_template = pytest.mark.parametrize("model", TEMPLATES.values(), ids=TEMPLATES, indirect=True)


def template_ids(model, turns, **options):
    with patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2024, 7, 26)
        return tuple(model.tokenizer.apply_chat_template(turns, **options)["input_ids"])


@every_template
@pytest.mark.parametrize("options", [{}, {"enable_thinking": False}])
def test_prompts_have_the_templates_own_ids(model, options):
    system = [{"role": "system", "content": "be brief"}]
    prompts = sl.chat_prompts(model, [HISTORY, "hello"], system="be brief", **options)
    assert encode(adapt(model), prompts) == [
        template_ids(model, system + turns, add_generation_prompt=True, **options)
        for turns in (HISTORY, HISTORY[:1])
    ]
    assert sl.chat_prompts(model, system + HISTORY, **options) == prompts[:1]


@every_template
def test_an_answer_is_read_as_a_finished_turn_has_it(model):
    records = [{"messages": HISTORY, "chosen": "it was good.", "rejected": "it was bad."}]
    pairs = sl.chat_pairs(model, sl.Pairs.from_table(records), system=("be glad", "be sad"))
    turns = [{"role": "system", "content": "be sad"}, *HISTORY]
    whole = template_ids(model, [*turns, {"role": "assistant", "content": "it was bad."}])
    (ids,) = encode(adapt(model), pairs.negative)
    assert ids == whole[: len(ids)]
    read = sl.tokens_read(model, pairs, pool="response")["read"]
    assert read.str.strip().tolist() == ["it was good.", "it was bad."]


def test_a_last_token_that_merges_with_the_turns_end_is_the_merged_one():
    model = tiny.build("llama")
    model.tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(
        False, use_regex=False
    )
    model.tokenizer.chat_template = "{% for m in messages %}:{{ m.content }}he end{% endfor %}"
    (ids,) = encode(adapt(model), sl.chat_pairs(model, sl.Pairs(["at t"], ["b"])).positive)
    turns = [
        {"role": "user", "content": "Tell me something."},
        {"role": "assistant", "content": "at t"},
    ]
    assert ids == template_ids(model, turns)[: len(ids)]
    assert model.tokenizer.decode(ids).endswith("at the")


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("paired", [False, True])
def test_only_the_answers_are_pooled_whatever_each_sides_prompts(model, chat, paired):
    prompts, answers = ["praise it. well?", "be frank with me. well?"], [" it is superb.", " dull."]
    texts = list(map(str.__add__, prompts, answers))
    pairs = sl.Pairs(texts[:1], texts[1:], prompts=prompts, paired=paired)
    pairs = sl.chat_pairs(model, pairs) if chat else pairs
    if chat:
        assert pairs.negative == (f"{tiny.END}user: {prompts[1]}\nassistant: dull.",)
    counts = []
    for text, answer in zip(pairs.texts, answers, strict=True):
        # In a chat the space before the answer is the template's.
        begins = len(text) - len(answer.lstrip() if chat else answer)
        spans = model.tokenizer(str(text), return_offsets_mapping=True)["offset_mapping"]
        counts.append(sum(end > begins for _, end in spans))
    rows, plain = encode(adapt(model), pairs.texts), tiny.reference("llama")
    plus, minus = (
        naive.activations(plain, ids, 1)[-n:].mean(0) for ids, n in zip(rows, counts, strict=True)
    )
    torch.testing.assert_close(sl.extract(model, pairs, pool="response")[1].values, plus - minus)


def test_labelled_questions_are_the_users_turn(model):
    table = sl.Pairs.from_table({"prompt": ["up?", "down?"], "label": [1, 0]})
    typed = sl.chat_pairs(model, sl.Pairs(["up?"], ["down?"]), role="user")
    assert (
        sl.chat_pairs(model, table).texts == typed.texts == sl.chat_prompts(model, ["up?", "down?"])
    )
    with pytest.raises(sl.InputError, match="no response"):
        sl.extract(model, typed, pool="response")


def test_tables_and_scorers_see_the_question(model, tmp_path):
    prompts, seen = (
        [*sl.chat_prompts(model, "up?"), *sl.chat_prompts(model, "up?", system="be sad")],
        set(),
    )
    result = sl.sweep(
        model,
        tiny.vector(),
        prompts,
        max_new_tokens=3,
        out=tmp_path,
        scorers=lambda p, t: seen.add(p) or 0,
    )
    for own in (result, sl.SweepResult.load(tmp_path)):
        assert {*own.generations["prompt"], *own.samples()["prompt"], *own.per_prompt().index} == {
            "up?"
        }
        assert own.generations["templated"].unique().tolist() == prompts
    assert seen - {"This is"} == {"up?"}


@pytest.mark.parametrize("model", [TEMPLATES["dated"]], indirect=True)
def test_the_date_does_not_move(model):
    assert sl.chat_prompts(model, "a") == sl.chat_prompts(model, "a")
    assert "2024" in sl.chat_prompts(model, "a")[0]


def test_controls_are_read_as_the_vector_was_and_prompt_by_system(model):
    plain = sl.Pairs(["good", "fine day"], ["bad", "a dull day"])
    pairs = sl.chat_pairs(model, plain, request="well?")
    vec = sl.extract(model, pairs, pool="response")[1]
    controls = sl.Controls(plain, ["shuffled", "prefix"], ("be glad", "be sad"), draws=1)
    options = {"max_new_tokens": 4, "temperature": 0}
    result = sl.sweep(
        model, vec, sl.chat_prompts(model, "up?"), scorers=len, controls=controls, **options
    )
    swapped = sl.chat_pairs(
        model, sl.Pairs(["good", "a dull day"], ["bad", "fine day"]), request="well?"
    )
    expected = sl.extract(model, swapped, pool="response")[1]
    assert abs(result.vectors["block 1 dense: shuffled #1"].cosine(expected)) == pytest.approx(1)
    led = result.generations.query("vector == 'prefix' and sign == -1")["text"].tolist()
    assert led == sl.generate(model, sl.chat_prompts(model, "up?", system="be sad"), **options)


def test_persona_pairs_are_the_models_own_answers_under_each_system_prompt(model):
    pairs = sl.persona_pairs(model, "be glad", "be sad", iter(QUESTIONS), max_new_tokens=4, seed=2)
    for side, system in ((pairs.positive, "be glad"), (pairs.negative, "be sad")):
        prompts = sl.chat_prompts(model, QUESTIONS, system=system)
        answers = sl.generate(model, prompts, max_new_tokens=4, seed=2)
        assert list(side) == [f"{p}{a.rstrip()}" for p, a in zip(prompts, answers, strict=True)]
    assert sl.Controls(pairs).prompt_prefixes([], chat=True) == ("be glad", "be sad")


@pytest.mark.parametrize(
    ("model", "prompts", "system", "message"),
    [
        (tiny.TEMPLATE, HISTORY[0], None, "one message"),
        (tiny.TEMPLATE, HISTORY[1:2], None, "cannot be continued"),
        (tiny.TEMPLATE, [[{"text": "a"}]], None, "not a message"),
        (tiny.TEMPLATE, "user: a\nassistant:\n", None, "template already"),
        (NO_SYSTEM + TURNS, "a", "be brief", "No system role.*user's turn"),
        ("{{ messages[-1].content }}", "a", "be brief", "drops the system prompt"),
        (None, "a", None, "no chat template"),
    ],
    indirect=["model"],
)
def test_bad_input(model, prompts, system, message):
    with pytest.raises(sl.InputError, match=message):
        sl.chat_prompts(model, prompts, system=system)


def test_pairs_are_not_templated_twice(model):
    with pytest.raises(sl.InputError, match="template already"):
        sl.chat_pairs(model, sl.chat_pairs(model, sl.Pairs(["a"], ["b"])))


@every_template
def test_the_start_of_an_answer_is_continued(model):
    start = "Sure, here"
    turns = [*HISTORY, {"role": "assistant", "content": start}]
    (prompt,) = sl.chat_prompts(model, turns)
    assert encode(adapt(model), [prompt]) == [
        template_ids(model, turns, continue_final_message=True)
    ]
    assert (prompt.question, prompt.response) == ("how was it?", "")
    assert sl.chat_prompts(model, HISTORY, prefill=start) == [prompt]
    assert (
        prefixed(adapt(model), prompt, "be sad")
        == sl.chat_prompts(model, turns, system="be sad")[0]
    )


def test_a_prefill_for_each_prompt(model):
    begun, plain = sl.chat_prompts(model, ["up?", "down?"], prefill=["Yes: ", ""])
    assert begun.endswith("up?\nassistant: Yes: ") and [plain] == sl.chat_prompts(model, "down?")
    with pytest.raises(sl.InputError, match="1 prefills for 2 prompts"):
        sl.chat_prompts(model, ["up?", "down?"], prefill=["Yes"])
    with pytest.raises(sl.InputError, match="Drop prefill"):
        sl.chat_prompts(model, HISTORY[:2], prefill="Yes")


def rain(town: str):
    """Rain.

    Args:
        town: Where.
    """


TOOLS = (
    "{{ tools[0].function.name }}{% for m in messages %}<{{ m.role }}>{% if m.content is none %}"
    "{{ m.tool_calls[0].function.name }}{% else %}{{ m.content }}{% endif %}\n{% endfor %}" + OPEN
)


@pytest.mark.parametrize("model", [TOOLS], indirect=True)
def test_tools_are_rendered_as_transformers_does_and_recorded(model):
    call = {"type": "function", "function": {"name": "rain", "arguments": {"town": "Ely"}}}
    turns = [HISTORY[0], {"role": "assistant", "content": None, "tool_calls": [call]}]
    with pytest.raises(sl.InputError, match="tool's reply"):
        sl.chat_prompts(model, turns, tools=[rain])
    turns.append({"role": "tool", "content": "wet"})
    expected = template_ids(model, turns, tools=[rain], add_generation_prompt=True)
    assert encode(adapt(model), sl.chat_prompts(model, turns, tools=[rain])) == [expected]
    plain = sl.Pairs.from_table([{"messages": turns, "chosen": "good", "rejected": "bad"}])
    pairs = sl.chat_pairs(model, plain, tools=[rain])
    assert encode(adapt(model), pairs.positive)[0][: len(expected)] == expected
    assert sl.extract(model, pairs)[1].chat["tools"][0]["function"]["name"] == "rain"
    with pytest.raises(sl.InputError, match="docstring"):
        sl.chat_prompts(model, "a", tools=[lambda town: 0])
