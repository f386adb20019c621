"""Which existing files a new one may replace: only those of its own kind."""

from __future__ import annotations

import os
import pickletools
import re
import zipfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from kcompile_runtime.errors import ArtifactError, Span
from kcompile_runtime.storage.atomic_write import FilePath, as_path

WRITER = "kcompile"
"""What marks an exported model as ours: a user's own network has the same format."""

_CONTAINERS = ("circuit", "embedder")
_MODELS = ("onnx", "pt2")
_CONTAINER_HEAD_BYTES = 4096
_LONGEST_LINE = 2**24
# How the first line that is no comment begins.
_OPENINGS = {
    "cnf": rb"p\s+cnf\s+\d",
    "nnf": rb"nnf\s+\d|[oatf]\s+\d+\s+0$",
    "sdd": rb"sdd\s+\d",
    "vtree": rb"vtree\s+\d",
    "drawing": rb'<svg [^>]*font-family="DejaVu Sans Mono, Menlo, Consolas, monospace"',
}


def check_replaceable(path: FilePath, kind: str, force_option: str = "force=True") -> None:
    """Refuse to write a file of this kind over a read-only file, or one with other content.

    The kinds are "circuit", "embedder", "drawing", "onnx", "pt2", "cnf", "nnf", "sdd" and "vtree".
    """
    target, span = as_path(path), Span(str(path))
    hint = f"choose another name, or pass {force_option} to replace it"
    try:
        if not target.is_file() or not target.stat().st_size:
            return
        if not os.access(target, os.W_OK):
            raise ArtifactError("this file is read-only, and would be lost", span, hint)
        is_of_kind = _is_model if kind in _MODELS else _is_text_of
        same_kind = (_is_container if kind in _CONTAINERS else is_of_kind)(target, kind)
    except OSError as error:
        raise ArtifactError(f"cannot write the file: {error.strerror}", span) from None
    if not same_kind:
        name = f"kcompile {kind}" if kind in (*_CONTAINERS, "drawing") else f".{kind}"
        name = f"kcompile {name}" if kind in _MODELS else name
        raise ArtifactError(f"this is not a {name} file, and would be lost", span, hint)


def _is_container(path: Path, kind: str) -> bool:
    """Reads only the first key and value, since the file may be a checkpoint of many gigabytes."""
    try:
        with zipfile.ZipFile(path) as archive, archive.open("archive/data.pkl") as pickled:
            operations = pickletools.genops(pickled.read(_CONTAINER_HEAD_BYTES))
            texts = (argument for _, argument, _ in operations if isinstance(argument, str))
            return list(islice(texts, 2)) == ["format", f"kcompile {kind}"]
    except (zipfile.BadZipFile, EOFError, KeyError, RuntimeError, ValueError):
        return False


def _is_model(path: Path, kind: str) -> bool:
    if kind == "onnx":
        with path.open("rb") as stream:
            # Protobuf's fields 1 and 2: the format's version, and the producer's name.
            opening = rb"\x08.\x12\x08" + WRITER.encode()
            return bool(re.match(opening, stream.read(_CONTAINER_HEAD_BYTES), re.DOTALL))
    try:
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(f"/extra/{WRITER}") for name in archive.namelist())
    except (zipfile.BadZipFile, ValueError):
        return False


def _is_text_of(path: Path, kind: str) -> bool:
    return bool(re.match(_OPENINGS[kind], next(_statements(path), b"")))


def _statements(path: Path) -> Iterator[bytes]:
    with path.open("rb") as stream:
        while line := stream.readline(_LONGEST_LINE):
            line = line.removeprefix(b"\xef\xbb\xbf").strip()
            if line and not line.startswith((b"c", b"<?xml")):
                yield line
