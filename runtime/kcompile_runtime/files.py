"""Writing a file so that a failure leaves the old one whole."""

from __future__ import annotations

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

from kcompile_runtime.errors import ArtifactError, Span

FilePath = str | os.PathLike[str]


def write_atomically(path: FilePath, content: bytes) -> None:
    """Write beside `path`, flush to the disk, and only then rename."""
    target = Path(os.path.realpath(path))
    draft = target.parent / f".kcompile-{secrets.token_hex(8)}.tmp"
    try:
        if Path(path).is_char_device() or Path(path).is_fifo():
            # Renaming would replace the device or pipe itself.
            Path(path).write_bytes(content)
            return
        with draft.open("xb") as stream:
            if target.is_file():
                shutil.copymode(target, draft)
            stream.write(content)
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    except OSError as error:
        raise ArtifactError(f"cannot write the file: {error.strerror}", Span(str(path))) from None
    finally:
        with suppress(OSError):
            draft.unlink()
