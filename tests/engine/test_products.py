import pytest
import torch
import torch.nn.functional as F
from transformers.pytorch_utils import Conv1D

from steerlens.engine.products import quick_products, quicken

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="no oneDNN")


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("learned", [False, True])
def test_products_and_gradients_are_torchs_own(transposed, learned):
    torch.manual_seed(0)
    x, bias = torch.randn(7, 300, requires_grad=True), torch.randn(250)
    weight = (torch.randn(300, 250).T if transposed else torch.randn(250, 300)) / 17
    wanted = [x, weight.requires_grad_()] if learned else [x]

    def run():
        both = F.linear(x[None], weight)[0] * torch.addmm(bias, x, weight.T)
        return both, *torch.autograd.grad(both.sum(), wanted)

    with quick_products(x.device, x.dtype):
        got = run()
    torch.testing.assert_close(got, run(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("rows", [1, 5])
@pytest.mark.parametrize("threads", [1, 2, 3])
def test_quickened_layers_give_their_own_results(rows, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    torch.manual_seed(0)
    layers = torch.nn.Sequential(Conv1D(300, 256), torch.nn.Linear(300, 256, bias=False))
    layers[0].bias.data.normal_()
    x = torch.randn(1, rows, 256, requires_grad=True)
    expected = layers.requires_grad_(False)(x)
    quicken(layers)
    found = layers(x)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), x) for y in (found, expected)))
