"""Time rules over a domain without a size that take a circuit for each padded size."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

import kcompile

HEADER = "domain Token\ndomain Tag = {O, A, B, C, D}\noutput tag[Token]: Tag\n"
RULES = {
    "two counts compared": "rule: count(tag == A) <= count(tag == B)",
    "a count against `len`": "rule: 2 * count(tag == O) >= len(Token)",
    "a ring": "rule: forall t in Token: tag[t] != tag[(t + 1) % len(Token)]",
    "a table for each position": (
        "factor pair[Token, Tag, Tag]: (t, tag[t - 1], tag[t]) for t in 1..len(Token) - 1"
    ),
}
ROWS = 32


def seconds(call: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def cells(statement: str, length: int) -> list[str]:
    rules = kcompile.compile_text(HEADER + statement)
    logits = torch.randn(ROWS, length, 5, requires_grad=True)
    mask = torch.rand(ROWS, length) < 0.4 + 0.6 * torch.rand(ROWS, 1)
    mask[0] = mask[:, :2] = True  # A ring of one position is impossible.
    table = torch.randn(ROWS, length, 5, 5, requires_grad=True)
    options = {"mask": mask, "factors": dict.fromkeys(rules.program.factors, table)}
    first = seconds(lambda: rules.predict(logits, **options), 1)
    loss, labels = kcompile.ConstrainedNLLLoss(rules), rules.predict(logits, **options)
    step = seconds(lambda: loss(logits, labels, **options).backward(), 5)
    return [f"{first:.2f} s", f"{1e3 * step:.1f} ms"]


def main() -> None:
    torch.set_num_threads(1)
    torch.manual_seed(0)
    cells(RULES["a ring"], 4)  # Loads the compiler and the kernels.
    for name, statement in RULES.items():
        print("|", " | ".join([name, *cells(statement, 32), *cells(statement, 128)]), "|")
    fuzzy = kcompile.FuzzyLoss(kcompile.compile_text(HEADER + RULES["a ring"]))
    logits = torch.randn(ROWS, 128, 5, requires_grad=True)
    for mask in (None, torch.rand(ROWS, 128) < torch.rand(ROWS, 1)):
        step = seconds(lambda mask=mask: fuzzy(logits, mask=mask).backward(), 5)
        print(f"FuzzyLoss {'without' if mask is None else 'with'} a mask: {1e3 * step:.1f} ms")


if __name__ == "__main__":
    main()
