"""The forms that a call over an unsized domain may take, and the errors of a wrong one."""

import itertools
import math

import pytest
import torch
from torch.testing import assert_close

import kcompile
from kcompile import InputError, LimitError, SourceError, UnsupportedError
from kcompile.cli import main
from tests.runtime.truth import KERNELS, rules_on

BIO = """
domain Token
domain Tag = {O, B, I}
output tag[Token]: Tag
rule opens: tag[0] != I
rule continues: forall t in 1..len(Token) - 1: tag[t] == I -> tag[t - 1] != O
"""
CRF = (
    BIO
    + """
factor start[Tag]: tag[0]
factor flow[Tag, Tag]: (tag[t - 1], tag[t]) for t in 1..len(Token) - 1
"""
)
ALIGNMENT = """
domain Source
domain Target
output link[Source, Target]: bool
given allowed[Source, Target]: bool
rule: forall s in Source: at_most_one(link[s])
rule: forall s in Source, t in Target: link[s, t] -> allowed[s, t]
rule: len(Source) >= len(Target) ->
    forall t in Target: any(link[:, t]) or not any(allowed[:, t]) or t > 0
factor near[Source, Target, bool]: (s, t, link[s, t]) for s in Source, t in Target
"""
MASK = torch.tensor([[1, 1, 1, 1, 1], [0, 1, 0, 1, 1], [0, 0, 1, 0, 0], [0, 0, 0, 0, 0]]).bool()
LABELS = torch.tensor([[1, 2, 0, 1, 2], [2, 1, 0, 2, 0], [2, 2, 1, 2, 2], [2] * 5])
LABELS = LABELS.masked_fill(~MASK, -100)


def logits(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


@pytest.mark.parametrize("kernel", KERNELS)
def test_gradcheck_for_scores_and_tables(kernel):
    rules, device = rules_on(kernel, CRF), kernel[1]
    loss, mask, labels = kcompile.ConstrainedNLLLoss(rules), MASK.to(device), LABELS.to(device)

    def everything(x, start, flow):
        options = {"mask": mask, "factors": {"start": start, "flow": flow}}
        queries = (rules.log_prob, rules.marginals, rules.entropy)
        return loss(x, labels, **options), *(query(x, **options) for query in queries)

    leaves = [logits(*shape).to(device).requires_grad_() for shape in ((4, 5, 3), (3,), (4, 3, 3))]
    # On a card, the gradient of a gather adds its terms in any order.
    reordering = 1e-12 if device == "cuda" else 0.0
    assert torch.autograd.gradcheck(everything, leaves, fast_mode=True, nondet_tol=reordering)


@pytest.mark.parametrize("kernel", KERNELS)
def test_two_domains_with_a_dict_of_masks(kernel):
    x, table = logits(3, 3, 2), logits(3, 2, 2).flip(0)
    allowed = torch.tensor([[1, 1], [0, 1], [1, 0]])
    masks = {
        "Source": torch.tensor([[1, 1, 1], [0, 1, 1], [1, 0, 1]]).bool(),
        "Target": torch.tensor([[1, 1], [0, 1], [0, 0]]).bool(),
    }
    expected = [0.0] * 3
    for row in range(2):
        cells = (masks["Source"][row, :, None] & masks["Target"][row]).nonzero().tolist()
        first, weights = cells[0][1], []
        for values in itertools.product((0, 1), repeat=len(cells)):
            links = [cell for cell, value in zip(cells, values, strict=True) if value]
            is_valid = len({s for s, _ in links}) == len(links) and any(
                t == first for _, t in links
            )
            if is_valid and all(allowed[s, t] for s, t in links):
                pairs = zip(cells, values, strict=True)
                weights.append(
                    sum(
                        math.log((x[row, s, t] * (2 * v - 1)).sigmoid()) + table[s, t, v]
                        for (s, t), v in pairs
                    )
                )
        expected[row] = torch.stack(weights).logsumexp(0).item()
    rules, device = rules_on(kernel, ALIGNMENT), kernel[1]
    options = {"given": {"allowed": allowed}, "mask": masks, "factors": {"near": table}}
    assert rules.log_prob(x.to(device), **options).tolist() == pytest.approx(expected)
    answer = rules.predict(x.to(device), **options)
    assert torch.equal(answer.cpu() != -100, masks["Source"][..., None] & masks["Target"][:, None])
    assert rules.satisfied(answer, {"allowed": allowed}, mask=masks).all()


@pytest.mark.parametrize("kernel", KERNELS)
def test_factors_on_rules_of_a_fixed_size_take_flat_tensors(kernel):
    text = """
    domain Node = {a, b, c}
    fact edge(Node, Node) = {(a, b), (b, c)}
    output on[Node]: bool
    output size: {small, large}
    given heat: real
    rule: size == large <-> count(on) >= 2
    factor same[edge, bool]: (u, v, on[u] == on[v]) for (u, v) in edge
    factor hot[{large, small}, bool]: (size, heat > 0.5)
    """
    x, same, hot = logits(5), logits(2, 2), logits(3, 2)[1:]
    answers = torch.tensor(
        [[*on, sum(on) < 2, sum(on) >= 2] for on in itertools.product((0, 1), repeat=3)]
    )
    scores = [
        y.double() @ x + same[0, int(y[0] == y[1])] + same[1, int(y[1] == y[2])] + hot[y[3], 1]
        for y in answers
    ]
    logs = torch.stack(scores).log_softmax(0)
    rules, x = rules_on(kernel, text), x.to(kernel[1])
    options = {"given": {"heat": 0.7}, "factors": {"same": same, "hot": hot}}
    assert_close(rules.marginals(x, **options).cpu(), logs.exp() @ answers.double())
    assert rules.predict(x, **options).tolist() == answers[logs.argmax()].tolist()
    best, log_probs = rules.top_k(x, 9, **options)
    assert best.tolist() == [*answers[logs.argsort(descending=True)].tolist(), [-100] * 5]
    assert_close(log_probs[:8].cpu(), logs.sort(descending=True).values)
    loss = kcompile.ConstrainedNLLLoss(rules)
    assert_close(loss(x, answers[3], **options).cpu(), -logs[3])
    is_small = torch.tensor([-100, -100, -100, -100, 0])
    assert_close(loss(x, is_small, **options).cpu(), -logs[answers[:, 3] == 1].logsumexp(0))
    assert rules.model_count(partial=True) == 8


@pytest.mark.parametrize("kernel", KERNELS)
def test_forms_of_scores_and_batches_agree(kernel):
    rules, x, mask = rules_on(kernel, CRF), logits(4, 5, 3).to(kernel[1]), MASK.to(kernel[1])
    flow = logits(3, 3).index_fill(0, torch.tensor(2), -math.inf)
    flow[2, 0] = 0
    options = {"factors": {"flow": flow}}
    expected = rules.marginals(x, mask=mask, **options)
    best = rules.predict(x, mask=mask, **options)
    assert not ((best[:, :-1] == 2) & (best[:, 1:] > 0)).any()
    for inputs, scores in {"probs": x.softmax(-1), "log_probs": x.log_softmax(-1)}.items():
        scores = scores.masked_fill(~mask[..., None], -7.0 if inputs == "probs" else math.inf)
        assert_close(rules.marginals(scores, mask=mask, inputs=inputs, **options), expected)
        assert_close(
            rules.log_prob(scores, mask=mask, inputs=inputs, **options),
            rules.log_prob(x, mask=mask, **options),
        )
    assert_close(rules.marginals({"tag": x}, mask={"Token": mask}, **options)["tag"], expected)
    assert_close(rules.marginals(x[1], mask=mask[1], **options), expected[1])
    assert_close(rules.marginals(x[1, mask[1]], **options), expected[1, mask[1]])
    folded = rules.marginals(x.view(2, 2, 5, 3), mask=mask.view(2, 2, 5), **options)
    assert_close(folded.view(4, 5, 3), expected)
    assert_close(rules.marginals(x.mT, mask=mask, dim=1, **options).mT, expected)
    assert torch.equal(rules.predict(x.mT, mask=mask, dim=1, **options), best)
    assert_close(
        kcompile.ConstrainedNLLLoss(rules, dim=1)(x.mT, best, mask=mask),
        kcompile.ConstrainedNLLLoss(rules)(x, best, mask=mask),
    )
    assert rules.marginals(x.bfloat16(), mask=mask).dtype is torch.float32


@pytest.mark.parametrize("kernel", KERNELS)
@pytest.mark.parametrize("shape", [(0, 5), (2, 0), (2, 5)])
def test_a_batch_with_nothing_in_it(kernel, shape):
    rules = rules_on(kernel, CRF + "rule: any(tag == B)")
    x = torch.zeros(*shape, 3, device=kernel[1], requires_grad=True)
    mask = torch.zeros(shape, dtype=torch.bool, device=kernel[1])
    answers = rules.predict(x, mask=mask)
    assert answers.shape == shape
    assert (answers == -100).all()
    assert rules.satisfied(answers, mask=mask).all()
    assert (
        rules.sample(x, 2, mask=mask).shape == rules.top_k(x, 2, mask=mask)[0].shape == (2, *shape)
    )
    assert not rules.marginals(x, mask=mask).any()
    losses = [
        kcompile.ConstrainedNLLLoss(rules)(x, answers, mask=mask),
        kcompile.SemanticLoss(rules, partial=True)(x, mask=mask),
        kcompile.FuzzyLoss(rules, partial=True)(x, mask=mask),
    ]
    for loss in losses:
        assert loss == 0
        assert not torch.autograd.grad(loss, x)[0].any()


@pytest.mark.parametrize("options", [{}, {"penalty": "log"}, {"tnorm": "godel", "forall": "min"}])
def test_a_masked_fuzzy_loss_is_that_of_the_cut_rows(options):
    text = BIO + "rule: tag[1] != tag[len(Token) - 1]\nrule: count(tag == B) <= len(Token) // 2 + 1"
    loss, x = (
        kcompile.FuzzyLoss(kcompile.compile_text(text), **options),
        logits(4, 5, 3).requires_grad_(),
    )

    def cut(row):
        """Rules of the row's own size, without the instance that it lacks."""
        length = int(MASK[row].sum())
        sized = text.replace("domain Token", f"domain Token = 0..{length - 1}")
        sized = sized if length > 1 else sized.replace("tag[1] != tag[len(Token) - 1]", "true")
        return kcompile.FuzzyLoss(kcompile.compile_text(sized), **options)(
            x[row, MASK[row]].flatten()
        )

    found = loss(x.masked_fill(~MASK[..., None], math.nan), mask=MASK)
    expected = sum(map(cut, range(3))) / 3
    assert_close(found, expected)
    assert_close(torch.autograd.grad(found, x), torch.autograd.grad(expected, x))
    assert_close(loss.truth(x, mask=MASK)[1], loss.truth(x[1, MASK[1]]))
    assert (loss.truth(x, mask=MASK)[3] == 1).all()


def test_a_masked_numeric_loss():
    text = """
    domain Step
    output level[Step]: real
    given limit[Step]: real
    rule: forall t in 1..len(Step) - 1: level[t - 1] <= level[t]
    rule: level[len(Step) - 1] <= limit[0]
    """
    loss = kcompile.NumericLoss(kcompile.compile_text(text), reduction="none")
    level, given = (
        torch.tensor([3.0, 5.0, math.nan, 1.0, 2.0]).expand(4, 5),
        {"limit": torch.arange(5.0)},
    )
    mask = torch.tensor([[1, 1, 0, 1, 1], [0, 1, 0, 0, 1], [1, 0, 0, 0, 0], [0] * 5]).bool()
    assert loss(level, given, mask=mask).tolist() == pytest.approx([4 / 3 + 2, 3 + 1, 3, 0])
    assert loss.violation(level, given, mask=mask)[1].tolist() == [3, 1]


def test_real_givens_guard_rules_and_real_outputs_need_partial():
    text = "domain T\noutput on[T]: bool\ngiven heat[T]: real\n"
    text += "rule: forall t in T: heat[t] > 1 -> on[t]\nrule: sum(heat) / len(T) < 0 -> not on[0]"
    heat = torch.tensor([[2.0, math.nan, 0.0], [math.nan, -3.0, 2.0]])
    rules = kcompile.compile_text(text)
    found = rules.marginals(torch.zeros(2, 3), {"heat": heat}, mask=~heat.isnan())
    assert found.tolist() == [[1, 0, 0.5], [0, 0, 1]]
    mixed = kcompile.compile_text(
        text + "\noutput v[T]: real\nrule bounded: forall t in T: v[t] < 1"
    )
    x = {"on": torch.zeros(2, 3), "v": torch.full((2, 3), 4.0)}
    with pytest.raises(UnsupportedError, match="bounded"):
        mixed.marginals(x, {"heat": heat}, mask=~heat.isnan())
    assert_close(mixed.marginals(x, {"heat": heat}, mask=~heat.isnan(), partial=True)["on"], found)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask": MASK.long()}, "mask must be a bool tensor, not torch.int64"),
        ({"mask": MASK[:, :4]}, r"'mask' must have shape \[..., 5\], not \[4, 4\]"),
        ({"mask": MASK[:3]}, r"'mask' has batch shape \[3\]"),
        ({"mask": {"Tokens": MASK}}, "did you mean 'Token'"),
        ({"mask": {"Tag": MASK}}, "the domains without a size are Token"),
        ({}, "breaks the rule 'opens'"),
        ({"mask": MASK, "factors": {"flows": torch.zeros(3, 3)}}, "did you mean 'flow'"),
        ({"mask": MASK, "factors": {"flow": torch.zeros(3)}}, r"shape \[..., 3, 3\], not \[3\]"),
        ({"mask": MASK, "factors": {"flow": torch.zeros(4, 5, 3, 3)}}, r"batch shape \[4, 5\]"),
        ({"mask": MASK, "factors": {"flow": torch.eye(3).long()}}, "must be floating point"),
        ({"mask": MASK, "factors": torch.zeros(3, 3)}, "factors must be a dict"),
        ({"mask": MASK, "target": LABELS[:, :4]}, r"must have shape \[4, 5\], not \[4, 4\]"),
        ({"mask": MASK, "target": LABELS + 1}, r"from 0 to 2, .* but has 3 at index \[0, 1\]"),
        ({"mask": MASK, "x": torch.zeros(4, 5, 4)}, r"'tag' must have shape \[..., 5, 3\]"),
    ],
)
def test_a_wrong_call(options, message):
    loss = kcompile.ConstrainedNLLLoss(rules_on(("numba", "cpu"), CRF))
    arguments = {"x": torch.zeros(4, 5, 3), "target": LABELS.masked_fill(~MASK, 2)}
    with pytest.raises(InputError, match=message):
        loss(**arguments | options)


def test_a_broken_target_names_its_row_unless_it_may_cost_nothing():
    rules, labels = kcompile.compile_text(CRF), LABELS.clone()
    labels[1, 1] = 0
    with pytest.raises(InputError, match=r"row 1 breaks the rule 'continues' \(<text>:6\)$"):
        kcompile.ConstrainedNLLLoss(rules)(logits(4, 5, 3), labels, mask=MASK)
    forgiving = kcompile.ConstrainedNLLLoss(rules, "none", zero_infinity=True)
    assert (forgiving(logits(4, 5, 3), labels, mask=MASK) > 0).tolist() == [
        True,
        False,
        True,
        False,
    ]


def test_what_a_file_cannot_take_is_refused():
    sized = kcompile.compile_text("output a[2]: bool\nrule: any(a)")
    x, mask = torch.zeros(2), torch.ones(2).bool()
    for call in (
        sized.predict,
        sized.satisfied,
        kcompile.SemanticLoss(sized),
        kcompile.FuzzyLoss(sized),
    ):
        with pytest.raises(InputError, match="mask needs a domain without a size"):
            call(x, mask=mask)
    with pytest.raises(InputError, match="the rules declare none"):
        sized.marginals(x, factors={"flow": x})
    alignment, given = kcompile.compile_text(ALIGNMENT), {"allowed": torch.ones(2, 2)}
    with pytest.raises(InputError, match="missing the table of the factor 'near'"):
        alignment.predict(torch.zeros(2, 2), given)
    with pytest.raises(InputError, match="which of Source, Target"):
        alignment.predict(
            torch.zeros(2, 2), given, mask=mask, factors={"near": torch.zeros(2, 2, 2)}
        )
    for loss in (kcompile.SemanticLoss, kcompile.FuzzyLoss):
        with pytest.raises(UnsupportedError, match="no meaning for factors, such as 'start'"):
            loss(kcompile.compile_text(CRF))
    with pytest.raises(UnsupportedError, match="no-circuit"):
        kcompile.SemanticLoss(kcompile.compile_text(BIO, circuit=False))


def test_a_length_may_be_too_short_too_long_or_too_costly():
    header = "domain T\nconst W = [1, 1, 2, 2, 3]\noutput a[T]: bool\n"
    rules = kcompile.compile_text(header + "rule many: count(a) >= 5")
    assert rules.log_prob(torch.zeros(3)) == -math.inf
    assert rules.log_prob(torch.zeros(5)).item() == pytest.approx(5 * math.log(0.5))
    with pytest.raises(InputError, match=r"row 1 has no valid assignment: .*'many'"):
        rules.predict(torch.zeros(2, 5), mask=MASK[:2])
    rules = kcompile.compile_text(header + "rule: sum(W[t] * a[t] for t in T) <= 8")
    assert rules.log_prob(torch.zeros(9), mask=torch.arange(9) < 5).exp() == pytest.approx(31 / 32)
    with pytest.raises(SourceError, match="index 5 is out of range"):
        rules.log_prob(torch.zeros(6))
    rules = kcompile.compile_text(
        header + "rule: forall i, j, k, m in T: a[i] or a[j * k * m % len(T)]"
    )
    with pytest.raises(LimitError, match="for rows of up to 96 of T"):
        rules.log_prob(torch.zeros(90))


@pytest.mark.parametrize(
    ("statement", "message"),
    [
        ("rule: tag[len(Token)] == O", "out of range for Token, whatever its length"),
        ("rule: tag[-1] == O", "out of range for Token, whatever its length"),
        ("rule: forall t in Token: tag[t] == tag[t + 1]", "whatever its length"),
        ("factor f[Tag, Tag]: (tag[t - 1], tag[t]) for t in Token", "whatever its length"),
        ("factor f[Tag, Tag]: tag[0]", "takes 2 indices, not 1"),
        ("factor f[{O, B}]: tag[0]", "'tag' can be I, which is not in"),
        ("factor f[0..9]: count(tag == B)", "an index must be an output, a given"),
        ("factor f[bool]: tag[0]", "expected a formula"),
        ("hidden h: bool factor f[bool]: h", "cannot mention the hidden variable 'h'"),
        ("output n: 0..3 factor f[Token]: n", "a variable cannot index Token"),
        ("factor f[Tag]: tag[0] factor f[Tag]: tag[1]", "already a factor 'f'"),
        ("factor keys[Tag]: tag[0]", "cannot be called 'keys'"),
        ("factor f: tag[0]", "list the table's axes"),
    ],
)
def test_a_wrong_statement(statement, message):
    with pytest.raises(SourceError, match=message):
        kcompile.compile_text(BIO + statement)


def test_factor_is_still_a_name_and_may_follow_repeated_statements():
    lines = [f"rule: factor or a[{at}]\nfactor f{at}[bool]: a[{at}]" for at in range(5)]
    rules = kcompile.compile_text("\n".join(["output factor, a[5]: bool", *lines]))
    assert list(rules.factors) == [f"f{at}" for at in range(5)]
    assert rules.model_count() == 33


def test_a_foreign_format_does_not_drop_factors(tmp_path, capsys):
    (tmp_path / "a.kr").write_text("output a: bool\nfactor f[bool]: a")
    assert main([str(tmp_path / "a.kr"), "-o", str(tmp_path / "a.cnf")]) == 1
    assert ".cnf files hold no factors: 'f'" in capsys.readouterr().err
