"""Fuzzes the circuit file's loader, and runs what it accepts in the kernel.

An input is a list of edits to a good file: to its bytes, or to its content and arrays under a
right checksum.
"""

import json
from pathlib import Path

import atheris
import numpy as np
import torch

from tests.fuzz.harness import fuzz, instrumented

with instrumented():
    import kcompile_runtime.artifact  # noqa: F401

import kcompile
from kcompile_runtime.container import read_container, write_container
from kcompile_runtime.kernels.interface import Task
from kcompile_runtime.kernels.operators import Call, run

GOOD = Path(__file__).parents[1] / "runtime/released/format_1.pt"
CONTENT, ARRAYS = read_container(GOOD, "circuit", 1)
ODD = [None, True, -1, 0, 1, 2**31, 2**62, 10**30, 0.5, float("nan"), "", "1/0", [], [[]], {}]


def places(value):
    """Each list or dict in the data, with each of its keys."""
    if isinstance(value, list | dict):
        for key in range(len(value)) if isinstance(value, list) else value:
            yield value, key
            yield from places(value[key])


def write_edited(path, data):
    if data.ConsumeIntInRange(0, 7) == 0:
        content = bytearray(GOOD.read_bytes())
        while data.remaining_bytes():
            content[data.ConsumeIntInRange(0, len(content) - 1)] = data.ConsumeUInt(1)
        path.write_bytes(content)
        return
    content, arrays = json.loads(json.dumps(CONTENT)), dict(ARRAYS)
    spots = list(places(content))
    while data.remaining_bytes():
        if data.ConsumeBool():
            (parent, key), (other, other_key) = (data.PickValueInList(spots) for _ in range(2))
            new = data.PickValueInList([data.PickValueInList(ODD), other[other_key]])
            parent[key] = json.loads(json.dumps(new))
            continue
        name = data.PickValueInList(list(arrays))
        array = arrays[name].astype(np.int64)
        if array.size and data.ConsumeBool():
            number = data.ConsumeInt(data.ConsumeIntInRange(1, 8))
            array.flat[data.ConsumeIntInRange(0, array.size - 1)] = number
        else:
            flat = array.ravel()
            array = data.PickValueInList([flat[1:], flat[:, None], flat / 2, np.array(3)])
        arrays[name] = array
    write_container(path, "circuit", 1, content, arrays)


def load(folder, data):
    write_edited(folder / "circuit.pt", atheris.FuzzedDataProvider(data))
    rules = kcompile.load(folder / "circuit.pt")
    repr(rules)
    for evaluator in rules.evaluators:
        for task in (Task.LOG_PROB, Task.PREDICT):
            run(Call(evaluator, "numba", "logits"), task, torch.zeros(3, evaluator.columns))


if __name__ == "__main__":
    fuzz(load)
