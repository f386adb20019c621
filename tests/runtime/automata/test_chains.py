"""Finite-state rules on their chain, against enumeration."""

from math import inf

import pytest
import torch
from torch.testing import assert_close

import kcompile
from kcompile_runtime.sequences.padded_engine import PaddedEngine
from tests.runtime.automata.chain_files import FACTORS, ChainFile, chain_of, random_file
from tests.runtime.truth import ON_GPU

SWEEPS = [
    pytest.param(("numba", "cpu"), id="numba"),
    pytest.param(("triton", "cuda"), id="triton-cuda", marks=ON_GPU),
]
CPU = ("numba", "cpu")
HEAD = "domain T\ndomain V = 0..{}\noutput y[T]: V\n"


@pytest.fixture(autouse=True)
def no_circuit(monkeypatch):
    """Nothing here may take the general route."""
    monkeypatch.delattr(PaddedEngine, "circuit_for")


def randomise(rules, generator, scale=1.0):
    for table in rules.factors.values():
        table.data.copy_(scale * torch.randn(table.shape, generator=generator))
    if len(rules.weights):
        rules.learn_weights().double()


def assert_same_with_gradients(ours, truth, learned, generator):
    assert_close(ours.cpu(), truth, rtol=1e-9, atol=1e-9)
    upstream = torch.randn(truth.shape, generator=generator).double()
    gradients = [
        torch.autograd.grad(
            each, learned, upstream.to(each), retain_graph=True, materialize_grads=True
        )
        for each in (ours, truth)
    ]
    assert_close(*gradients, rtol=1e-7, atol=1e-8)


def check_file(kernel, seed, values=3, lengths=(3, 1, 5, 0, 2, 4, 3, 5, 2), scale=1.0):
    file, generator = random_file(seed, values), torch.Generator().manual_seed(seed)
    rules, device = file.rules(kernel), kernel[1]
    assert (chain_of(rules).pools is not None) == (values > 3), file.text
    randomise(rules, generator, scale)
    words = {length: file.words(length) for length in set(lengths) - {0}}
    lengths = [length for length in lengths if words.get(length, True)]
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    x = scale * torch.randn(*mask.shape, values, generator=generator).double()
    x = x.masked_fill(~mask[..., None], torch.nan).requires_grad_()
    tables = {name: table.cpu() for name, table in rules.factors.items()}
    target = torch.full(mask.shape, -100)
    truths = {name: x.new_zeros(len(x)) for name in ("log_prob", "entropy", "loss")}
    truths["marginals"], allowed = torch.zeros_like(x), torch.zeros_like(x, dtype=torch.bool)
    answers, log_probs = rules.top_k(x.to(device), 6, mask=mask.to(device))
    listed = torch.zeros_like(log_probs, device="cpu")
    best = rules.predict(x.to(device), mask=mask.to(device)).cpu()
    for row, length in enumerate(lengths):
        if not length:
            continue
        valid, own = torch.tensor(words[length]), x[row, :length]
        scores = file.log_weights(words[length], own, tables, rules.weights.cpu())
        posterior = scores.log_softmax(0)
        label = valid[torch.randint(len(valid), (), generator=generator)]
        is_known = torch.rand(length, generator=generator) < 0.7
        target[row, :length] = label.where(is_known, -100)
        truths["log_prob"][row] = scores.logsumexp(0) - own.logsumexp(1).sum()
        truths["entropy"][row] = -(posterior.exp() * posterior).sum()
        truths["loss"][row] = -posterior[((valid == label) | ~is_known).all(1)].logsumexp(0)
        one_hot = torch.nn.functional.one_hot(valid, values)
        truths["marginals"][row, :length] = (posterior.exp()[:, None, None] * one_hot).sum(0)
        assert_close(scores[words[length].index(tuple(best[row, :length].tolist()))], scores.max())
        allowed[row, :length], found = one_hot.any(0), min(6, len(valid))
        places = [
            words[length].index(tuple(word)) for word in answers[:found, row, :length].tolist()
        ]
        listed[:found, row] = posterior[places]
        assert len(set(places)) == found and (answers[found:, row] == -100).all()
        assert_close(posterior[places], posterior.topk(found).values)
        assert (log_probs[found:, row] == -inf).all()
    placed, mask, learned = x.to(device), mask.to(device), [x, *rules.parameters()]
    assert_same_with_gradients(log_probs.nan_to_num(neginf=0.0), listed, learned, generator)
    assert_close(rules.allowed(mask=mask)["y"].cpu(), allowed)
    if scale == 1:
        logits = rules.marginal_logits(placed, mask=mask).cpu()
        assert (logits[~allowed] == -inf).all()
        expected = truths["marginals"][allowed].log()
        assert_same_with_gradients(logits[allowed], expected, learned, generator)
    loss = kcompile.ConstrainedNLLLoss(rules, reduction="none")
    for name, truth in truths.items():
        query = getattr(rules, name, lambda x, mask: loss(x, target.to(device), mask=mask))
        if name == "log_prob" and file.soft and not file.factors:
            # Its last digits near 0 are the general route's.
            query = lambda x, mask: -kcompile.SemanticLoss(rules, "none")(x, mask=mask)  # noqa: E731
        assert_same_with_gradients(query(placed, mask=mask), truth, learned, generator)


@pytest.mark.parametrize("kernel", SWEEPS)
@pytest.mark.parametrize("seed", range(32))
def test_random_files_equal_enumeration(kernel, seed):
    check_file(kernel, seed, scale=[1.0, 1.0, 30.0, 1e4][seed % 4])


@pytest.mark.parametrize("kernel", SWEEPS)
@pytest.mark.parametrize("seed", [1, 2, 3, 6])
def test_values_that_no_rule_tells_apart_share_a_letter(kernel, seed):
    check_file(kernel, seed, values=45, lengths=(2, 0, 1, 2), scale=[1.0, 1e4][seed % 2])


def check_huge_masks(kernel, dtype, values):
    """The rule forces a masked value, and the ordinary scores decide where."""
    text = HEAD.format(values - 1) + "rule: count(y == 0) == 1 and count(y == 1) >= 1"
    factors = ["flow"] * (values == 3)
    text += "".join(f"\nfactor {name}{FACTORS[name][0]}" for name in factors)
    file = ChainFile(text, values, [lambda w: w.count(0) == 1 and 1 in w], [], factors)
    rules, generator = file.rules(kernel), torch.Generator().manual_seed(0)
    x, tables = torch.randn(2, 3, values, generator=generator).to(dtype), {}
    x[0, :, 0], x[0, :, 1] = torch.finfo(dtype).min, torch.finfo(dtype).min if factors else -1e20
    if factors:
        tables["flow"] = torch.randn(3, 3, generator=generator).to(dtype)
        tables["flow"][:, 2] = -1e25
    words, options = (
        torch.tensor(file.words(3)),
        {"factors": {n: t.to(kernel[1]) for n, t in tables.items()}},
    )
    placed = x.to(kernel[1]).requires_grad_()
    marginals, best = rules.marginals(placed, **options).cpu(), rules.predict(placed, **options)
    losses = kcompile.ConstrainedNLLLoss(rules, "none")(placed, best, **options)
    (gradient,) = torch.autograd.grad(losses.sum(), placed)
    for row in range(2):
        posterior = file.exact_posterior(file.words(3), x[row].detach(), tables)
        expected = (posterior[:, None, None] * torch.nn.functional.one_hot(words, values)).sum(0)
        assert_close(marginals[row], expected.to(dtype))
        assert best[row].tolist() == words[posterior.argmax()].tolist()
        assert_close(losses[row].cpu(), -posterior.max().log().to(dtype))
        assert_close(gradient[row].cpu(), (expected - torch.eye(values)[best[row].cpu()]).to(dtype))


@pytest.mark.parametrize("kernel", SWEEPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("values", [3, 24])
def test_huge_masks_cost_the_other_scores_no_digits(kernel, dtype, values):
    check_huge_masks(kernel, dtype, values)


@pytest.mark.parametrize("kernel", SWEEPS)
@pytest.mark.parametrize("values", [3, 100])
def test_certainties_nan_and_impossible_rows(kernel, values):
    rules = ChainFile(HEAD.format(values - 1) + "rule has: any(y == 1)", values, [], [], []).rules(
        kernel
    )
    x = torch.zeros(4, 2, values, dtype=torch.float64, device=kernel[1])
    x[0, :, 1], x[1, 0, 2], x[2, 1, 2], x[3] = -inf, inf, torch.nan, -inf
    losses = kcompile.SemanticLoss(rules, "none")(x.requires_grad_())
    expected = torch.tensor([0, 1 / values, torch.nan, 1 - (1 - 1 / values) ** 2], dtype=x.dtype)
    assert_close(losses.cpu(), -expected.log(), equal_nan=True)
    for result in torch.autograd.grad(losses.sum(), x)[0], rules.marginals(x), rules.entropy(x):
        assert not result[0].any() and result[2].isnan().all() and result[[1, 3]].isfinite().all()
    with pytest.raises(kcompile.InputError, match="row 0 has no valid assignment: every valid"):
        rules.predict(x)
    with pytest.raises(kcompile.InputError, match="row 1 holds NaN"):
        rules.sample(x[1:], 1)


def test_known_values_in_a_list_are_refused():
    with pytest.raises(kcompile.InputError, match="known must be a tensor"):
        kcompile.compile_text(HEAD.format(2)).allowed([1, -100])


def test_an_impossible_row_names_its_rule():
    soft = "rule weight 1: y[0] == 2\n"
    rules = kcompile.compile_text(HEAD.format(2) + soft + "rule two: count(y == 1) >= 2")
    with pytest.raises(kcompile.InputError, match="known or certain breaks the rule 'two'"):
        rules.predict(torch.zeros(3, 3), known=torch.tensor([0, -100, 2]))
    with pytest.raises(kcompile.InputError, match="its length of 1 breaks the rule 'two'"):
        rules.predict(torch.zeros(1, 3))


@pytest.mark.parametrize("shape", [(0, 5), (2, 0)])
def test_empty_batches(shape):
    rules = kcompile.compile_text(HEAD.format(99) + "rule: any(y == 1)")
    x = torch.zeros(*shape, 100, requires_grad=True)
    loss = kcompile.ConstrainedNLLLoss(rules)(x, rules.predict(x)) + rules.log_prob(x).sum()
    assert loss == 0 and torch.autograd.grad(loss, x)[0].shape == x.shape
    crf = kcompile.ConstrainedNLLLoss(kcompile.compile_text(HEAD.format(99) + "factor f[V]: y[0]"))
    crf(x, rules.predict(x)).backward()
    assert not crf.rules.factors["f"].grad.any()
    assert rules.marginal_logits(x).shape == x.shape and rules.sample(x, 3).shape == (3, *shape)


def test_errors_name_the_row_and_the_rules():
    text = "rule one: any(y == 1)\nrule two: any(y == 2)\nrule ban: all(y != 3)"
    rules, x = kcompile.compile_text(HEAD.format(999) + text), torch.zeros(2, 3, 1000)
    loss = kcompile.ConstrainedNLLLoss(rules)
    with pytest.raises(kcompile.InputError, match="must be an integer from 0 to 999"):
        loss(x, torch.tensor([[1, 2, 9], [1, 2, -1]]))
    with pytest.raises(kcompile.InputError, match="target of row 1 breaks the rule 'ban'"):
        loss(x, torch.tensor([[1, 2, 9], [1, 2, 3]]))
    with pytest.raises(kcompile.InputError, match=r"row 0 breaks the rules 'one' .* 'two'"):
        loss(x, torch.tensor([[9, -100, 9], [1, 2, 9]]))
    with pytest.raises(
        kcompile.InputError, match=r"its length of 1 breaks the rules 'one' .* 'two'"
    ):
        rules.predict(x[:, :1])


@pytest.mark.parametrize("kernel", SWEEPS)
def test_small_probabilities_keep_their_digits(kernel):
    rules = ChainFile(HEAD.format(2) + "rule: any(y == 1)", 3, [], [], []).rules(kernel)
    x = torch.tensor([[0.0, 200.0, 0.0], [-500.0, 200.0, 1.0]], dtype=torch.float64)
    x = x.to(kernel[1]).requires_grad_()
    log_broken = x.log_softmax(1)[:, ::2].logsumexp(1).sum()
    found = (-rules.log_prob(x).expm1()).log()
    assert_close(found, log_broken)
    assert_close(torch.autograd.grad(found, x), torch.autograd.grad(log_broken, x))
    assert_close(rules.marginals(x)[1, 0].log().item(), -700.0)


def check_samples(kernel, values, huge, draws):
    file = ChainFile(HEAD.format(values - 1) + "rule: any(y == 1)", values, [], [], [])
    rules, generator = file.rules(kernel), torch.Generator().manual_seed(0)
    x = 2 * torch.randn(2, 3, values, generator=generator)
    x[0, :, 1] = huge
    x, known = x.to(kernel[1]), torch.tensor([[-100] * 3, [-100, 2, -100]], device=kernel[1])
    samples = rules.sample(x, draws, generator=generator, known=known)
    assert (samples == 1).any(2).all() and (samples[:, 1, 1] == 2).all()
    shares = torch.nn.functional.one_hot(samples, values).float().mean(0)
    assert_close(shares, rules.marginals(x, known=known), rtol=0, atol=2.2 / draws**0.5)


@pytest.mark.parametrize("kernel", SWEEPS)
@pytest.mark.parametrize(("values", "huge"), [(3, 0.0), (3, -1e30), (30, 0.0)])
def test_samples_follow_the_marginals(kernel, values, huge):
    check_samples(kernel, values, huge, draws=3000)


@pytest.mark.parametrize("inputs", ["logits", "probs", "log_probs"])
def test_bools_in_each_form(inputs):
    rules = kcompile.compile_text("domain T\noutput on[T]: bool\nrule: exactly_one(on)")
    x = torch.randn(2, 6, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    forms = {"logits": x.requires_grad_(), "probs": x.sigmoid(), "log_probs": x.sigmoid().log()}
    generator = torch.Generator().manual_seed(1)
    truth = x.logsumexp(1) + (-x).sigmoid().log().sum(1)
    assert_same_with_gradients(rules.log_prob(forms[inputs], inputs=inputs), truth, x, generator)
    marginals = rules.marginals(forms[inputs], inputs=inputs)
    assert_same_with_gradients(marginals, x.softmax(1), x, generator)
    odds = rules.marginal_logits(forms[inputs], inputs=inputs)
    assert_same_with_gradients(odds, x.softmax(1).logit(), x, generator)
    assert (rules.predict(forms[inputs], inputs=inputs).argmax(1) == x.argmax(1)).all()


def crf_rules(tags, kernel):
    names = ["start", "flow", "end"]
    text = HEAD.format(tags - 1) + "\n".join(f"factor {n}{FACTORS[n][0]}" for n in names)
    return ChainFile(text, tags, [], [], names).rules(kernel)


def check_crf(kernel, tags, rows, positions):
    """Against the forward algorithm and Viterbi's, written in plain torch."""
    rules, generator = crf_rules(tags, kernel), torch.Generator().manual_seed(0)
    randomise(rules, generator)
    start, flow, end = (table.cpu() for table in rules.factors.values())
    x = torch.randn(rows, positions, tags, generator=generator).double().requires_grad_()
    lengths = torch.randint(1, positions + 1, (rows, 1), generator=generator)
    mask, placed = (torch.arange(positions) < lengths).to(kernel[1]), x.to(kernel[1])

    def total(combine):
        alpha = start + x[:, 0]
        for at in range(1, positions):
            alpha = torch.where(at < lengths, combine(alpha[..., None] + flow, 1) + x[:, at], alpha)
        return combine(alpha + end, 1)

    best = rules.predict(placed, mask=mask)
    losses = kcompile.ConstrainedNLLLoss(rules, "none")(placed, best, mask=mask)
    truth = total(torch.logsumexp) - total(torch.amax)
    assert_same_with_gradients(losses, truth, [x, *rules.parameters()], generator)


@pytest.mark.parametrize("kernel", SWEEPS)
@pytest.mark.parametrize(("tags", "threads"), [(9, 1), (37, 1), (130, 2)])
def test_long_rows_of_many_tags(kernel, tags, threads, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    check_crf(kernel, tags, rows=11, positions=30)


@pytest.mark.parametrize("kernel", SWEEPS)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_a_bare_tensor_gives_what_a_dict_does(kernel, reduction):
    rules, generator = crf_rules(4, kernel), torch.Generator().manual_seed(0)
    randomise(rules, generator)
    x = torch.randn(4, 5, 4, generator=generator).double().requires_grad_()
    mask, target = torch.rand(4, 5, generator=generator) < 0.7, torch.arange(20).view(4, 5) % 4
    mask[0], target[1], target[2, 1:3] = False, -100, -100
    placed, mask, target = (each.to(kernel[1]) for each in (x, mask, target.where(mask, 99)))
    loss = kcompile.ConstrainedNLLLoss(rules, reduction)
    named = loss({"y": placed}, {"y": target}, mask=mask).cpu()
    assert_same_with_gradients(
        loss(placed, target, mask=mask), named, [x, *rules.parameters()], generator
    )
    assert_close(rules.predict(placed, mask=mask), rules.predict({"y": placed}, mask=mask)["y"])


def test_graph_capture_gives_the_same():
    rules, generator = crf_rules(4, CPU), torch.Generator().manual_seed(0)
    randomise(rules, generator)
    x = torch.randn(3, 5, 4, generator=generator).double().requires_grad_()
    mask, loss = torch.rand(3, 5, generator=generator) < 0.7, kcompile.ConstrainedNLLLoss(rules)

    def step(x, mask):
        best = rules.predict(x, mask=mask)
        return loss(x, best, mask=mask) + rules.marginals(x, mask=mask)[..., 0].sum()

    captured = torch.compile(step, backend="aot_eager", fullgraph=True)(x, mask)
    assert_same_with_gradients(captured, step(x, mask), [x, *rules.parameters()], generator)
