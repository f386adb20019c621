"""`Rules`: compiled knowledge as a module, and the exact questions that it answers."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, ClassVar, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from kcompile_runtime.circuit.interface import Task
from kcompile_runtime.engines.engine import Engine
from kcompile_runtime.engines.selection import make_engine
from kcompile_runtime.errors import (
    InputError,
    UnsupportedError,
)
from kcompile_runtime.inputs.scores import Scores
from kcompile_runtime.inputs.tensors import Given, Tensors
from kcompile_runtime.ir import description
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.queries import decoding, probabilities
from kcompile_runtime.queries.fact_edges import geometric_graph
from kcompile_runtime.queries.model_count import count_models
from kcompile_runtime.queries.report import Report
from kcompile_runtime.storage.atomic_write import FOREIGN_SUFFIXES, TEXT_SUFFIXES, FilePath, as_path
from kcompile_runtime.storage.checkpoints import (
    Checkpointed,
    Numbering,
    output_columns,
    soft_rule_names,
)
from kcompile_runtime.storage.circuit_file import read_artifact, write_artifact
from kcompile_runtime.storage.replacing import check_replaceable

Form = TypeVar("Form", Tensor, dict[str, Tensor])


class Rules(Checkpointed):
    """Compiled rules. Get them from `load`, `compile` or `compile_text`.

    `x` is one tensor `[..., columns]` or a dict with a tensor for each output. It holds logits,
    unless `inputs` is "probs" or "log_probs". `given` is a dict of the observed variables.
    A query that cannot honour some rules raises `UnsupportedError`, unless `partial` is true.
    """

    is_shared = True
    matched_by_name: ClassVar = {"soft rules": "learned_weights"}
    learned_weights: nn.Parameter | None
    _written_weights: Tensor

    def __init__(self, compiled: Compiled, kernel: str = "auto") -> None:
        super().__init__()
        self.compiled = compiled
        self.program = compiled.program
        self._engine = make_engine(compiled).on_kernel(kernel)
        self.layout = self._engine.layout
        self.exact = compiled.exact
        self.edges = compiled.edges
        weights = [rule.weight for rule in self.program.rules if rule.weight is not None]
        self.keep(_written_weights=np.array(weights, np.float64))
        self.register_parameter("learned_weights", None)
        if compiled.circuits:
            # As a child, it follows the rules from device to device.
            self._columns = self._engine.columns

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._is_whole = not self.compiled.left_out  # Before 0.3.0, it was not pickled.
        if not self._written_weights.is_floating_point():  # 0.1.0 pickled their bits as integers.
            self.keep(_written_weights=self._written_weights.view(torch.float64))

    @property
    def kernel(self) -> str:
        """ "auto" (numba on the CPU, torch elsewhere), "numba", "torch" or "triton"."""
        return self._engine.kernel

    @kernel.setter
    def kernel(self, name: str) -> None:
        self._engine = self._engine.on_kernel(name)

    @property
    def columns(self) -> list[str]:
        """A name for each column of a flat tensor."""
        if not self.layout.sized:
            raise UnsupportedError("outputs over an unsized domain have no fixed columns")
        return [name for output in self.layout.outputs for name in output.column_names()]

    @property
    def weights(self) -> Tensor:
        """The soft rules' weights, in the rules' order."""
        learned = self.learned_weights
        return self._written_weights if learned is None else learned

    def learn_weights(self) -> Self:
        """Make the soft rules' weights a parameter, which starts from the written values."""
        if not len(self.weights):
            raise UnsupportedError("no rule has a weight", hint="write 'rule NAME weight 1: …'")
        if self.learned_weights is None:
            device, default = self.weights.device, torch.get_default_device()
            if device.type == "cpu" and default.type != "meta":
                device = default
            start = self.weights.to(device, torch.get_default_dtype(), copy=True)
            self.learned_weights = nn.Parameter(start)
        return self

    def initial_state(self) -> dict[str, Tensor]:
        written = self._as_made["_written_weights"]
        return {} if self.learned_weights is None else {"learned_weights": written}

    def numbering(self) -> Numbering:
        numbering = {"columns": output_columns(self.program)}
        if self.learned_weights is not None:
            numbering["soft rules"] = soft_rule_names(self.program)
        return numbering

    def save(self, path: FilePath, *, force: bool = False) -> None:
        """Write the rules for `load`, with their current weights.

        It replaces only another circuit file, unless `force` is set.
        """
        if (suffix := as_path(path).suffix.lower()) in (*FOREIGN_SUFFIXES, *TEXT_SUFFIXES):
            hint = "end the name in .pt; the kcompile command writes .cnf, .nnf and .sdd"
            raise InputError(f"save cannot write a {suffix} file", hint=hint)
        if not force:
            check_replaceable(path, "circuit")
        if not self.weights.isfinite().all():
            raise InputError("a learned weight is not finite, so the rules cannot be saved")
        weights = iter(self.weights.tolist())
        rules = tuple(
            rule if rule.weight is None else replace(rule, weight=next(weights))
            for rule in self.program.rules
        )
        write_artifact(replace(self.compiled, program=replace(self.program, rules=rules)), path)

    def model_count(self, *, partial: bool = False) -> int:
        """How many assignments to the discrete outputs and givens obey the hard rules."""
        return count_models(self._engine, partial)

    def log_prob(
        self, x: Tensors, given: Given = None, *, inputs: str = "logits", partial: bool = False
    ) -> Tensor:
        """log P(the rules hold) for each row; with soft rules, the log of the expected weight."""
        scores = self._read("log_prob", Task.RELATIVE_LOG_PROB, x, given, inputs, partial)
        return probabilities.log_prob(self._engine, scores)

    def marginals(
        self, x: Form, given: Given = None, *, inputs: str = "logits", partial: bool = False
    ) -> Form:
        """Each column's probability given the rules, in the form of `x`. Differentiable."""
        scores = self._read("marginals", Task.MARGINALS, x, given, inputs, partial)
        return cast(Form, probabilities.marginals(self._engine, scores, x))

    def entropy(
        self, x: Tensors, given: Given = None, *, inputs: str = "logits", partial: bool = False
    ) -> Tensor:
        """The entropy, in nats, of each row's distribution given the rules. Differentiable."""
        scores = self._read("entropy", Task.ENTROPY, x, given, inputs, partial)
        return probabilities.entropy(self._engine, scores)

    def expected_violations(
        self, x: Tensors, given: Given = None, *, inputs: str = "logits", partial: bool = False
    ) -> Tensor:
        """`[..., soft rules]`: how many of each rule's instances are expected to be broken."""
        scores = self._read("expected_violations", Task.MARGINALS, x, given, inputs, partial)
        return probabilities.expected_violations(self._engine, scores, len(self.weights))

    def predict(
        self,
        x: Form,
        given: Given = None,
        *,
        inputs: str = "logits",
        timeout: float = 60.0,
        partial: bool = False,
    ) -> Form:
        """The most probable valid assignment, in the form of `x`.

        Split rules need a solver, which gets `timeout` seconds for each row.
        """
        scores = self._read("predict", Task.PREDICT, x, given, inputs, partial)
        return cast(Form, decoding.predict(self._engine, scores, x, timeout))

    def sample(
        self,
        x: Form,
        n: int = 1,
        given: Given = None,
        generator: torch.Generator | None = None,
        *,
        inputs: str = "logits",
        partial: bool = False,
    ) -> Form:
        """`n` independent, exact samples given the rules: `[n, ...]`, in the form of `x`."""
        scores = self._read("sample", Task.SAMPLE, x, given, inputs, partial)
        return cast(Form, decoding.sample(self._engine, scores, x, n, generator))

    def satisfied(self, y: Tensors, given: Given = None) -> Tensor:
        """Whether each assignment obeys the hard rules."""
        from kcompile_runtime.queries.verdicts import satisfied

        return satisfied(self._engine, y, given)

    def report(self, x: Tensors, given: Given = None, *, inputs: str = "logits") -> Report:
        """How often the network's own decisions break each rule."""
        from kcompile_runtime.queries.verdicts import report

        return report(self._engine, x, given, inputs)

    def project(self, x: Form, given: Given = None, *, partial: bool = False) -> Form:
        """The nearest real outputs that meet the linear equations. Differentiable."""
        from kcompile_runtime.queries.nearest_point import nearest_point

        return cast(Form, nearest_point(self._engine, x, given, partial))

    def graph(self, fact: str) -> Any:
        """A fact as a torch-geometric graph."""
        return geometric_graph(self.program, fact)

    def _read(
        self, query: str, task: Task, x: Tensors, given: Given, inputs: str, partial: bool
    ) -> Scores:
        engine = self._engine
        engine.require(query, task, partial)
        columns = engine.columns
        return columns.read(x, given, inputs, self.weights if columns.indicator_count else None)

    def __repr__(self) -> str:
        return description.as_text(self.compiled, self.weights.tolist())

    def _repr_html_(self) -> str:
        return description.as_html(self.compiled, self.weights.tolist())


def load(path: FilePath, kernel: str = "auto") -> Rules:
    """Read and verify a compiled file."""
    return Rules(read_artifact(path), kernel)


def as_rules(rules: Rules | FilePath) -> Rules:
    if isinstance(rules, Rules):
        return rules
    if isinstance(rules, str) and "\n" in rules:
        raise InputError("expected Rules or a path, not text", hint="pass it to compile_text")
    return load(rules)


def engine_of(rules: Rules) -> Engine:
    """What answers for the rules. It is for the losses and methods, and is not public."""
    return rules._engine
