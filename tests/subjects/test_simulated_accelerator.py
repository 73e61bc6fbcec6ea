"""The simulated accelerator is as strict as a real one, or the tests that use it would show nothing."""

import accelerator
import pytest
import torch
from accelerator import DEVICE, simulated
from support import randn
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode


@simulated
def test_its_tensors_do_not_mix_with_the_cpus():
    x = randn(3, 4).to(DEVICE)
    with pytest.raises(TypeError, match="numpy"):
        x.numpy()
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(4)
    with pytest.raises(RuntimeError, match="same device"):
        x.index_select(0, torch.tensor([0]))
    with pytest.raises(RuntimeError, match="generator"):
        torch.randn(3, device=DEVICE, generator=torch.Generator())
    assert torch.equal((x * torch.tensor(2.0))[torch.tensor([1])].cpu(), 2 * randn(3, 4)[1:2])


@simulated
def test_views_share_its_storage():
    x = torch.zeros(2, 3, device=DEVICE)
    column = x.t()[1]
    column += 1
    assert column.untyped_storage() is x.untyped_storage()
    assert x.as_strided((2,), (3,), 1).view(torch.int32).view(torch.float32).tolist() == [1, 1]
    assert torch.add(x, 1, out=torch.empty(0, device=DEVICE)).tolist() == [[1, 2, 1]] * 2


@simulated
def test_a_dispatch_mode_sees_its_forward_and_backward():
    seen = []

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            seen.append(op.overloadpacket.__name__)
            return op(*args, **(kwargs or {}))

    def gradient(x):
        x.requires_grad_()
        mixed = F.conv1d(F.layer_norm(x, (4,)), x[..., :2]).softmax(-1)
        return torch.autograd.grad(mixed.square().sum(), x)[0]

    with Watch():
        on_device = gradient(randn(2, 3, 4).to(DEVICE))
    assert {"_softmax", "_softmax_backward_data", "convolution_backward"} <= set(seen)
    assert torch.equal(on_device.cpu(), gradient(randn(2, 3, 4)))


@simulated
def test_it_counts_transfers():
    with accelerator.traffic() as moved:
        x = randn(5).to(DEVICE)
        float(x.sum())
        x[:3].cpu()
    assert moved == accelerator.Traffic(to_cpu=[1, 3], to_device=[5])


@simulated
def test_it_can_be_wrong_or_lack_float64():
    x = torch.zeros(1, device=DEVICE)
    with accelerator.wrong("exp", 2.0):
        assert x.double().exp().item() == 2
    with accelerator.without_float64(), pytest.raises(TypeError, match="float64"):
        x.double()
    assert x.double().exp().item() == 1
