"""`top_k` and `allowed` beside `predict`, and `marginal_logits` beside `marginals`."""

from __future__ import annotations

from pathlib import Path

import torch

import kcompile
from benchmarks.timing import duration, print_header, print_row, race, with_gradient

WORKLOADS = Path(__file__).parent / "workloads"


def time_queries(name: str, rules: kcompile.Rules, batch: int) -> None:
    x, first = torch.randn(batch, len(rules.columns)), rules.layout.outputs[0]
    known = {first.name: torch.full((batch, *first.shape), -100)}
    known[first.name].view(batch, -1)[:, 0] = 0
    calls = {
        "predict": lambda: rules.predict(x),
        "top 10": lambda: rules.top_k(x, 10),
        "top 100": lambda: rules.top_k(x, 100),
        "allowed": lambda: rules.allowed(known),
        "marginals": with_gradient(lambda x: rules.marginals(x)[:, ::3].sum(), x),
        "logits": with_gradient(lambda x: rules.marginal_logits(x)[:, ::3].sum(), x),
    }
    print_row(name, batch, *map(duration, race(calls, rounds=3).values()))


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    queries = "`predict`", "`top_k`, 10", "`top_k`, 100", "`allowed`"
    print_header("rules", "batch", *queries, "`marginals`", "`marginal_logits`")
    workloads = {
        "128 BIO tags": kcompile.compile(WORKLOADS / "tagging.kr", constants={"T": 128}),
        "20 of 300": kcompile.compile_text("output x[300]: bool\nrule: count(x) == 20"),
        "a permutation of 10": kcompile.compile_text("output x[10]: 0..9\nrule: all_different(x)"),
    }
    for name, rules in workloads.items():
        for batch in (1, 256):
            time_queries(name, rules, batch)


if __name__ == "__main__":
    main()
