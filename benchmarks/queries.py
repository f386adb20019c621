"""Each exact query beside loss and gradient, and two special cases beside their usual tools."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor
from torch.nn.functional import softplus

import kcompile
from benchmarks.circuits import SDDS, own_compilation
from benchmarks.timing import duration, print_header, print_row, race, with_gradient

WORKLOADS = Path(__file__).parent / "workloads"
QUERIES = ("predict", "marginals", "sample", "entropy with gradient", "likelihood with gradient")


def time_queries(
    name: str, rules: kcompile.Rules, batch: int, given: dict[str, Tensor] | None
) -> None:
    x = torch.randn(batch, len(rules.columns))
    target = rules.predict(x, given)
    semantic, likelihood = kcompile.SemanticLoss(rules), kcompile.ConstrainedNLLLoss(rules)
    calls: list[Callable[[], object]] = [
        lambda: rules.predict(x, given),
        lambda: rules.marginals(x, given),
        lambda: rules.sample(x, 1, given),
        with_gradient(lambda x: rules.entropy(x, given).mean(), x),
        with_gradient(lambda x: likelihood(x, target, given), x),
    ]
    step = with_gradient(lambda x: semantic(x, given), x)
    seconds = race({"loss": step, **dict(zip(QUERIES, calls, strict=True))}, rounds=3)
    ratios = (f"{seconds[query] / seconds['loss']:.1f}" for query in QUERIES)
    print_row(name, batch, duration(seconds["loss"]), *ratios)


def time_tagging(batch: int, length: int) -> None:
    from torchcrf import CRF

    rules = kcompile.compile(WORKLOADS / "tagging.kr", constants={"T": length})
    x, crf = torch.randn(batch, length, 9), CRF(9, batch_first=True).requires_grad_(False)
    tags = torch.arange(9)
    inside = (tags > 0) & (tags % 2 == 0)
    allowed = ~inside | (tags[:, None] == tags) | (tags[:, None] == tags - 1)
    crf.transitions.copy_(allowed.log())
    crf.start_transitions.copy_((~inside).log())
    crf.end_transitions.zero_()
    # In float32 the peer's sums round, and it can miss the best path by a hair.
    if rules.predict({"tag": x})["tag"].tolist() != crf.decode(x.double()):
        raise SystemExit("error: the two decoders disagree")
    calls = {"peer": lambda: crf.decode(x), "ours": lambda: rules.predict({"tag": x})}
    compare(f"decoding {length} BIO tags: pytorch-crf", batch, calls)


def time_exactly_one(batch: int) -> None:
    def closed_form(x: Tensor) -> Tensor:
        return (softplus(x).sum(1) - x.logsumexp(1)).mean()

    rules = kcompile.compile_text("output x[1000]: bool\nrule: exactly_one(x)")
    for title, shift in (("untrained", 0), ("trained", -8)):
        x = torch.randn(batch, 1000) + shift
        losses = {"peer": closed_form, "ours": kcompile.SemanticLoss(rules)}
        steps = {name: with_gradient(loss, x) for name, loss in losses.items()}
        torch.testing.assert_close(steps["ours"](), steps["peer"](), rtol=1e-5, atol=1e-5)
        compare(f"one of 1,000, {title}: closed form", batch, steps)


def compare(title: str, batch: int, calls: dict[str, Callable[[], object]]) -> None:
    peer, ours = race(calls, rounds=3).values()
    print_row(title, batch, duration(peer), duration(ours), f"{peer / ours:.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder of public data sets")
    data = parser.parse_args().data
    torch.set_num_threads(1)
    torch.manual_seed(0)
    batches = (1, 128, 1024)

    print_header("rules", "batch", "loss with gradient", *QUERIES)
    for name in SDDS:
        rules = own_compilation(name, data)
        for batch in batches:
            time_queries(name, rules, batch, None)
    addition = kcompile.compile(WORKLOADS / "addition.kr")
    (total,) = addition.layout.givens
    for batch in batches:
        digits = torch.randint(9, (batch, *total.shape))
        digits[:, -1] = 0
        time_queries("15-digit addition", addition, batch, {total.name: digits})

    print_header("job: peer", "batch", "peer", "kcompile", "ratio")
    for batch in batches:
        time_tagging(batch, 128)
    for batch in batches:
        time_exactly_one(batch)


if __name__ == "__main__":
    main()
