"""A stand-in splices an autoencoder in the way that SAELens 6 does."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn
from transformer_lens.hook_points import HookPoint

import steerlens as sl
from steerlens.models import adapt
from tests import tiny

TEXTS = ["the room was"], [" very warm"]
TOKENS = torch.tensor([[5, 9, 2]])


class Autoencoder(nn.Module):
    """Lossy, but by less than half precision's tolerance."""

    def __init__(self):
        super().__init__()
        self.hook_sae_output = HookPoint()
        # They stand for a feature that no trial pass makes fire.
        self.rare_feature = nn.Parameter(torch.ones(tiny.WIDTH))
        self.register_buffer("threshold", torch.ones(1))
        self.cfg = SimpleNamespace(k=4, device="cpu")

    def forward(self, x):
        return self.hook_sae_output(lossy(x))


def lossy(x, hook=None):
    return x + 0.04 * x.flip(-1)


class SplicedBridge(tiny.TransformerBridge):
    def add_sae(self):
        self.blocks[1].hook_out = sae = Autoencoder()
        sae.hook_sae_output.name = "blocks.1.hook_out.hook_sae_output"
        for name in ("hook_out", "hook_resid_post"):
            self._hook_registry[f"blocks.1.{name}.hook_sae_output"] = sae.hook_sae_output

    def reset_saes(self):
        for name in ("hook_out", "hook_resid_post"):
            del self._hook_registry[f"blocks.1.{name}.hook_sae_output"]
        self.blocks[1].hook_out = point = self._hook_registry["blocks.1.hook_out"]
        point.name = "blocks.1.hook_out"

    @property
    def hook_dict(self):
        hidden = "blocks.1.hook_out" if isinstance(self.blocks[1].hook_out, Autoencoder) else None
        return {name: point for name, point in self._hook_registry.items() if name != hidden}


class SplicedHooked:
    def add_sae(self):
        self.blocks[1].hook_resid_post = Autoencoder()
        self.setup()

    def reset_saes(self):
        self.blocks[1].hook_resid_post = HookPoint()
        self.setup()


def spliceable(family, dtype=torch.float32):
    model = tiny.build(family, dtype)
    if family == "llama":
        model.__class__ = SplicedBridge
    else:
        model.__class__ = type("Spliced", (SplicedHooked, type(model)), {})
    return model


@pytest.mark.parametrize("family", ["llama", "gpt1"])
@pytest.mark.parametrize("used_before", [False, True])
def test_a_splice_counts_in_half_precision(family, used_before):
    model, twin = spliceable(family, torch.bfloat16), tiny.build(family, torch.bfloat16)
    unspliced = sl.nll(model if used_before else twin, *TEXTS)
    model.add_sae()
    twin.add_hook("blocks.1.hook_resid_post", lossy)
    assert sl.nll(model, *TEXTS) == sl.nll(twin, *TEXTS) != unspliced


@pytest.mark.parametrize("family", ["llama", *["hooked-gpt2"] * tiny.TL3])
def test_an_attachment_outlasts_splicing_and_unsplicing(family):
    model, twin, vec = spliceable(family), tiny.build(family), tiny.vector(1)

    def by_hand(edit):
        return twin.run_with_hooks(TOKENS, fwd_hooks=[("blocks.1.hook_resid_post", edit)])

    with sl.attach(model, vec):
        model.add_sae()
        assert list(sl.attached(model)) == ["default"]
        torch.testing.assert_close(model(TOKENS), by_hand(lambda x, hook: lossy(x) + vec.values))
        model.reset_saes()
        torch.testing.assert_close(model(TOKENS), by_hand(lambda x, hook: x + vec.values))
        model.add_sae()
    torch.testing.assert_close(model(TOKENS), by_hand(lossy))
    model.reset_saes()
    torch.testing.assert_close(model(TOKENS), twin(TOKENS))


@pytest.mark.parametrize("family", ["llama", "gpt1"])
def test_another_autoencoder_does_not_continue_a_stored_run(family, run, tmp_path):
    model = spliceable(family)
    model.add_sae()
    small = {"vectors": {"a": tiny.vector(0)}, "strengths": 0.5, "samples": 1, "max_new_tokens": 2}
    first = run(model=model, out=tmp_path, **small)
    (sae,) = (module for module in adapt(model).modules if isinstance(module, Autoencoder))
    for owner, name in ((sae.rare_feature, "data"), (sae, "threshold"), (sae.cfg, "k")):
        before = getattr(owner, name)
        setattr(owner, name, 2 * before)
        with pytest.raises(sl.InputError, match="weights"):
            run(model=model, out=tmp_path, **small)
        setattr(owner, name, before)
    sae.cfg.device = "elsewhere"
    assert run(model=model, out=tmp_path, **small).generations.equals(first.generations)
