import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

import steerlens as sl
from steerlens.vectors import locating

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
    heads = save(tmp_path, "z/sae_weights.safetensors", {"hook_name": "blocks.0.attn.hook_z"})
    with pytest.raises(sl.FileError, match="cannot steer"):
        sl.load_sae_feature(heads, 0)


def test_only_the_chosen_autoencoder_is_fetched_from_the_hub(tmp_path, monkeypatch):
    names, asked = [f"layers.{layer}/sae.safetensors" for layer in (1, 2)], []
    for name in names:
        save(tmp_path, name)
    monkeypatch.setattr(locating, "_list_repository", lambda *_: dict.fromkeys(names, 2**32))
    monkeypatch.setattr(locating, "fetch", lambda _, files, __: asked.extend(files) or tmp_path)
    assert sl.load_sae_feature("owner/saes", 0, filename="layers.2").layer == 2
    assert asked == [names[1], "layers.2/cfg.json"]
