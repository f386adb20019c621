"""Finite-state rules along a sequence: a CRF beside its peers, and words over a vocabulary.

python -m benchmarks.chains [crf] [words] [--device cuda] [--tags 9 37] [--positions 32 128]
"""

from __future__ import annotations

import argparse
import time
import warnings
from collections.abc import Callable
from importlib.util import find_spec

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

import kcompile
from benchmarks.timing import duration, print_header, print_row, race, with_gradient

CRF = """
domain Token
domain Tag = 0..TAGS - 1
const TAGS = 2
output tag[Token]: Tag
factor start[Tag]:     tag[0]
factor flow[Tag, Tag]: (tag[t - 1], tag[t]) for t in 1..len(Token) - 1
factor end[Tag]:       tag[len(Token) - 1]
"""
WORDS = """
domain Token
output word[Token]: 0..50256
rule required: any(word == 3290) and any(word == 3797)
rule banned:   forall t in Token: word[t] not in {1000, 20000}
"""
_MOST_STRUCT_NUMBERS = 2**27
"""torch-struct multiplies matrices in a tree, which takes tags³ numbers for each position."""

Calls = dict[str, Callable[[], object]]


def mixed_mask(rows: int, positions: int) -> Tensor:
    """Lengths from a quarter of the padded one to all of it."""
    lengths = torch.randint(positions // 4, positions + 1, (rows, 1))
    lengths[0] = positions
    return torch.arange(positions) < lengths


def seconds_of(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    return time.perf_counter() - start


def with_struct(
    learn: Calls, decode: Calls, peer: torch.nn.Module, x: Tensor, labels: Tensor, mask: Tensor
) -> None:
    from torch_struct import LinearChainCRF

    lengths, tags = mask.sum(1), x.shape[2]
    parts = LinearChainCRF.struct.to_parts(labels.cpu(), tags, lengths.cpu()).to(x)
    is_last = torch.arange(x.shape[1], device=x.device) == lengths[:, None] - 1

    def chain(x: Tensor) -> LinearChainCRF:
        x = x + is_last[..., None] * peer.end_transitions
        edges = x[:, 1:, :, None] + peer.transitions.T
        edges[:, 0] += (x[:, 0] + peer.start_transitions)[:, None]
        return LinearChainCRF(edges, lengths)

    def loss(x: Tensor) -> Tensor:
        crf = chain(x)
        return (crf.partition - (crf.log_potentials * parts).sum((1, 2, 3))).mean()

    warnings.filterwarnings("ignore", ".*arg_constraints")
    torch.testing.assert_close(loss(x), -peer(x, labels, mask, "mean"), rtol=1e-3, atol=0)
    learn["torch-struct"] = with_gradient(loss, x)
    decode["torch-struct"] = lambda: chain(x).argmax


def time_cell(tags: int, positions: int, options: argparse.Namespace) -> None:
    from torchcrf import CRF as Peer

    device, rows = options.device, options.rows
    peer = Peer(tags, batch_first=True).to(device)
    ours = kcompile.ConstrainedNLLLoss(kcompile.compile_text(CRF, constants={"TAGS": tags})).to(
        device
    )
    theirs = peer.start_transitions, peer.transitions, peer.end_transitions
    for table, other in zip(ours.rules.factors.values(), theirs, strict=True):
        table.data.copy_(other.data.normal_())
    x, mask = torch.randn(rows, positions, tags).to(device), mixed_mask(rows, positions).to(device)
    labels = torch.randint(tags, (rows, positions)).to(device)
    learn: Calls = {
        "kcompile": with_gradient(lambda x: ours(x, labels, mask=mask), x),
        "pytorch-crf": with_gradient(lambda x: -peer(x, labels, mask, "mean"), x),
    }
    decode: Calls = {
        "kcompile": lambda: ours.rules.predict(x, mask=mask),
        "pytorch-crf": torch.no_grad()(lambda: peer.decode(x, mask)),
    }
    first = seconds_of(learn["kcompile"])
    # In float64, where rounding does not decide between near ties.
    few = x[:4].double(), labels[:4], mask[:4]
    with torch.no_grad():
        torch.testing.assert_close(ours(*few[:2], mask=few[2]), -peer.double()(*few, "mean"))
        best = ours.rules.predict(few[0], mask=few[2])
        assert [row[row >= 0].tolist() for row in best] == peer.decode(few[0], few[2])
    peer.float()
    fitting = min(rows, _MOST_STRUCT_NUMBERS // (positions * tags**3))
    if find_spec("torch_struct") and fitting:
        with_struct(learn, decode, peer, x[:fitting], labels[:fitting], mask[:fitting])
    cells = []
    for calls in (learn, decode):
        times = race(calls, options.rounds)
        times["torch-struct"] = times.get("torch-struct", 0) * rows / max(fitting, 1)
        ratios = (
            times.get(name, 0) / times["kcompile"] for name in ("pytorch-crf", "torch-struct")
        )
        cells += [
            duration(times["kcompile"]),
            *(f"{ratio:.1f}x" if ratio else "" for ratio in ratios),
        ]
    print_row(tags, positions, duration(first), *cells)


def time_crf(options: argparse.Namespace) -> None:
    peers = "pytorch-crf", "torch-struct"
    print_header(
        "tags", "positions", "first batch", "loss and gradient", *peers, "decoding", *peers
    )
    for tags in options.tags:
        for positions in options.positions:
            time_cell(tags, positions, options)


def time_words(options: argparse.Namespace) -> None:
    print_header("rows, positions", "from the rule text", "loss and gradient", "cross_entropy")
    for rows, positions in (2, 512), (8, 128), (8, 16):
        x = torch.randn(rows, positions, 50257, device=options.device)
        labels = torch.zeros(rows * positions, dtype=torch.int64, device=options.device)
        first = seconds_of(
            with_gradient(lambda x: kcompile.SemanticLoss(kcompile.compile_text(WORDS))(x), x)
        )
        calls = {
            "ours": with_gradient(kcompile.SemanticLoss(kcompile.compile_text(WORDS)), x),
            "plain": with_gradient(
                lambda x, labels=labels: cross_entropy(x.flatten(0, 1), labels), x
            ),
        }
        print_row(
            f"{rows}, {positions}",
            duration(first),
            *map(duration, race(calls, options.rounds).values()),
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["words", "crf"])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--tags", type=int, nargs="+", default=[9, 37, 200])
    parser.add_argument("--positions", type=int, nargs="+", default=[32, 128, 512])
    parser.add_argument("--rows", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.manual_seed(0)
    for part in options.parts:
        {"crf": time_crf, "words": time_words}[part](options)


if __name__ == "__main__":
    main()
