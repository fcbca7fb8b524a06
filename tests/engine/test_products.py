import pytest
import torch
import torch.nn.functional as F

from steerlens.engine.products import quick_products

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
