"""Coverage-guided fuzzing of the circuit file's loader. It needs atheris.

    python -m tests.fuzz.artifacts CORPUS_FOLDER -max_total_time=600

An input is a list of edits to a good file: to its bytes, or to its content and arrays under a
right checksum. Loading may raise only `KCompileError`, and what loads must run in the kernel.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import atheris
import numpy as np
import torch

with atheris.instrument_imports(include=["kcompile_runtime.ir", "kcompile_runtime.artifact"]):
    import kcompile_runtime.artifact  # noqa: F401

import kcompile
from kcompile_runtime.container import read_container, write_container
from kcompile_runtime.kernels.interface import Job, Task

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


def load(path, data):
    write_edited(path, atheris.FuzzedDataProvider(data))
    try:
        rules = kcompile.load(path)
    except kcompile.KCompileError as error:
        str(error)
        return
    repr(rules)
    for evaluator in rules.evaluators:
        for task in (Task.LOG_PROB, Task.PREDICT):
            evaluator.run("numba", Job(task, "logits", torch.zeros(3, evaluator.columns)))


def main():
    Path(sys.argv[1]).mkdir(exist_ok=True)
    with TemporaryDirectory() as folder:
        atheris.Setup(sys.argv, lambda data: load(Path(folder) / "circuit.pt", data))
        atheris.Fuzz()


if __name__ == "__main__":
    main()
