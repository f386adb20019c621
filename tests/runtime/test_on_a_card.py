"""Every loss and query gives on a CUDA card, with default settings, what it gives on the CPU."""

import pickle

import pytest
import torch
from torch.testing import assert_close

from tests.runtime import stateful
from tests.runtime.losses.test_contract import (
    GIVEN,
    build,
    call,
    every_loss,
    fresh_rules,
    logits,
    results,
    with_gradient,
)
from tests.runtime.truth import ON_GPU

pytestmark = [ON_GPU, pytest.mark.filterwarnings("error:.*a slower one runs")]


@every_loss
@pytest.mark.parametrize("is_moved", [True, False])
def test_a_loss(name, is_moved):
    x, loss = logits(300), build(name)
    expected = results(loss, x)
    if is_moved or name in ("embedding", "laplacian"):
        loss.cuda()
    for _ in range(2):
        found = results(loss, x.cuda())
        assert all(part.is_cuda for part in found)
        assert_close(found, expected, check_device=False)


@every_loss
def test_a_loss_under_autocast_and_compiled(name):
    x, loss = logits(300).cuda(), build(name).cuda()
    expected = results(loss, x)
    with torch.autocast("cuda"):
        assert_close(results(loss, x), expected)
    torch.compiler.reset()
    compiled = torch.compile(lambda x: call(loss, x), fullgraph=True, backend="aot_eager")
    assert_close(with_gradient(compiled, x), expected)


@pytest.mark.parametrize("query", ["log_prob", "marginals", "entropy", "expected_violations"])
def test_a_differentiable_query(query):
    def ask(x):
        return getattr(fresh_rules(), query)(x, GIVEN, partial=True).square()

    x = logits(300)
    assert_close(with_gradient(ask, x.cuda()), with_gradient(ask, x), check_device=False)


def test_answers_and_verdicts():
    rules, x = fresh_rules(), logits(300)
    answers = rules.predict(x.cuda(), GIVEN, partial=True)
    assert_close(answers.cpu(), rules.predict(x, GIVEN, partial=True))
    samples = rules.sample(x.cuda(), 3, GIVEN, partial=True)
    assert rules.satisfied(answers, GIVEN).all() and rules.satisfied(samples, GIVEN).all()
    assert str(rules.report(x.cuda(), GIVEN)) == str(rules.report(x, GIVEN))


@pytest.mark.parametrize("kind", stateful.BUILDERS)
def test_a_module_with_state(kind, monkeypatch):
    module = stateful.trained(kind).eval()
    expected = stateful.result(kind, module)
    for name in ("X", "TARGET", "NODES", "WORDS"):
        monkeypatch.setattr(stateful, name, getattr(stateful, name).cuda())
    for moved in (module.cuda(), pickle.loads(pickle.dumps(module))):
        assert_close(stateful.result(kind, moved), expected, check_device=False, atol=1e-3, rtol=0)
