"""A control is the same procedure with a random direction, and an edit knows its sign and size."""

import pytest
import torch

import steerlens as sl
from steerlens.data.tokenizing import encode
from steerlens.models import adapt
from steerlens.steering.edit import Edit
from steerlens.steering.operation import Operation
from tests import naive, tiny

pytestmark = pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
VEC, TEXTS = tiny.vector(), sl.builtin_prompts()[:6]
PAIRS = sl.Pairs([f"{text} good" for text in TEXTS], [f"{text} bad" for text in TEXTS])
RANDOM = sl.Controls(kinds=["random"], draws=3)


def controls_of(model, steering):
    named = sl.evaluate(model, {"real": steering}, PAIRS, controls=RANDOM).interventions
    return [control for name, control in named.items() if name != "real"]


def later_tokens(model, layer, site="resid_post"):
    plain, rows = tiny.reference("llama"), encode(adapt(model), TEXTS)
    return torch.cat([naive.activations(plain, ids, layer, site)[1:] for ids in rows])


@pytest.mark.parametrize("given", ["texts", "projection"])
def test_each_direction_has_its_own_level_at_each_place(tiny_model, given):
    model = tiny_model("llama")
    to = TEXTS if given == "texts" else sl.project(model, VEC, TEXTS).mean()
    real = sl.Intervention(VEC, mode="ablate", sites="all", to=to)
    with sl.attach(model, real) as attached:
        steerings = [attached.intervention, *controls_of(model, real)]
    steps = [step for steering in steerings for edit in steering.edits for step in edit.steps]
    assert len({step.operation.level for step in steps}) == 4 * 3
    for place, operation, *_ in steps:
        expected = (later_tokens(model, *place) @ operation.vector.unit).mean()
        assert operation.level == pytest.approx(float(expected), abs=1e-4)


def test_a_caps_control_has_its_own_quantile(tiny_model):
    model = tiny_model("llama")
    for control in controls_of(model, sl.Intervention(VEC, mode="cap", limit=TEXTS, quantile=0.8)):
        (step,) = control.edits[0].steps
        expected = (later_tokens(model, 1) @ step.operation.vector.unit).quantile(0.8)
        assert step.operation.level == pytest.approx(float(expected), abs=1e-4)


def test_a_level_that_is_only_a_number_has_no_control(tiny_model, tmp_path):
    model = tiny_model("llama")
    means = sl.project(model, VEC, TEXTS).mean()
    sl.Intervention(VEC, mode="ablate", to=means).save(tmp_path / "saved")
    assert TEXTS[0].encode() not in (tmp_path / "saved").read_bytes()
    edited = sl.project(model, VEC, TEXTS).mean()
    edited[1] = 7
    of_another = sl.project(model, tiny.vector(seed=5), TEXTS).mean()
    numbers = [
        sl.Intervention(VEC, mode="ablate", to=n) for n in (0.3, means + 1, edited, of_another)
    ]
    for steering in (*numbers, sl.load_intervention(tmp_path / "saved")):
        with pytest.raises(sl.InputError, match="to=texts"):
            controls_of(model, steering)
    with pytest.raises(sl.InputError, match="sites each have their own"):
        sl.Intervention(VEC, mode="ablate", sites="all", to={1: 0.3})
    with pytest.raises(sl.InputError, match="quantile"):
        sl.Intervention(VEC, mode="cap", limit=TEXTS)


def test_one_heads_control_is_as_many_other_heads(tiny_model):
    vec = tiny.vector(site="z").replace(n_heads=4).at_heads([0, 2])
    for control in controls_of(tiny_model("llama"), vec):
        assert control.vectors[0].values.view(4, -1).any(1).tolist() == [False, True, False, True]
        assert control.vectors[0].norm == pytest.approx(vec.norm)


class Doubling(Operation):
    mode = "doubling"

    def apply(self, x):
        return 2 * x


def without_head_0(z, _values):
    z[:, :8] = 0
    return z


def test_a_control_is_never_the_edit_itself(tiny_model):
    no_tensor = sl.Intervention.of([Edit.of(Doubling(), (1,), ("resid_post",))])
    for steering in (no_tensor, sl.Intervention(tiny.vector(site="z"), mode=without_head_0)):
        with pytest.raises(sl.InputError, match="Leave controls out"):
            controls_of(tiny_model("llama"), steering)


@pytest.mark.parametrize("texts", [None, TEXTS])
def test_a_knock_out_matches_torch_hooks(tiny_model, texts):
    model, plain, ids = tiny_model("llama"), tiny.reference("llama"), [5, 9, 2, 7]

    def setting(layer, site, channels):
        def change(x):
            mean = later_tokens(model, layer, site).mean(0)[channels]
            x = x.clone()
            x[0, 1:, channels] = mean if texts else 0
            return x

        return naive.at_site(plain, layer, site, change)

    with setting(1, "z", slice(16, 24)), setting(0, "mlp_out", slice(None)):
        expected = naive.log_probs(plain, ids)
    steering = sl.knock_out(model, ["head 1.2", "MLP 0"], texts)
    with sl.attach(model, steering):
        torch.testing.assert_close(
            model(torch.tensor([ids]))[0].log_softmax(-1), expected, atol=1e-4, rtol=0
        )
    for control in controls_of(model, steering):
        head, mlp = (edit.operation for edit in control.edits)
        assert head.part.startswith("head") and head.part != "head 1.2"
        assert mlp.part in ("mlp 1", "mlp 2")
        if texts:
            torch.testing.assert_close(
                mlp.mean, later_tokens(model, *mlp.place).mean(0), atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("part", ["head 1", "head 1.4", "mlp 3", "embedding", 7])
def test_a_part_that_the_model_lacks_is_named(tiny_model, part):
    with pytest.raises(sl.InputError, match=r"names no part|from 0 to 3|3 blocks"):
        sl.knock_out(tiny_model("llama"), [part])


@pytest.mark.parametrize(
    ("mode", "conditions"),
    [(without_head_0, 1), (lambda x, v: x + v.abs(), 2), (lambda x, v: x + v, 4)],
)
def test_a_function_runs_at_the_signs_and_sizes_that_it_has(run, mode, conditions):
    result = run(vectors={"f": tiny.vector(site="z")}, mode=mode)
    assert len(result.shifts()) == conditions
    if conditions < 4:
        assert result.summary()["effect"].tolist() == result.shifts()["shift"].tolist()
        assert result.summary()["effect"].all()


def test_the_pair_that_is_the_prefix_is_not_scored_under_it(tiny_model):
    result = sl.evaluate(tiny_model("llama"), VEC, PAIRS, controls=True)
    assert result.manifest.prefixes == PAIRS[0]
    assert set(result.table.query("vector == 'prefix'")["pair"]) == {1, 2, 3, 4, 5}
    assert not result.missing


def test_a_mixture_keeps_its_ratio_and_a_band_gets_the_strength_at_each_block(run):
    a, b = tiny.vector(1), tiny.vector(1, seed=1)
    mixtures = {"1:4": [a, 4 * b], "4:1": sl.Intervention(4 * a) + sl.Intervention(b)}
    texts = run(vectors=mixtures).generations.groupby("vector")["text"].agg(tuple)
    assert texts["1:4"] != texts["4:1"]
    scaled = sl.Intervention([a, 4 * b]).with_strength(0.2)
    assert [vec.strength for vec in scaled.vectors] == pytest.approx([0.05, 0.2])
    band = sl.Intervention(sl.VectorSet([a, 4 * tiny.vector(2)])).with_strength(0.2)
    assert [vec.strength for vec in band.vectors] == pytest.approx([0.2, 0.2])


def test_the_kl_means_the_same_in_a_sweep_and_an_evaluation(tiny_model):
    model, how = tiny_model("llama"), {"temperature": 0, "max_new_tokens": 1}
    swept = sl.sweep(model, VEC, "the room was", scorers=len, **how).shifts()["kl"]
    text = sl.Pairs(["the room was a"], ["the room was the"], prompts=["the room was"]).texts[0]
    evaluated = sl.evaluate(model, VEC, PAIRS, neutral=[text]).summary()["kl"][1:]
    assert evaluated.tolist() == pytest.approx(swept.tolist(), abs=1e-5)


@pytest.mark.weights
def test_a_mean_ablations_control_costs_less_than_the_edit_on_smollm2():
    model, pairs = sl.load_model("HuggingFaceTB/SmolLM2-135M-Instruct"), sl.Pairs.builtin()[::10]
    vec = sl.extract(model, pairs, layers=20)[20]
    steering = sl.Intervention(vec, mode="ablate", to=sl.builtin_prompts()[:24])
    summary = sl.evaluate(model, steering, pairs[:1], controls=RANDOM, neutral=TEXTS).summary()
    _, real, control = summary["kl"]
    assert control < real


@pytest.mark.filterwarnings("ignore::steerlens.SteerlensWarning")
@pytest.mark.parametrize("strengths", [None, 0.4])
def test_an_unrelated_concepts_vector_has_the_same_kl(tiny_model, strengths):
    model, pairs = tiny_model("llama"), sl.Pairs.builtin()[::7]
    vec = sl.extract(model, pairs)[1].with_strength(0.3)
    controls = sl.Controls(
        kinds=["random", "unrelated"], equal_kl=True, unrelated=sl.Pairs.builtin("food")
    )
    result = sl.evaluate(model, {"v": vec}, pairs, controls=controls, strengths=strengths)
    assert result.vectors["v: unrelated"].cosine(sl.extract(model, controls.unrelated)[1]) > 0.9999
    kls = (
        result.rows.query("sign != 0")
        .groupby(["vector", "sign"])["kl"]
        .mean()
        .groupby("vector")
        .max()
    )
    assert kls.tolist() == pytest.approx([kls["v"]] * 7, rel=0.03)


def test_a_folder_with_an_unrelated_control_grows(tiny_model, tmp_path):
    vec = sl.extract(tiny_model(), sl.Pairs.builtin()[::7])[1]
    options = {"controls": sl.Controls(kinds=["unrelated"]), "out": tmp_path, "max_new_tokens": 2}
    first = sl.sweep(tiny_model(), vec, tiny.PROMPTS[:2], strengths=0.2, **options)
    more = sl.sweep(tiny_model(), vec, tiny.PROMPTS, strengths=[0.2, 0.9], **options)
    assert len(more.rows.merge(first.rows)) == len(first.rows)
