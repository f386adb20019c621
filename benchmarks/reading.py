"""Time the command on long rule files and tables, at one size and at ten times that size.

python -m benchmarks.reading [WORKLOAD ...]
"""

import argparse
import os
import random
import sys
import tempfile
from pathlib import Path


def lines(size: int, folder: Path) -> str:
    return "".join(f"output v{k}: bool\nrule: v{k} -> v{k // 2}\n" for k in range(size // 2))


def disjunction(size: int, folder: Path) -> str:
    return f"output x[{size}]: bool\nrule: " + " or ".join(f"x[{k}]" for k in range(size))


def triples(size: int, folder: Path) -> str:
    pick = random.Random(0).randrange
    rows = (f"e{pick(size // 5)}\tr{pick(100)}\te{pick(size // 5)}\n" for _ in range(size))
    (folder / "triples.tsv").write_text("".join(rows))
    return 'fact triple(Entity, Relation, Entity) from "triples.tsv" without header'


WORKLOADS = {
    "lines": (lines, 100_000),
    "disjunction": (disjunction, 10_000),
    "triples": (triples, 10**6),
}


def measure(*words: object) -> str:
    """The command's CPU time and peak memory, in a new process."""
    command = [sys.executable, "-m", "kcompile", *map(str, words)]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(
        os.posix_spawn(command[0], command, os.environ, file_actions=quiet), 0
    )
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return f"{usage.ru_utime + usage.ru_stime:6.2f} s {usage.ru_maxrss >> 10:5} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    names = parser.parse_args().workloads or WORKLOADS
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        rules, circuit = folder / "rules.kr", folder / "circuit.pt"
        rules.write_text("output x: bool")
        print(f"{'--help':22} {measure('--help')}")
        print(f"{'start-up':22} {measure(rules, '-o', circuit)}", flush=True)
        for write, largest in (WORKLOADS[name] for name in names):
            for size in (largest // 10, largest):
                rules.write_text(write(size, folder))
                timings = f"{measure(rules, '-o', circuit)}; info {measure('info', circuit)}"
                print(f"{write.__name__:12}{size:>10,} {timings}", flush=True)


if __name__ == "__main__":
    main()
