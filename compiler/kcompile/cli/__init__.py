"""The `kcompile` command. Each subcommand has a module, which is light to import."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from kcompile_runtime import __version__
from kcompile_runtime.errors import KCompileError, did_you_mean, printable

COMMANDS = {
    "compile": "compile rules into a circuit (the default command)",
    "check": "find errors, conflicts, impossible values and redundant rules",
    "info": "show a compiled file's columns, rules, size and model count",
    "audit": "show which rows of a table of labels break which rules",
    "draw": "draw a compiled circuit as an SVG picture",
    "export": "write a query as an ONNX or .pt2 model that runs without kcompile",
    "embed": "train a logic embedder for EmbeddingLoss",
}
"""Each has a module `NAME_command`, with `add_arguments(parser)` and `run(arguments)`."""

_INTERRUPTED = 130
_BROKEN_PIPE = 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command. The status is 0 if all is well, 1 for bad input, and 2 for wrong usage."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = _run(list(sys.argv[1:] if argv is None else argv))
        sys.stdout.flush()
    except KCompileError as error:
        message = str(error) if error.span else f"kcompile: error: {error}"
        print(*map(printable, message.split("\n")), sep="\n", file=sys.stderr)
        return 1
    except MemoryError:
        print("kcompile: error: the machine ran out of memory", file=sys.stderr)
        return 1
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _BROKEN_PIPE
    except KeyboardInterrupt:
        print("kcompile: interrupted", file=sys.stderr, flush=True)
        if argv is None:
            # Every stage has cleaned up by now, and freeing its objects could take seconds.
            os._exit(_INTERRUPTED)
        return _INTERRUPTED
    return status


def _run(words: list[str]) -> int:
    named = bool(words) and words[0] in COMMANDS
    name = words.pop(0) if named else "compile"
    parser = _command_parser(name) if named else _main_parser()
    if not named and words and words[0].isalpha() and not os.path.lexists(words[0]):
        hint = did_you_mean(words[0], COMMANDS) or f"the commands are {', '.join(COMMANDS)}"
        parser.error(f"'{words[0]}' is neither a command nor a file; {hint}")
    command = import_module(f"kcompile.cli.{name}_command")
    command.add_arguments(parser)
    status: int = command.run(parser.parse_args(words))
    return status


def _command_parser(name: str) -> argparse.ArgumentParser:
    return argparse.ArgumentParser(f"kcompile {name}", description=COMMANDS[name])


def _main_parser() -> argparse.ArgumentParser:
    lines = [f"  {name:9}{text}" for name, text in COMMANDS.items()]
    parser = argparse.ArgumentParser(
        "kcompile",
        "kcompile FILE -o OUTPUT [options]\n       kcompile COMMAND ...",
        "Compile rules into a circuit that PyTorch losses load.",
        "\n".join(["commands (each has its own --help):", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action="version", version=f"kcompile {__version__}")
    return parser
