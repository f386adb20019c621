"""Repairing tables, and what the queries do to a model that was trained without the rules.

python -m benchmarks.tables [repair|calibration]
"""

from __future__ import annotations

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import kcompile
from benchmarks.timing import duration, print_header, print_row

LABELS = 50


def policy(labels: int) -> kcompile.Rules:
    """Each label but the first five requires an earlier one, and a few pairs exclude each other."""
    random = np.random.default_rng(0)
    requires = [(child, int(random.integers(child))) for child in range(5, labels)]
    excludes = [tuple(random.choice(labels, 2, False).tolist()) for _ in range(labels // 5)]
    return kcompile.compile_text(f"""
        domain Label = 0..{labels - 1}
        fact requires(Label, Label) = {{{str(requires)[1:-1]}}}
        fact excludes(Label, Label) = {{{str(excludes)[1:-1]}}}
        output label[Label]: bool
        rule: forall (a, b) in requires: label[a] -> label[b]
        rule: forall (a, b) in excludes: not (label[a] and label[b])
    """)


def repair_once(form: str, rows: int) -> tuple[float, float]:
    """Seconds for a process's first call, and its peak gigabytes with the table and the answer."""
    rules, random = policy(LABELS), np.random.default_rng(1)
    table = np.empty((LABELS, rows) if form != "NumPy" else (rows, LABELS), np.int64)
    for part in np.array_split(table, 50):
        part[:] = random.random(part.shape) < 0.2
    if form != "NumPy":
        columns = dict(zip(rules.columns, table, strict=True))
        library = __import__(form.lower())
        table = library.DataFrame(columns, **({"copy": False} if form == "pandas" else {}))
    start = time.perf_counter()
    repaired = rules.repair(table)
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    assert rules.satisfied(repaired[-1000:]).all()
    return seconds, peak


def repair() -> None:
    print_header("table of int64", "rows", "first call", "peak memory")
    spawn = multiprocessing.get_context("spawn")
    for form, rows in ("pandas", 1000), ("NumPy", 10**6), ("pandas", 10**6), ("Polars", 10**6):
        with ProcessPoolExecutor(1, spawn) as fresh:
            seconds, peak = fresh.submit(repair_once, form, rows).result()
        print_row(form, f"{rows:,}", duration(seconds), f"{peak:.2f} GB")


def calibration() -> None:
    from sklearn.linear_model import LogisticRegression
    from sklearn.multiclass import OneVsRestClassifier

    rules, random, rows = policy(20), np.random.default_rng(2), 20_000
    features = random.standard_normal((rows, 10))
    logits = features @ random.standard_normal((10, 20)) * 0.5
    labels = rules.predict(logits + random.logistic(size=logits.shape), inputs="logits")
    (train, test), (known, truth) = np.split(features, 2), np.split(labels, 2)
    varies = np.ptp(known, axis=0) > 0
    probs = np.tile(known[0].astype(float), (len(test), 1))
    model = OneVsRestClassifier(LogisticRegression()).fit(train, known[:, varies])
    probs[:, varies] = model.predict_proba(test)
    print_header("answer", "calibration error", "valid rows", "right labels", "right rows")
    for name, scores, is_soft in (
        ("the model alone", probs, True),
        ("marginals", rules.marginals(probs, inputs="probs"), True),
        ("predict", rules.predict(probs, inputs="probs"), False),
        ("repair", rules.repair(probs > 0.5), False),
    ):
        bins = np.minimum(scores * 10, 9).astype(int).ravel()
        error = np.abs(np.bincount(bins, (scores - truth).ravel())).sum() / truth.size
        right = (scores > 0.5) == truth
        shares = rules.satisfied(scores > 0.5).mean(), right.mean(), right.all(1).mean()
        print_row(name, f"{error:.3f}" if is_soft else "", *(f"{each:.1%}" for each in shares))


if __name__ == "__main__":
    parts = {"repair": repair, "calibration": calibration}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts)
    chosen = parser.parse_args().part
    for name in [chosen] if chosen else parts:
        parts[name]()
