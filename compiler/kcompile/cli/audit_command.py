"""`kcompile audit rules.kr labels.csv`."""

from __future__ import annotations

import csv
import json
from argparse import ArgumentParser, Namespace
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kcompile.cli.arguments import (
    add_budget_options,
    add_source_options,
    open_budget,
    source_keywords,
    warn,
)
from kcompile_runtime.errors import InputError, Span, UnsupportedError, listing, printable

if TYPE_CHECKING:
    from kcompile.readers.labels import LabelTable
    from kcompile.support.budget import Budget
    from kcompile_runtime.ir.compiled import Compiled
    from kcompile_runtime.queries.report import Report

_SHOWN_ROWS = 30


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="RULES", help="a rule file, or a compiled one")
    parser.add_argument(
        "table",
        type=Path,
        metavar="LABELS",
        help="a CSV or TSV file with a column for each variable",
    )
    parser.add_argument(
        "--columns",
        type=lambda text: [name.strip() for name in next(csv.reader([text]), [""])],
        metavar="NAME,NAME,...",
        help="the columns' names, for a table without a header",
    )
    parser.add_argument("--all", action="store_true", help="list every row that breaks a rule")
    parser.add_argument("--json", action="store_true", help="print everything as JSON")
    parser.add_argument(
        "--strict", action="store_true", help="exit with 1 if a row breaks a hard rule"
    )
    add_source_options(parser)
    add_budget_options(parser)


def run(arguments: Namespace) -> int:
    from kcompile.readers.labels import LabelTable
    from kcompile.readers.tables import read_table

    with open_budget(arguments, quiet=arguments.json) as budget:
        compiled = _read_rules(arguments, budget)
        labels = LabelTable(read_table(arguments.table), arguments.columns)
        report = _judge(compiled, labels, budget)
    rows = _rows_at_fault(report, labels)
    if arguments.json:
        rules = [asdict(count) for count in report]
        summary = {"rows": report.rows, "valid": int(report.valid.sum()), "rules": rules}
        print(json.dumps({**summary, "violations": rows}, indent=2))
    else:
        print(
            report, *_row_lines(rows, labels, len(rows) if arguments.all else _SHOWN_ROWS), sep="\n"
        )
    return int(arguments.strict and not report.valid.all())


def _read_rules(arguments: Namespace, budget: Budget) -> Compiled:
    """The rules, with clauses if one of them takes a search. No circuit is compiled."""
    from kcompile.cnf.encode import encode
    from kcompile.cnf.plain_clauses import to_clauses
    from kcompile.grounding.grounder import ground
    from kcompile.pipeline import compile_file
    from kcompile.support.read_log import ReadLog
    from kcompile_runtime.ir.conditions import with_known_conditions
    from kcompile_runtime.queries.judge import Judge
    from kcompile_runtime.storage.circuit_file import read_artifact

    path: Path = arguments.file
    if path.suffix.lower() == ".pt":
        if any(source_keywords(arguments).values()):
            cause = "-D, --keep, --part-of and --variables cannot change a compiled file"
            raise InputError(cause, hint="pass the file that it was compiled from")
        compiled = read_artifact(path)
    else:
        keywords, log = source_keywords(arguments), ReadLog(budget.check)
        compiled = compile_file(path, budget, log, circuit=False, **keywords)
        warn(log.doubts)
    program = compiled.program
    if not program.sized:
        unsized = [name for name, domain in program.domains.items() if domain.size is None]
        cause = f"a table's columns cannot tell the size of the domain {listing(unsized)}"
        raise UnsupportedError(cause, Span(str(path)), "give it its values")
    if compiled.circuits:
        return compiled
    logic, conditions = with_known_conditions(program, check=budget.check)
    compiled = replace(compiled, conditions=conditions)
    if not Judge(compiled, range(len(program.rules))).groups:
        return compiled
    budget.rules = program.rules
    encoding = encode(ground(logic, budget), budget)
    clauses = to_clauses(encoding, budget)
    return replace(compiled, indicator_rules=encoding.indicator_rules, clauses=clauses)


def _judge(compiled: Compiled, labels: LabelTable, budget: Budget) -> Report:
    import torch

    from kcompile_runtime.direct.lowering.connectives import needs_search
    from kcompile_runtime.ir.symbols import Role
    from kcompile_runtime.ir.terms import Op
    from kcompile_runtime.rules import Rules
    from kcompile_runtime.solvers.clause_queries import limited_by

    program = compiled.program
    mentioned = frozenset().union(*(rule.variables for rule in program.rules))
    everything = any(rule.body.op is Op.CIRCUIT for rule in program.rules)
    visible = [
        variable for variable in program.variables.values() if variable.role is not Role.HIDDEN
    ]
    arrays = labels.read(
        [variable for variable in visible if everything or variable.name in mentioned]
    )
    values = {}
    for variable in visible:
        if variable.name in arrays:
            values[variable.name] = torch.from_numpy(arrays[variable.name])
        else:
            # No rule looks at it, so it needs no column.
            any_value = int(variable.domain.codes(0)) if variable.domain else 0
            values[variable.name] = torch.tensor(any_value).expand(
                len(labels.rows), *variable.shape
            )
    outputs = {output.name: values.pop(output.name) for output in program.with_role(Role.OUTPUT)}
    budget.stage, budget.fraction, budget.rules = "judging the rows", 0.0, program.rules
    budget.costly = [at for at, rule in enumerate(program.rules) if needs_search(program, rule)]
    with limited_by(budget.check):
        return Rules(compiled).report(outputs, values)


def _rows_at_fault(report: Report, labels: LabelTable) -> list[dict[str, Any]]:
    """Each row that breaks a rule. Its label is its cell in the first column that no rule reads."""
    names = [count.name for count in report]
    spare = next((at for at in range(len(labels.header)) if at not in labels.used), None)
    rows: dict[int, dict[str, Any]] = {}
    for row, rule in report.broken.nonzero().tolist():
        if row not in rows:
            label = None if spare is None else labels.rows[row][spare]
            rows[row] = {"row": row + 1, "line": labels.lines[row], "label": label, "rules": []}
        rows[row]["rules"].append(names[rule])
    return list(rows.values())


def _row_lines(rows: list[dict[str, Any]], labels: LabelTable, most: int) -> list[str]:
    lines = [""] if rows else []
    for row in rows[:most]:
        label = f" ({row['label'][:40]})" if row["label"] else ""
        where = Span(labels.table.file, row["line"])
        lines.append(printable(f"{where}{label} breaks {listing(row['rules'])}"))
    if len(rows) > most:
        lines.append(f"and {len(rows) - most:,} more rows; --all lists them")
    return lines
