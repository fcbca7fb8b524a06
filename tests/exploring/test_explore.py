"""The explorer is driven through its controls, and judged by the HTML that it shows."""

import ast
import sys
import threading
from html import escape
from xml.etree import ElementTree

import numpy as np
import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.drawing.views import Scale, render
from steerlens.exploring.widget import Side
from steerlens.models import adapt
from tests import naive, tiny

pytest.importorskip("ipywidgets")

MARKUP = '<img src=x onerror="window.ran=1"> $x$ & </p>'
MOOD = sl.VectorSet([tiny.vector(layer, seed=layer) for layer in range(tiny.LAYERS)])
NAMED = {"mood": MOOD, "signs": tiny.vector(1, seed=7).one_bit(6), MARKUP: MOOD[:2]}
SHORT = {"max_new_tokens": 4}


class Screen:
    def __init__(self, explorer):
        *rows, self.panel = explorer.widget.children
        self.controls = {each.description: each for row in rows for each in row.children}
        self.explorer, self.frames = explorer, []
        self.panel.observe(lambda change: self.frames.append(change.new), "value")

    def set(self, **values):
        for name, value in values.items():
            self.controls[name.replace("_", " ").capitalize()].value = value
        return self

    def generate(self):
        self.controls["Generate"].click()
        return self

    def find(self, path, frame=-1):
        return ElementTree.fromstring(f"<page>{self.frames[frame]}</page>").findall(f".//{path}")

    def texts(self, frame=-1):
        return ["".join(text.itertext()) for text in self.find("section/p", frame)]

    def repeated(self, **names):
        """What the line of code gives."""
        return as_shown(eval(self.code, globals() | names))

    @property
    def kls(self):
        return [float(label.text.removeprefix("KL ")) for label in self.find("header/span")]

    @property
    def code(self):
        return self.find("pre")[0].text

    @property
    def error(self):
        (alert,) = self.find("p[@role='alert']")
        assert not self.find("pre") and not self.texts()
        return alert.text


def as_shown(texts):
    return [
        "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)
        for text in texts
    ]


@pytest.mark.parametrize(
    ("family", "dtype"),
    [
        *((name, torch.float32) for name in ("gpt1", "bloom", tiny.FAMILIES[-1])),
        ("llama", torch.bfloat16),
    ],
)
def test_the_line_of_code_repeats_the_texts(tiny_model, family, dtype):
    model = tiny_model(family) if dtype == torch.float32 else tiny.build(family, dtype)
    screen = Screen(sl.explore(model, NAMED, chat=False, max_new_tokens=10, top_k=np.int64(50)))
    seen = set()
    for change in [{"block": 0}, {"seed": 3}, {"vector": "signs"}, {"strength": 0.1 + 0.7}]:
        texts = screen.set(prompt='it\'s "late"\n\\', **change).texts()
        assert texts == screen.repeated(model=model)
        seen.add(tuple(texts))
    assert len(seen) == 4 and len(set(texts)) == 3
    assert screen.code.endswith("with_strength(0.8))]")


def test_the_line_is_in_the_notebooks_own_names(tiny_model, monkeypatch):
    names = {"lens": sl, "lm": tiny_model("gpt2"), "mood": MOOD}
    for name, value in names.items():
        monkeypatch.setattr(sys.modules["__main__"], name, value, raising=False)
    screen = Screen(sl.explore(names["lm"], {"a": MOOD}, **SHORT)).generate()
    assert screen.code.startswith("[lens.generate(lm, ") and "(mood[2].with_str" in screen.code
    assert screen.texts() == screen.repeated(**names)


@pytest.mark.parametrize("family", ["llama", "plain-llama"])
def test_interventions_open_at_their_own_strength(tiny_model, family):
    band = sl.Intervention(MOOD, positions="response").with_strength(0.07)
    named = {"band": band, "gone": sl.Intervention(MOOD[1], mode="ablate"), "one": MOOD[1] * 3}
    screen = Screen(sl.explore(tiny_model(family), named, chat=False, **SHORT)).generate()
    assert screen.explorer.intervention.strength == 0.07 and screen.texts() == screen.repeated()
    assert len(screen.set(vector="gone").texts()) == 2 and screen.texts() == screen.repeated()
    assert screen.set(vector="one").explorer.intervention.strength == pytest.approx(
        3 * MOOD[1].strength
    )


@pytest.mark.parametrize("family", ["gpt1", "llama", "bloom"])
@pytest.mark.parametrize("positions", ["all", "response"])
def test_the_kl_and_colours_are_those_of_plain_transformers(tiny_model, family, positions):
    model, plain, text = tiny_model(family), tiny.reference(family), tiny.PROMPTS[1]
    options = {"max_new_tokens": 11, "temperature": 0, "positions": positions, "chat": False}
    screen = Screen(sl.explore(model, MOOD[1], text, strength=0.6, **options)).generate()
    (prompt,), stops = encode(adapt(model), [text]), adapt(model).stop_ids
    sides = zip((-0.6, 0, 0.6), screen.kls, screen.find("section/p"), strict=True)
    for strength, kl, paragraph in sides:
        vec = MOOD[1].with_strength(strength)
        tokens = naive.greedy(plain, prompt, 11, vec, stops, positions=positions)
        expected = naive.kl(plain, prompt, tokens, vec, positions=positions)
        assert kl == pytest.approx(expected, abs=6e-4)
        projections = naive.activations(plain, prompt + tokens, 1)[len(prompt) :] @ MOOD[1].unit
        whole = [model.tokenizer.decode(tokens[: i + 1])[-1] != "�" for i in range(len(tokens))]
        expected = projections[torch.tensor(whole) & ~torch.tensor([t in stops for t in tokens])]
        shown = [float(span.get("title")) for span in paragraph]
        assert shown[: len(expected)] == pytest.approx(expected.tolist(), rel=6e-3, abs=1e-4)
    assert min(screen.kls[::2]) > 0.01


def test_the_kl_of_sampled_text_is_the_sweeps(tiny_model):
    model, prompt = tiny_model("llama"), tiny.PROMPTS[0]
    screen = Screen(sl.explore(model, MOOD, prompt, chat=False, seed=2)).set(strength=0.5)
    rows = sl.sweep(
        model, screen.explorer.intervention, [prompt], samples=1, seed=2, scorers=tiny.vowels
    ).generations.sort_values("sign")
    assert screen.texts() == as_shown(rows["text"])
    assert screen.kls == pytest.approx(rows["kl"].tolist(), abs=6e-4)


def test_the_texts_grow_together_and_are_coloured_on_the_way(tiny_model):
    screen = Screen(sl.explore(tiny_model(), MOOD, chat=False, max_new_tokens=20)).generate()
    *early, last = (screen.texts(frame) for frame in range(len(screen.frames)))
    assert early[0] == [""] * 3 and len(early) > 15
    for texts in early:
        assert all(map(str.startswith, last, texts))
    assert all(0 < len(part) < len(whole) for part, whole in zip(early[10], last, strict=True))
    assert screen.find("section/p/span", 10)[0].get("title")
    busy = [screen.find("div[@aria-busy]", frame)[0].get("aria-busy") for frame in (-2, -1)]
    assert busy == ["true", "false"]


def test_high_projections_are_blue_and_low_ones_orange(tiny_model):
    screen = Screen(sl.explore(tiny_model(), MOOD, chat=False)).generate()
    spans = sorted(screen.find("section/p/span"), key=lambda span: float(span.get("title")))
    low, middle, high = (spans[i].get("style")[-9:] for i in (0, len(spans) // 2, -1))
    assert (low[:7], high[:7]) == ("#D55E00", "#0072B2") and int(middle[7:], 16) < 10


def test_chat(tiny_model):
    model = tiny_model("llama")
    explorer = sl.explore(model, MOOD, "hello", chat={"system": "Be brief."}, positions="response")
    screen, asked = Screen(explorer).generate(), sl.chat_prompts(model, "hello", system="Be brief.")
    assert screen.texts() == screen.repeated(model=model)
    assert screen.texts()[2:] == as_shown(sl.generate(model, asked, explorer.intervention))
    assert screen.set(chat_template=False).texts()[1:2] == as_shown(sl.generate(model, "hello"))
    assert "chat_prompts" in Screen(sl.explore(model, MOOD, **SHORT)).generate().code


def test_a_model_without_a_template_gets_plain_text():
    model = tiny.build("gpt1")
    model.tokenizer.chat_template = None
    screen = Screen(sl.explore(model, MOOD, **SHORT)).generate()
    assert "Chat template" not in screen.controls and "chat" not in screen.code
    assert "no chat template" in Screen(sl.explore(model, MOOD, chat=True)).generate().error


def test_the_intervention_follows_the_controls_and_each_change_runs_once(tiny_model):
    screen = Screen(sl.explore(tiny_model(), NAMED, max_new_tokens=2))
    assert screen.explorer.intervention == sl.Intervention(MOOD[2].with_strength(0.25))
    screen.set(vector=MARKUP)
    assert sum('aria-busy="false"' in frame for frame in screen.frames) == 1
    assert screen.controls["Block"].options == (0, 1)
    assert screen.explorer.intervention == sl.Intervention(MOOD[1].with_strength(0.25))
    screen.set(block=0, strength=0.4, vector="mood")
    assert screen.explorer.intervention == sl.Intervention(MOOD[0].with_strength(0.4))
    assert len(set(screen.set(strength=0).texts())) == 1


def test_a_change_from_another_thread_takes_over(tiny_model):
    model = tiny_model()
    screen = Screen(sl.explore(model, MOOD, max_new_tokens=6))
    other = threading.Thread(target=lambda: screen.set(seed=5))

    def change_once(_):
        if len(screen.frames) == 3:
            first_run = screen.explorer._latest
            other.start()
            while other.is_alive() and screen.explorer._latest is first_run:
                other.join(0.01)

    screen.panel.observe(change_once, "value")
    screen.generate()
    other.join()
    assert sum('aria-busy="false"' in frame for frame in screen.frames) == 1
    assert "seed=5" in screen.code and screen.texts() == screen.repeated(model=model)


@pytest.mark.parametrize("family", ["gpt1", "llama"])
def test_the_model_is_run_as_it_stands_and_left_so(tiny_model, family):
    model, plain, other = tiny_model(family), tiny.reference(family), tiny.vector(0, seed=9)
    (prompt,) = encode(adapt(model), ["it"])
    with sl.attach(model, other):
        before, random = model(torch.tensor([prompt])), torch.get_rng_state()
        hooks = {name: list(point.fwd_hooks) for name, point in model.hook_dict.items()}
        explorer = sl.explore(model, MOOD, "it", chat=False, temperature=0, max_new_tokens=6)
        screen = Screen(explorer).generate()
        assert screen.texts() == screen.repeated(model=model)
        assert hooks == {name: point.fwd_hooks for name, point in model.hook_dict.items()}
        assert torch.equal(model(torch.tensor([prompt])), before)
        assert torch.equal(torch.get_rng_state(), random)
    assert screen.find("header/b")[1].text == "Attachments only"
    tokens = naive.greedy(plain, prompt, 6, other, adapt(model).stop_ids)
    assert screen.kls[1] == pytest.approx(naive.kl(plain, prompt, tokens, other), abs=6e-4)
    assert screen.generate().kls[1] == 0


def test_errors_replace_the_texts_until_their_cause_is_gone(tiny_model):
    model = tiny_model("gpt2")
    vectors = {
        "good": MOOD,
        "bare": sl.SteeringVector(MOOD[1].values, 1),
        "narrow": sl.SteeringVector([1.0, 2.0], 1, resid_norm=1.0),
    }
    screen = Screen(sl.explore(model, vectors, max_new_tokens=4))
    good = screen.set(prompt="it").generate().texts()
    assert "calibrate" in screen.set(vector="bare").error
    assert "width 2" in screen.set(vector="narrow").error
    assert "empty" in screen.set(prompt=" ", vector="good").error
    assert "past the model's limit" in screen.set(prompt="it " * 200).generate().error
    assert "seed must be" in screen.set(prompt="it", seed=-1).error
    assert screen.set(seed=0, block=2, strength=0.25).texts() == good

    def fail(resid, hook):
        raise failure

    model.add_hook("blocks.0.hook_resid_post", fail)
    failure = RuntimeError(MARKUP)
    assert screen.generate().error == f"RuntimeError: {MARKUP}"
    failure = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        screen.generate()
    assert "Interrupted" in screen.error
    model.reset_hooks()
    assert screen.generate().texts() == good


def test_text_stays_text(tiny_model):
    screen = Screen(sl.explore(tiny_model(), NAMED, MARKUP, max_new_tokens=2)).set(vector=MARKUP)
    constants = [n.value for n in ast.walk(ast.parse(screen.code)) if isinstance(n, ast.Constant)]
    assert constants.count(MARKUP) >= 1 and not screen.find("img")
    side = Side(1, MARKUP, None, (), [(0, MARKUP), (1, MARKUP), (2, "\u202e\n")], {0: 1.0}, 0.1)
    rest = {"scale": Scale(0, 1), "note": MARKUP, "code": MARKUP, "busy": False, "error": ""}
    html = render("explorer.html", sides=[side] * 3, **rest)
    assert "<img" not in html and html.count(escape("<img")) == 11 and "\\u202e\n" in html


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"vectors": [MOOD[0]]}, "not list"),
        ({"vectors": {}}, "Name each vector"),
        ({"vectors": dict(MOOD.items())}, "give a VectorSet"),
        ({"prompt": ["a", "b"]}, "one plain text"),
        ({"strength": -1}, "positive strength"),
        ({"chat": "yes"}, "True, False or a dict"),
        ({"chat": {"tools": [len]}}, "line of code"),
        ({"positions": [0]}, "positions must be one of"),
        ({"max_tokens": 4}, "no option 'max_tokens'"),
    ],
)
def test_bad_arguments(tiny_model, arguments, message):
    with pytest.raises(sl.InputError, match=message):
        sl.explore(tiny_model(), **{"vectors": MOOD} | arguments)


def test_without_ipywidgets_the_error_says_what_to_install(tiny_model, monkeypatch):
    monkeypatch.setitem(sys.modules, "ipywidgets", None)
    with pytest.raises(sl.SteerlensError, match="pip install ipywidgets"):
        sl.explore(tiny_model(), MOOD)
