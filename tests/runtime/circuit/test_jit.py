"""numba's cache saves time, and nothing that goes wrong with it may change a result."""

import errno

import numba
import pytest
from numba.core.caching import IndexDataCacheFile

from kcompile_runtime.circuit.jit import jit


def double(x):
    return 2 * x


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path))
    return tmp_path


def is_cached():
    again = jit(double)
    return again(3) == 6 and bool(again.stats.cache_hits)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_a_damaged_file_is_made_again(folder, pattern):
    assert not is_cached()
    (file,) = folder.rglob(pattern)
    file.write_bytes(b"")
    assert [is_cached(), is_cached()] == [False, True]


def test_a_full_disk_only_costs_time(folder, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(IndexDataCacheFile, "_open_for_write", full)
    assert jit(double)(3) == 6


def test_code_for_another_signature_is_not_used(folder):
    compiled = jit(double)
    assert (compiled(1), compiled(0.25)) == (2, 0.5)
    for_integers, for_floats = sorted(folder.rglob("*.nbc"))
    for_floats.write_bytes(for_integers.read_bytes())
    assert jit(double)(0.25) == 0.5
