import json
import sys

import numpy as np
import pytest
import torch
import transformers as hf

import steerlens as sl
from tests import tiny

TEXTS = ["it", "we sat down for dinner and then", "the room was"]
POOLINGS = [
    (None, lambda x: x.mean(0)),
    ({"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}, lambda x: x[0]),
    ({"pooling_mode_max_tokens": True}, lambda x: x.amax(0)),
    ({"pooling_mode_weightedmean_tokens": True}, lambda x: torch.arange(1.0, len(x) + 1) @ x),
    ({"pooling_mode": "lasttoken"}, lambda x: x[-1]),
]


@pytest.mark.parametrize(("config", "pool"), POOLINGS)
def test_an_encoder_is_pooled_as_it_says(config, pool, tmp_path, monkeypatch):
    torch.manual_seed(0)
    encoder = hf.BertModel(hf.BertConfig(**tiny._COMMON, **tiny._MODERN)).eval()
    encoder.save_pretrained(tmp_path)
    (tokenizer := tiny.tokenizer()).save_pretrained(tmp_path)
    if config:
        listed = [{"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"}]
        (tmp_path / "modules.json").write_text(json.dumps(listed))
        (tmp_path / "1_Pooling").mkdir()
        (tmp_path / "1_Pooling/config.json").write_text(json.dumps(config))
    module = sys.modules[sl.pair_judge.__module__]
    monkeypatch.setattr(module, "_held_out_accuracy", lambda *_: 1.0)  # The encoder is random.
    pairs = sl.Pairs(["a fine day", "good"], ["the worst of all", "bad"])

    @torch.no_grad()
    def embed(texts):
        states = (encoder(torch.tensor([tokenizer.encode(text)]))[0][0] for text in texts)
        return torch.nn.functional.normalize(torch.stack([pool(x) for x in states])).numpy()

    origin = embed(pairs.negative).mean(0)
    axis = embed(pairs.positive).mean(0) - origin
    judge = sl.pair_judge(pairs, tmp_path)
    expected = np.clip((embed(TEXTS) - origin) @ axis / (axis @ axis), *judge.limits)
    np.testing.assert_allclose(judge(TEXTS), expected, atol=1e-4)
