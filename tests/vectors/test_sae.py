import io
import json
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import steerlens as sl
from steerlens.models import adapt
from steerlens.vectors import loading
from steerlens.vectors.fitting import fitted
from tests import tiny

DECODER = torch.arange(20.0).view(5, 4)
SCOPE = "gemma-scope-2b-pt-mlp/layer_3/width_16k/average_l0_9/params.npz"


def save(folder, name, cfg=None, decoder=DECODER):
    file = folder / name
    file.parent.mkdir(parents=True, exist_ok=True)
    if name.endswith(".npz"):
        np.savez_compressed(file, W_enc=np.zeros((4, 5)), W_dec=decoder)
    else:
        save_file({"W_dec": decoder, "W_enc": torch.zeros(4, 5)}, file)
    if cfg is not None:
        file.with_name("cfg.json").write_text(json.dumps(cfg))
    return file


@pytest.mark.parametrize(
    ("name", "cfg", "site"),
    [
        (
            "sae_weights.safetensors",
            {"metadata": {"hook_name": "blocks.3.hook_resid_pre"}},
            "resid_pre",
        ),
        ("sae_weights.safetensors", {"hook_name": "blocks.3.hook_attn_out"}, "attn_out"),
        ("sae_weights.safetensors", {"hook_point": "blocks.3.hook_resid_post"}, "resid_post"),
        ("layers.3/sae.safetensors", {"k": 32}, "resid_post"),
        ("layers.3.mlp/sae.safetensors", {"k": 32}, "mlp_out"),
        (SCOPE, None, "mlp_out"),
    ],
)
def test_a_feature_is_its_decoder_row_at_the_recorded_hook(tmp_path, name, cfg, site):
    file = save(tmp_path, name, cfg)
    for source in (tmp_path, file):
        vec = sl.load_sae_feature(source, 2)
        assert (vec.values.tolist(), vec.place) == ([8, 9, 10, 11], (3, site))
    with pytest.raises(sl.InputError, match="from 0 to 4"):
        sl.load_sae_feature(file, 5)
    with pytest.raises(sl.InputError, match="is for the layer 3"):
        sl.load_sae_feature(file, 2, layer=4)


def test_an_unrecorded_hook_is_asked_for_and_another_one_refused(tmp_path):
    file = save(tmp_path, "params.npz", decoder=np.asfortranarray(DECODER))
    with pytest.raises(sl.FileError, match="Give site="):
        sl.load_sae_feature(file, 1, layer=0)
    assert sl.load_sae_feature(file, 1, layer=0, site="resid_post").values.tolist() == [4, 5, 6, 7]
    heads = save(tmp_path, "z/sae_weights.safetensors", {"hook_name": "blocks.0.attn.hook_q"})
    with pytest.raises(sl.FileError, match="cannot steer"):
        sl.load_sae_feature(heads, 0)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A repository of two autoencoders. It lists what is fetched, and the sizes of ranges read."""
    names = [f"layers.{layer}/sae.safetensors" for layer in (1, 2)]
    for name in names:
        save(tmp_path, name, decoder=torch.arange(4000.0).view(1000, 4).bfloat16())
    seen = SimpleNamespace(fetched=[], sizes=[], ranges=True)

    class Remote(io.FileIO):
        def read(self, size):
            seen.sizes.append(size)
            return super().read(size if seen.ranges else -1)

    def fetch(repository, files, revision):
        seen.fetched += files
        return tmp_path

    monkeypatch.setattr(loading, "_list_repository", lambda *_: dict.fromkeys(names, 2**32))
    monkeypatch.setattr(loading, "fetch", fetch)
    monkeypatch.setattr(loading, "open_remote", lambda _, name, __: Remote(tmp_path / name))
    return seen


@pytest.mark.parametrize("ranges", [True, False])
def test_only_one_row_is_fetched_where_the_hub_serves_ranges(hub, ranges):
    hub.ranges = ranges
    vec = sl.load_sae_feature("owner/saes", 3, filename="layers.2")
    assert (vec.layer, vec.values.tolist()) == (2, [12, 13, 14, 15])
    whole = [] if ranges else ["layers.2/sae.safetensors"]
    assert hub.fetched == [*whole, "layers.2/cfg.json", "layers.2/config.json"]
    assert sum(hub.sizes) < 200


@pytest.mark.parametrize(
    ("hook", "site"),
    [
        ("model.layers.12", "resid_post"),
        ("blocks.12.hook_out", "resid_post"),
        ("blocks.12.hook_in", "resid_pre"),
        ("model.language_model.layers.12.output", "resid_post"),
        ("model.layers.12.post_feedforward_layernorm.output", "mlp_out"),
    ],
)
@pytest.mark.parametrize("setting", ["hook_name", "hf_hook_point_out"])
def test_other_names_for_a_hook(tmp_path, setting, hook, site):
    save_file({"w_dec": DECODER}, tmp_path / "params.safetensors")
    (tmp_path / "config.json").write_text(json.dumps({setting: hook}))
    vec = sl.load_sae_feature(tmp_path, 1)
    assert (vec.values.tolist(), vec.place, vec.method) == ([4, 5, 6, 7], (12, site), "sae")


@pytest.mark.parametrize("weights", [{"decoder.weight": DECODER.T}, {"W_dec": DECODER}])
def test_a_torch_state_dict(tmp_path, weights):
    torch.save(weights, tmp_path / "ae.pt")
    trainer = {"layer": 3, "submodule_name": "resid_post_layer_3"}
    (tmp_path / "config.json").write_text(json.dumps({"trainer": trainer}))
    vec = sl.load_sae_feature(tmp_path, 4)
    assert (vec.values.tolist(), vec.place) == ([16, 17, 18, 19], (3, "resid_post"))
    torch.save({"other": DECODER}, tmp_path / "ae.pt")
    with pytest.raises(sl.FileError, match="'other', and no decoder"):
        sl.load_sae_feature(tmp_path, 0)


@pytest.mark.parametrize("folder", ["scope_2", "dictionary"])
def test_the_reported_autoencoders(shared, folder):
    vec = sl.load_sae_feature(shared / "faults" / folder, 0)
    assert (vec.values.tolist(), vec.place) == ([1, 2, 3], (1, "resid_post"))


@pytest.mark.parametrize("family", ["llama", "gemma2", "olmo2", "granite"])
def test_a_modules_feature_is_refused_where_its_output_is_rescaled(tmp_path, tiny_model, family):
    model, decoder = tiny_model(family), torch.eye(tiny.WIDTH)
    for module in ("mlp", "self_attn"):
        file = save(tmp_path, f"layers.1.{module}/sae.safetensors", decoder=decoder)
        vec = sl.load_sae_feature(file, 0)
        for form in (vec, vec + tiny.vector(1, site=vec.site)):
            refused = pytest.raises(sl.ModelError, match="norms or scales")
            with nullcontext() if family == "llama" else refused:
                assert fitted(adapt(model), form) == form
