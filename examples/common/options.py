"""The command-line options that every example takes."""

from __future__ import annotations

import argparse
from pathlib import Path


def example_parser(
    name: str, description: str | None, *, epochs: int | None, data: str | None, seeds: bool = True
) -> argparse.ArgumentParser:
    """A parser to add to. `data` says what the data folder holds, or is None if there is none."""
    parser = argparse.ArgumentParser(prog=f"python -m examples.{name}", description=description)
    if data:
        parser.add_argument("data", type=_folder, help=f"a folder with {data}")
    if seeds:
        parser.add_argument(
            "--seeds", type=positive, default=3, help="runs of each method (default: %(default)s)"
        )
    parser.add_argument(
        "--epochs",
        type=positive,
        default=epochs,
        help="passes over the training data" + (" (default: %(default)s)" if epochs else ""),
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("build") / name,
        help="where files go (default: %(default)s)",
    )
    return parser


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be at least 1, not {text}")
    return int(text)


def _folder(text: str) -> Path:
    if not Path(text).is_dir():
        raise argparse.ArgumentTypeError(f"{text} is not a folder")
    return Path(text)
