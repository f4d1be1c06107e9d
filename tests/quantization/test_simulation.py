import torch

from prunelab.artifact.quantization import ActivationScale
from prunelab.quantization.simulation import rounded


def test_rounding_and_its_gradient_are_those_of_pytorchs_fake_quantisation():
    # Within half a step beyond either end, PyTorch's own still passes the gradient.
    x = torch.cat([torch.rand(500) * 7.9 - 0.6, torch.tensor([-3.0, -0.7, 7.5, 99.0])]).requires_grad_()
    ours = rounded(x, ActivationScale(scale=1 / 32, zero_point=20))
    theirs = torch.fake_quantize_per_tensor_affine(x, 1 / 32, 20, 0, 255)
    assert ours.equal(theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (ours, theirs)))
