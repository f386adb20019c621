"""What every module that learns from facts, experts or preferences must do."""

import copy
import pickle

import pytest
import torch
from torch import nn

import kcompile
from tests.runtime.methods.knowledge.graphs import rules_of

TRIPLES = [(0, 0, 1), (1, 1, 2), (3, 0, 1)]


def context():
    module = kcompile.KnowledgeContext(rules_of(TRIPLES), "triple", 2, hops=2)
    return module, (torch.ones(2, 2), torch.tensor([[0], [5]]))


def graftnet():
    text = {"sentences": torch.tensor([[1, 2, 1]]), "mentions": torch.tensor([[0, -100, 4]])}
    module = kcompile.GraftNet(rules_of(TRIPLES), "triple", 3, **text)
    return module, (torch.tensor([[1, 2], [2, 0]]), module.retrieve(torch.tensor([[0], [5]]), 5))


def fusion():
    return kcompile.GatedFusion(nn.Linear(2, 3), 4, 3), (torch.ones(2, 4), torch.ones(2, 2))


def laplacian():
    rules = kcompile.compile_text("domain N = 0..2\nfact near(N, N) = {(0, 1), (2, 1)}")
    return kcompile.LaplacianLoss(rules, "near", torch.rand(2)), (torch.eye(3),)


def preference():
    return kcompile.PreferenceLoss(), (torch.ones(2), torch.zeros(2), torch.tensor([0.5, 1]))


every_module = pytest.mark.parametrize("build", [context, graftnet, fusion, laplacian, preference])


@every_module
def test_copies_agree(build):
    module, inputs = build()
    restored, _ = build()
    restored.load_state_dict(module.state_dict())
    for other in (copy.deepcopy(module), pickle.loads(pickle.dumps(module)), restored):
        torch.testing.assert_close(other(*inputs), module(*inputs))


@every_module
def test_every_tensor_follows_the_module(build):
    module, inputs = build()
    expected = module(*inputs)
    # A tensor made on the default device, and not on the module's, would now hold no values.
    with torch.device("meta"):
        found = module(*inputs)
    torch.testing.assert_close(found, expected)
    held = [value for part in module.to("meta").modules() for value in vars(part).values()]
    assert all(value.is_meta for value in held if isinstance(value, torch.Tensor))


@every_module
def test_autocast(build):
    torch.manual_seed(0)
    module, inputs = build()
    with torch.autocast("cpu", torch.bfloat16):
        found = module(*inputs)
    torch.testing.assert_close(found.float(), module(*inputs), atol=0.1, rtol=0.1)


@pytest.mark.parametrize("build", [fusion, laplacian, preference])
def test_compiles_as_one_graph(build):
    module, inputs = build()
    compiled = torch.compile(module, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(*inputs), module(*inputs))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("build", [context, graftnet])
def test_compiles_in_pieces(build):
    module, inputs = build()
    torch.testing.assert_close(torch.compile(module, backend="eager")(*inputs), module(*inputs))


@every_module
def test_what_is_no_tensor_is_refused(build):
    module, inputs = build()
    # The fusion's second argument is the expert's to check.
    for at in range(1 if build is fusion else len(inputs)):
        with pytest.raises(kcompile.InputError, match="not str"):
            module(*inputs[:at], "text", *inputs[at + 1 :])
