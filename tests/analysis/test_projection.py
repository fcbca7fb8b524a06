from importlib import import_module
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode, shared_start
from steerlens.engine.levels import ready
from steerlens.models import adapt
from tests import naive, tiny


@pytest.mark.parametrize("family", ["gpt1", "llama", "bloom"])
@pytest.mark.parametrize("site", ["resid_post", "attn_out"])
def test_projections_match_transformers(tiny_model, family, site):
    model, vectors = tiny_model(family), [tiny.vector(0, site=site), tiny.vector(2, 1, site=site)]
    table = sl.project(model, sl.VectorSet(vectors), tiny.PROMPTS).table
    assert list(table) == ["text", "layer", "position", "token", "projection"]
    for text, ids in zip(tiny.PROMPTS, encode(adapt(model), tiny.PROMPTS), strict=True):
        for vec in vectors:
            rows = table[(table["text"] == text) & (table["layer"] == vec.layer)]
            expected = naive.activations(tiny.reference(family), ids, vec.layer, site) @ vec.values
            assert rows["projection"].tolist() == pytest.approx(expected / vec.norm, abs=1e-4)
            assert "".join(rows["token"]).endswith(text)


def test_it_follows_a_steered_generation(tiny_model):
    model, vec = tiny_model("llama"), tiny.vector()
    steering, call = (
        sl.Intervention(vec, positions="response"),
        (model, vec, "the room", " was warm"),
    )
    change = (
        sl.project(*call, steering=steering).table["projection"]
        - sl.project(*call).table["projection"]
    )
    before = len(encode(adapt(model), ["the room"])[0]) - 1
    assert change.tolist() == pytest.approx([0] * before + [3] * (len(change) - before), abs=1e-4)


def test_a_massive_activation_moves_neither_the_colours_nor_a_cap(tiny_model):
    model, vec = tiny_model("llama"), tiny.vector()

    def sink(resid, hook):
        return resid + 1000 * vec.values * (torch.arange(resid.shape[1]) == 2)[:, None]

    model.add_hook(vec.hook, sink)
    result = sl.project(model, vec, sl.builtin_prompts()[:8])
    usual = result.table.query("position not in (0, 2)")["projection"]
    assert result.quantile(0.9).to_dict() == pytest.approx({1: usual.quantile(0.9)})
    assert sl.Intervention(vec, mode="cap", limit=result.quantile(1)).edits[0].operation.level == (
        (1, usual.max()),
    )
    spans = ElementTree.fromstring(result._repr_html_()).iterfind(".//span[@title]")
    assert len({span.get("style") for span in spans}) > len(usual) / 2


def test_tokens_stay_text_and_characters_stay_whole(tiny_model):
    text = '<b>"&$x$ 喜\x1b'
    result = sl.project(tiny_model(), tiny.vector(), text)
    spans = ElementTree.fromstring(result._repr_html_()).iterfind(".//span[@title]")
    assert "".join(span.text or "" for span in spans) == text.replace("\x1b", r"\x1b")
    assert result.plot().axes[0].images[0].get_array().shape == (1, len(result.table))


def test_top_has_the_strongest_tokens_in_context_however_the_corpus_is_cut(tiny_model, monkeypatch):
    model, corpus = tiny_model("llama"), sl.builtin_prompts()[:20]
    vectors = sl.VectorSet([tiny.vector(0), tiny.vector(2, 1)])
    table = sl.project(model, vectors, corpus).table.query("position > 0")
    monkeypatch.setattr(import_module("steerlens.engine.activations"), "_CHARACTERS_AT_ONCE", 100)
    result = sl.project(model, vectors, iter(corpus))
    for lowest in (False, True):
        top = result.top(4, lowest, context=50)
        ranked = table.sort_values(["layer", "projection"], ascending=[True, lowest])
        expected = ranked.groupby("layer").head(4)
        assert top["projection"].tolist() == pytest.approx(expected["projection"], abs=1e-4)
        assert top["token"].tolist() == expected["token"].tolist()
        assert (top["before"] + top["token"] + top["after"] == tiny.END + top["text"]).all()
    assert "table" not in vars(result)

    top = result.top(3, context=1)
    lines = ElementTree.fromstring(top._repr_html_()).findall(".//span[@title]/..")
    assert len(lines) == 6
    for line, row in zip(lines, top.itertuples(), strict=True):
        (chosen,) = (span for span in line.iter("span") if "outline" in span.get("style"))
        assert (chosen.text, len(line.findall("span")) <= 3) == (row.token, True)


def test_the_figure_has_a_panel_for_each_text(tiny_model):
    result = sl.project(tiny_model(), tiny.vector(), tiny.PROMPTS, layers="all")
    lengths = result.table.groupby("text", sort=False)["position"].nunique().tolist()
    for chosen, expected in [(None, lengths), ([1, 3], lengths[1::2]), (2, [lengths[2]])]:
        images = [ax.images[0] for ax in result.plot(chosen).axes if ax.images]
        assert [image.get_array().shape for image in images] == [(3, n) for n in expected]


@pytest.mark.weights
def test_gpt1s_words_have_spaces_between_them(gpt1):
    vec, text = sl.SteeringVector(torch.ones(768), 0), "we found it unspeakably dreary"
    result = sl.project(gpt1, vec, text)
    top = result.top(99)
    assert set(top["before"] + top["token"] + top["after"]) == {f"{text} "}
    spans = ElementTree.fromstring(result._repr_html_()).iterfind(".//span[@title]")
    assert "".join(span.text for span in spans) == f"{text} "


def test_a_pool_decides_the_tokens_of_a_mean_and_of_its_controls(tiny_model):
    model, vec, other = tiny_model("llama"), tiny.vector(), tiny.vector(seed=5)
    chats = sl.chat_pairs(model, sl.Pairs.builtin()[::77], request="say it").texts
    answers = [
        naive.activations(tiny.reference("llama"), ids, 1)[shared_start(prompt, ids) :]
        for ids, prompt in zip(
            encode(adapt(model), chats),
            encode(adapt(model), sl.chat_prompts(model, ["say it"] * 6)),
            strict=True,
        )
    ]
    found = sl.project(model, vec, chats, pool="response")
    assert found.mean()[1] == pytest.approx(float((torch.cat(answers) @ vec.unit).mean()), abs=1e-4)
    by_text = found.by_text()
    assert by_text["tokens"].tolist() == list(map(len, answers))
    assert by_text["max"].tolist() == pytest.approx(
        [float((x @ vec.unit).max()) for x in answers], abs=1e-4
    )
    steering = sl.Intervention(vec, mode="ablate", to=found.mean()).fitted_to(adapt(model))
    control = ready(adapt(model), steering.randomised(SimpleNamespace(vector=lambda _: other)))
    level = sl.activations(model, "it was good", steering=control)[1][0] @ other.unit
    assert level == pytest.approx(float((torch.cat(answers) @ other.unit).mean()), abs=1e-4)


def test_by_turn_covers_each_turns_content(tiny_model):
    model, vec = tiny_model("llama"), tiny.vector()
    said = ["be kind", "the room", "it was good", "and the food", "it was bad"]
    roles = ["system", "user", "assistant", "user", "assistant"]
    chat = [{"role": role, "content": text} for role, text in zip(roles, said, strict=True)]
    found = sl.project(model, vec, [chat[1:3], chat])
    table, tokens = found.by_turn().query("number == 1"), found.table.iloc[::-1]
    assert table["role"].tolist() == roles and table["turn"].tolist() == [0, 1, 2, 3, 4]
    for row, text in zip(table[::-1].itertuples(), said[::-1], strict=True):
        while not "".join(tokens["token"][: row.tokens][::-1]).endswith(text):
            tokens = tokens[1:]
            assert len(tokens)
        assert "".join(tokens["token"][: row.tokens][::-1]).strip() == text
        assert row.mean == pytest.approx(tokens["projection"][: row.tokens].mean(), abs=1e-5)
    with pytest.raises(sl.InputError, match="no turns"):
        sl.project(model, vec, "it was").by_turn()
