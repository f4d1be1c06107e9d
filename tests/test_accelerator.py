"""Every method, task and command on a pretend accelerator."""

import pytest
import torch

from tests.device_flows import FLOWS, originals
from tests.pretend_accelerator import DEVICE, DeviceError, pretend_accelerator

STEPS = 12


@pytest.mark.parametrize(
    "mistake",
    [
        lambda x: x + torch.ones(3),
        lambda x: torch.cat([x * 2, x.cpu()]),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.nn.Linear(3, 1)(x),
        lambda x: x.normal_(generator=torch.Generator()),
        lambda x: x[:2].numpy(),
        lambda x: torch.autograd.grad(x.requires_grad_().sum(), x)[0].numpy(),
    ],
)
def test_it_refuses_what_a_gpu_refuses(mistake):
    with pretend_accelerator(), pytest.raises(DeviceError):
        mistake(torch.ones(3).to(DEVICE))


def test_it_allows_what_a_gpu_allows():
    with pretend_accelerator():
        x = torch.arange(3.0, device=DEVICE)
        picked = x[torch.tensor([2, 0])] * torch.tensor(2.0) + x.new_tensor([1, 1])
        assert (picked.device, picked.cpu().numpy().tolist()) == (DEVICE, [5, 1])


@pytest.mark.slow
@pytest.mark.parametrize("name", FLOWS)
def test_a_flow_runs_on_it_and_mixes_no_devices(name, request):
    if name in ("latency", "frontier"):
        request.getfixturevalue("converting")
    originals()
    with pretend_accelerator() as accelerator:
        figure = FLOWS[name](DEVICE, STEPS)
    assert accelerator.operations > 100
    assert 0 <= figure <= 1
