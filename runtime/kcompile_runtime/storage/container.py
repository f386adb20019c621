"""The `.pt` files that kcompile writes: JSON and arrays, versioned and checksummed."""

from __future__ import annotations

import hashlib
import io
import json
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kcompile_runtime import __version__
from kcompile_runtime.errors import ArtifactError, Span, printable
from kcompile_runtime.storage.atomic_write import FilePath, as_path, write_atomically

Arrays = Mapping[str, NDArray[Any]]


def write_container(path: FilePath, kind: str, version: int, content: Any, arrays: Arrays) -> None:
    """Write plain data and named arrays. The same arguments give the same bytes."""
    text = json.dumps(content, separators=(",", ":"))
    stored = {
        "format": f"kcompile {kind}",
        "version": version,
        "writer": __version__,
        "content": text,
        "arrays": {
            name: torch.from_numpy(np.array(array, order="C")) for name, array in arrays.items()
        },
        "sha256": _checksum(text, arrays),
    }
    # Given a path, torch would put the file's name into the archive.
    buffer = io.BytesIO()
    torch.save(stored, buffer)
    write_atomically(path, buffer.getvalue())


def read_container(path: FilePath, kind: str, newest_version: int) -> tuple[Any, Arrays]:
    """The content and arrays of an intact file of this kind. No code in the file can run."""
    place = Span(str(path))
    stored = _unpickle(path, kind)
    found = stored.get("format") if isinstance(stored, dict) else None
    if not isinstance(found, str) or found != f"kcompile {kind}":
        other = isinstance(found, str) and found.startswith("kcompile ")
        cause = f"this is a {found} file, not" if other else "this is not"
        raise ArtifactError(f"{cause} a kcompile {kind} file", place)
    version = stored.get("version")
    if isinstance(version, int):
        check_version(version, newest_version, stored.get("writer"), place)
    try:
        if not isinstance(version, int) or version < 1:
            raise ValueError("it has no format version")
        # A tensor with stride 0 could claim any size.
        if not all(tensor.is_contiguous() for tensor in stored["arrays"].values()):
            raise ValueError("an array is not stored whole")
        arrays = {name: tensor.numpy() for name, tensor in stored["arrays"].items()}
        if stored["sha256"] != _checksum(stored["content"], arrays):
            raise ValueError("its checksum does not match")
        return json.loads(stored["content"]), arrays
    except MALFORMED as error:
        raise damaged(path, error) from None


def check_version(
    version: int, newest_version: int, writer: object = None, place: Span | None = None
) -> None:
    if version > newest_version:
        origin = f", from kcompile {printable(writer[:40])}" if isinstance(writer, str) else ""
        raise ArtifactError(
            f"the file has format {version}{origin}, "
            f"and kcompile {__version__} reads up to {newest_version}",
            place,
            "upgrade kcompile, or make the file again with this version",
        )


MALFORMED = (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)
"""What reading data of the wrong structure raises."""


def damaged(path: FilePath, reason: object) -> ArtifactError:
    return ArtifactError(f"the file is damaged: {reason}", Span(str(path)), "make it again")


def _unpickle(path: FilePath, kind: str) -> Any:
    try:
        content = as_path(path).read_bytes()
    except OSError as error:
        raise ArtifactError(f"cannot read the file: {error.strerror}", Span(str(path))) from None
    try:
        with warnings.catch_warnings(action="ignore"):
            return torch.load(
                io.BytesIO(content), map_location="cpu", weights_only=True, mmap=False
            )
    except Exception:  # torch documents no error type, and raises many.
        source = Path(path).suffix != ".pt" and kind == "circuit"
        raise ArtifactError(
            f"this is not a kcompile {kind} file, or it is damaged",
            Span(str(path)),
            "to read a rule file, use kcompile.compile(path)" if source else "make it again",
        ) from None


def _checksum(text: str, arrays: Arrays) -> str:
    digest = hashlib.sha256(text.encode())
    for name, array in arrays.items():
        digest.update(f"{name} {array.dtype.name} {array.shape}".encode())
        digest.update(np.ascontiguousarray(array, array.dtype.newbyteorder("<")).tobytes())
    return digest.hexdigest()
