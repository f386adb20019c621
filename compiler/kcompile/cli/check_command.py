"""`kcompile check rules.kr`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from pathlib import Path

from kcompile.cli.arguments import (
    add_budget_options,
    add_source_options,
    open_budget,
    source_keywords,
    warn,
)
from kcompile_runtime.errors import KCompileError, printable

_MOST_LISTED = 20


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="rules, DIMACS or an ontology")
    parser.add_argument("--ground", metavar="RULE", help="print a rule's instances instead")
    parser.add_argument("--all", action="store_true", help="list every finding")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    add_source_options(parser)
    add_budget_options(parser)


def run(arguments: Namespace) -> int:
    try:
        return _run(arguments)
    except KCompileError as error:
        if arguments.json:
            place = error.span._asdict() if error.span else {}
            place.pop("source_line", None)
            _print_json({"error": {"cause": error.cause, **place, "hint": error.hint}})
        raise


def _run(arguments: Namespace) -> int:
    from kcompile.checking.findings import examine
    from kcompile.checking.findings_text import as_dict, instance_line, report_lines
    from kcompile.checking.instances import ground_instances
    from kcompile.cnf.conflict import conflict_error
    from kcompile.semantics.read_program import read_program
    from kcompile.support.read_log import ReadLog

    with open_budget(arguments) as budget:
        log = ReadLog(budget.check)
        program = read_program(arguments.file, **source_keywords(arguments), log=log)
        if arguments.ground is None:
            findings = examine(program, budget)
        else:
            instances = ground_instances(program, arguments.ground, budget)
    if arguments.ground is not None:
        warn(log.doubts)
        if arguments.json:
            _print_json(
                {
                    "rule": arguments.ground,
                    "instances": [instance._asdict() for instance in instances],
                }
            )
        else:
            lines = list(map(instance_line, instances)) or ["the rule has no instances"]
            print("\n".join(map(printable, lines)))
        return 0
    if arguments.json:
        _print_json({**as_dict(findings), "notes": log.notes + log.doubts})
        return int(bool(findings.conflict))
    most = None if arguments.all else _MOST_LISTED
    if findings.conflict:
        warn(log.doubts)
        raise conflict_error(findings.conflict, most)
    lines = report_lines(str(arguments.file), program, findings, most)
    lines += [f"note: {note}" for note in log.notes + log.doubts]
    print("\n".join(map(printable, lines)))
    return 0


def _print_json(content: object) -> None:
    print(json.dumps(content, indent=2))
