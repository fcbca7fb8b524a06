import pickle

import pytest
import torch

import steerlens as sl
from tests import naive, tiny

IDS = [5, 9, 2, 7]
BAND = sl.VectorSet([tiny.vector(0), tiny.vector(1, seed=1, norm=1.5)], 3)
ENDS = sl.Pairs(*([f"{text} {end}" for text in sl.builtin_prompts()[:12]] for end in "XY"))


def steered(model, steering):
    with sl.attach(model, steering):
        return model(torch.tensor([IDS]))[0].log_softmax(-1)


def test_one_direction_at_every_block_and_several_sites(tiny_model):
    vec, sites = tiny.vector(), ["resid_pre", "attn_out", "mlp_out"]
    everywhere = [vec.replace(layer=layer, site=site) for layer in range(3) for site in sites]
    expected = naive.log_probs(tiny.reference("llama"), IDS, everywhere, mode="ablate")
    gone = sl.Intervention(vec, mode="ablate", layers="all", sites=sites)
    torch.testing.assert_close(steered(tiny_model("llama"), gone), expected, atol=1e-4, rtol=0)


def test_a_sum_applies_its_parts_in_order(tiny_model):
    model, vec = tiny_model(), tiny.vector()
    push, erase = sl.Intervention(vec), sl.Intervention(vec, mode="ablate")
    torch.testing.assert_close(steered(model, push + erase), steered(model, erase))
    torch.testing.assert_close(
        steered(model, sum([erase, push])), steered(model, sl.Intervention(vec, mode="clamp"))
    )


def test_scaling_reaches_every_part_that_has_a_size():
    band, cap = sl.Intervention(BAND), sl.Intervention(BAND[0], mode="cap", limit=1.0)
    assert (band.strength, band.with_strength(0.1).strength) == (None, 0.1)
    assert -(2 * band + cap) / 4 == sl.Intervention(BAND * -0.5) + cap
    assert not cap.scales


def test_a_limit_for_each_block(tiny_model):
    model = tiny_model()
    with sl.attach(model, sl.Intervention(BAND, mode="cap", limit={0: -1, 1: -2})):
        cache = model.run_with_cache(torch.tensor([IDS]))[1]
    for vec, limit in zip(BAND.values(), (-1, -2), strict=True):
        assert (cache[vec.hook] @ vec.values).max() / vec.norm == pytest.approx(limit, abs=1e-4)


def test_it_prints_readably():
    both = sl.Intervention(BAND, keep_norm=True) + sl.Intervention(
        BAND[1], mode="ablate", layers="all"
    )
    assert both.description == "add at blocks 0, 1, keeping the norm; ablate at every block"
    assert repr(both).splitlines()[2:4] == [
        "  add at block 1, keeping the norm (strength 0.25)",
        "  ablate at every block (block 1's vector)",
    ]


def test_it_saves_and_loads_whole(tiny_model, tmp_path):
    gate, path = sl.probe(tiny_model(), ENDS)[1], tmp_path / "steering.safetensors"
    whole = sl.Intervention(BAND, positions=slice(2, None), keep_norm=True, when=gate)
    whole += sl.Intervention(BAND[0], mode="cap", limit=0.1, layers="all", positions=[0, -1])
    whole.save(path)
    assert sl.load_intervention(path) == whole == pickle.loads(pickle.dumps(whole))
    with pytest.raises(sl.InputError, match="cannot be saved"):
        sl.Intervention(BAND, mode=torch.add).save(path)
    with pytest.raises(sl.FileError, match="holds no probe"):
        sl.load_probe(path)
    path.write_bytes(path.read_bytes().replace(b'{\\"version\\": 3', b'{\\"version\\": 9', 1))
    with pytest.raises(sl.FileError, match="Upgrade"):
        sl.load_intervention(path)


@pytest.mark.parametrize("family", ["gpt1", "llama", "neox"])
@pytest.mark.parametrize("general", [False, True])
def test_a_gate_leaves_the_other_prompts_exactly_as_they_were(tiny_model, family, general):
    model, vec = tiny_model(family), tiny.vector(0, norm=8)
    gate, prompts = sl.probe(model, ENDS)[2], [ENDS.positive[0], *ENDS.negative[1:3]]
    if general:
        model.add_hook("hook_embed", lambda x, hook: x)
    assert (gate.predict(model, prompts) > 0.5).tolist() == [True, False, False]
    gated, greedy = sl.Intervention(vec, when=gate), {"max_new_tokens": 4, "do_sample": False}
    greedy["use_past_kv_cache"] = not tiny.LOSES_CACHE
    for run in (sl.generate, lambda m, own: m.generate(own, verbose=False, **greedy)):
        plain = run(model, prompts)
        with sl.attach(model, vec):
            pushed = run(model, prompts)
        with sl.attach(model, gated):
            assert run(model, prompts) == [pushed[0], *plain[1:]]
        assert all(map(str.__ne__, plain, pushed))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mode": "cap"}, "Give a limit"),
        ({"limit": 1}, "takes no limit"),
        ({"mode": "cap", "limit": {0: 1}}, "no entry for block 1"),
        ({"layers": [0, 1]}, "one vector"),
        ({"sites": "middle"}, "site must be"),
        ({"when": len}, "probe"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(sl.InputError, match=message):
        sl.Intervention(BAND, **options)


def test_options_are_given_in_one_place_and_functions_are_checked(tiny_model):
    with pytest.raises(sl.InputError, match="its own mode and positions"):
        sl.attach(tiny_model(), sl.Intervention(BAND), positions="response")
    with pytest.raises(sl.InputError, match="same shape"):
        sl.generate(tiny_model(), "a", BAND, mode=lambda resid, values: values)


def test_a_site_that_is_not_where_its_name_says_is_an_error(tiny_model):
    with pytest.raises(sl.ModelError, match="resid_mid"):
        sl.attach(tiny_model("opt350"), tiny.vector(site="resid_mid"))
