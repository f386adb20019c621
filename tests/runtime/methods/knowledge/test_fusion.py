import pytest
import torch
from torch import nn

import kcompile


@pytest.mark.parametrize("recurrent", [True, False])
def test_equals_the_equation(recurrent):
    torch.manual_seed(0)
    expert = nn.GRU(2, 3, batch_first=True) if recurrent else nn.Linear(2, 3)
    fusion = kcompile.GatedFusion(expert, features=4, expert_features=3)
    hidden, inputs = torch.randn(2, 5, 4), torch.randn(2, 5, 2)
    states = expert(inputs)[0] if recurrent else expert(inputs)
    advice = states @ fusion.project.weight.T + fusion.project.bias
    own, other = fusion.gate.weight.chunk(2, 1)
    gate = 1 / (1 + (-(hidden @ own.T + advice @ other.T + fusion.gate.bias)).exp())
    torch.testing.assert_close(fusion(hidden, input=inputs), (1 - gate) * hidden + gate * advice)


def test_training_leaves_the_expert_as_it_was():
    expert = nn.Sequential(nn.Linear(2, 3), nn.BatchNorm1d(3))
    before = {name: value.clone() for name, value in expert.state_dict().items()}
    model = nn.ModuleList([kcompile.GatedFusion(expert, 4, 3)]).train()
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=1)
    hidden = torch.randn(5, 4, requires_grad=True)
    model[0](hidden, torch.randn(5, 2)).sum().backward()
    optimizer.step()
    torch.testing.assert_close(dict(expert.state_dict()), before, rtol=0, atol=0)
    assert hidden.grad.any() and model[0].gate.weight.grad.any()


def test_shapes_never_broadcast():
    fusion = kcompile.GatedFusion(nn.Identity(), 4, 3)
    with pytest.raises(kcompile.InputError, match=r"\[2, 5, 3\], not \[2, 1, 3\]"):
        fusion(torch.ones(2, 5, 4), torch.ones(2, 1, 3))
    with pytest.raises(kcompile.InputError, match=r"hidden must have shape \[..., 4\]"):
        fusion(torch.ones(2, 3), torch.ones(2, 3))
