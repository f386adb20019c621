import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import kcompile
from kcompile_runtime.storage.container import read_container, write_container
from tests.oracle import rule_files

FIXTURES = Path(__file__).parents[1] / "released"


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("artifact") / "circuit.pt"
    kcompile.compile(FIXTURES / "format_1.kr").save(path)
    return path


@settings(max_examples=40)
@given(case=rule_files())
def test_saving_loses_nothing_and_repeats_itself(tmp_path_factory, case):
    folder = tmp_path_factory.mktemp("round")
    rules = kcompile.compile_text(case.text)
    rules.save(folder / "first.pt")
    loaded = kcompile.load(folder / "first.pt")
    loaded.save(folder / "second.pt")
    assert (folder / "first.pt").read_bytes() == (folder / "second.pt").read_bytes()
    assert loaded.model_count() == case.model_count and loaded.columns == rules.columns
    bodies = ([repr(rule.body) for rule in each.program.rules] for each in (rules, loaded))
    assert next(bodies) == next(bodies)


def test_the_bytes_depend_on_neither_the_process_nor_the_folder(saved, tmp_path):
    (tmp_path / "format_1.kr").write_bytes((FIXTURES / "format_1.kr").read_bytes())
    command = [sys.executable, "-m", "kcompile", "format_1.kr", "-o", "other.pt", "--quiet"]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONHASHSEED": "7"}, check=True)
    assert (tmp_path / "other.pt").read_bytes() == saved.read_bytes()
    assert torch.load(saved, weights_only=True)["version"] == 2


@settings(max_examples=150)
@given(place=st.floats(0, 1, exclude_max=True), flip=st.integers(0, 255))
def test_damage_is_refused_or_harmless(saved, place, flip):
    content = bytearray(saved.read_bytes())
    at = int(place * len(content))
    content[at] ^= flip
    damaged = saved.with_name("damaged.pt")
    damaged.write_bytes(content if flip else content[:at])
    try:
        kcompile.load(damaged).save(damaged)
    except kcompile.ArtifactError as error:
        assert "damaged.pt" in str(error)
    else:
        assert damaged.read_bytes() == saved.read_bytes()


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("circuit0.children", lambda array: array.astype(np.int64) + 10**6),
        ("circuit0.children", lambda array: -array - 1),
        ("circuit0.children", lambda array: array[:-1]),
        ("circuit0.children", lambda array: array.astype(float)),
        ("circuit0.starts", lambda array: array[::-1]),
        ("circuit0.sizes", lambda array: array + 1),
        ("circuit0.is_or", lambda array: array[:0]),
        ("indicator_rules", lambda array: array + 50),
        ("clauses.literals", lambda array: array * 0),
        ("fact0", lambda array: array + 9),
    ],
)
def test_a_right_checksum_does_not_excuse_a_wrong_structure(saved, tmp_path, name, change):
    content, arrays = read_container(saved, "circuit", 2)
    write_container(
        tmp_path / "x.pt", "circuit", 2, content, {**arrays, name: change(arrays[name])}
    )
    with pytest.raises(kcompile.ArtifactError, match="damaged"):
        kcompile.load(tmp_path / "x.pt")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_other_files_are_named_for_what_they_are(tmp_path):
    path = tmp_path / "x.pt"
    for write, message in (
        (lambda: None, "cannot read"),
        (
            lambda: write_container(path, "circuit", 3, {}, {}),
            "format 3, from kcompile 0.*\n.*upgrade",
        ),
        (lambda: write_container(path, "embedder", 1, {}, {}), "embedder file, not"),
        (lambda: torch.save({"weight": torch.ones(1)}, path), "not a kcompile circuit"),
        (lambda: torch.save(Touches(tmp_path / "ran"), path), "not a kcompile circuit"),
    ):
        write()
        with pytest.raises(kcompile.ArtifactError, match=message):
            kcompile.load(path)
    assert not (tmp_path / "ran").exists()
    with pytest.raises(kcompile.ArtifactError, match=r"kcompile\.compile"):
        kcompile.load(FIXTURES / "format_1.kr")


@pytest.mark.skipif(os.name != "posix", reason="needs a limit on file size")
@pytest.mark.parametrize("on_limit", ["SIG_IGN", "SIG_DFL"])
def test_a_full_disk_or_a_kill_leaves_the_old_file(tmp_path, on_limit):
    """Past the limit, a write fails as on a full disk, or by default the process is killed."""
    script = f"""
import resource, signal
from kcompile_runtime.storage.atomic_write import write_atomically
signal.signal(signal.SIGXFSZ, signal.{on_limit})
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
write_atomically("circuit.pt", bytes(100000))
"""
    (tmp_path / "circuit.pt").write_bytes(b"old")
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True)
    assert (tmp_path / "circuit.pt").read_bytes() == b"old"
    if on_limit == "SIG_DFL":
        assert done.returncode == -signal.SIGXFSZ
    else:
        assert b"cannot write the file" in done.stderr and len(list(tmp_path.iterdir())) == 1
