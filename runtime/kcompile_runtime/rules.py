"""`Rules`: compiled knowledge as a module, and the exact questions that it answers."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce
from math import inf
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor, nn

from kcompile_runtime.circuit import operators
from kcompile_runtime.circuit.evaluator import KERNELS, evaluator_of, runs_of
from kcompile_runtime.circuit.interface import Outcome, Task
from kcompile_runtime.circuit.operators import Call
from kcompile_runtime.circuit.steps import row_values
from kcompile_runtime.errors import (
    InputError,
    UnsupportedError,
    check_choice,
    check_count,
    check_number,
    listing,
)
from kcompile_runtime.inputs.scores import Columns, Scores
from kcompile_runtime.inputs.tensors import Given, Layout, Tensors
from kcompile_runtime.ir import description
from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.omissions import circuit_omission
from kcompile_runtime.ir.symbols import Role
from kcompile_runtime.queries import decoding
from kcompile_runtime.storage.atomic_write import FOREIGN_SUFFIXES, TEXT_SUFFIXES, FilePath, as_path
from kcompile_runtime.storage.checkpoints import (
    Checkpointed,
    Numbering,
    output_columns,
    soft_rule_names,
)
from kcompile_runtime.storage.circuit_file import read_artifact, write_artifact
from kcompile_runtime.storage.replacing import check_replaceable
from kcompile_runtime.torch_compat.preparation import Preparable

if TYPE_CHECKING:
    from kcompile_runtime.queries.report import Report

Form = TypeVar("Form", Tensor, dict[str, Tensor])


class Rules(Checkpointed, Preparable):
    """Compiled rules. Get them from `load`, `compile` or `compile_text`.

    `x` is one tensor `[..., columns]` or a dict with a tensor for each output. It holds logits,
    unless `inputs` is "probs" or "log_probs". `given` is a dict of the observed variables.
    A query that cannot honour some rules raises `UnsupportedError`, unless `partial` is true.
    """

    is_shared = True
    matched_by_name: ClassVar = {"soft rules": "learned_weights"}
    learned_weights: nn.Parameter | None
    _written_weights: Tensor
    _indicator_weights: Tensor

    def __init__(self, compiled: Compiled, kernel: str = "auto") -> None:
        super().__init__()
        self.compiled = compiled
        self.program = compiled.program
        self.layout = Layout(self.program)
        self.kernel = kernel
        self.exact = compiled.exact
        self.edges = compiled.edges
        self._is_whole = not compiled.left_out
        self.has_indicators = bool(len(compiled.indicator_rules))
        rules = self.program.rules
        soft = [at for at, rule in enumerate(rules) if rule.weight is not None]
        self.keep(
            _written_weights=np.array([rules[at].weight for at in soft], np.float64),
            _indicator_weights=np.searchsorted(soft, compiled.indicator_rules),
        )
        self.register_parameter("learned_weights", None)
        self.evaluators = [evaluator_of(it, runs_of(compiled)) for it in compiled.circuits]
        if self.evaluators:
            self.matrix = Columns(self.program, self.layout, compiled.conditions)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._is_whole = not self.compiled.left_out  # Before 0.3.0, it was not pickled.
        if not self._written_weights.is_floating_point():  # 0.1.0 pickled their bits as integers.
            self.keep(_written_weights=self._written_weights.view(torch.float64))

    @property
    def kernel(self) -> str:
        """ "auto" (numba on the CPU, torch elsewhere), "numba", "torch" or "triton"."""
        return self._kernel

    @kernel.setter
    def kernel(self, name: str) -> None:
        check_choice("kernel", name, KERNELS)
        self._kernel = name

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
        self.require_circuit("model_count", partial=True)
        if not partial and (uncounted := self.program.hard_rules_over_reals()):
            raise UnsupportedError(
                f"model_count cannot honour {listing(uncounted)}: reals cannot be counted",
                uncounted[0].span,
                "pass partial=True to count each comparison of givens as one more bool, "
                "and to leave out the other rules over reals",
            )
        return self.compiled.model_count()

    def log_prob(
        self, x: Tensors, given: Given = None, *, inputs: str = "logits", partial: bool = False
    ) -> Tensor:
        """log P(the rules hold) for each row; with soft rules, the log of the expected weight."""
        self.require_circuit("log_prob", partial=partial)
        scores = self.read(x, given, inputs)
        task, outcome = Task.RELATIVE_LOG_PROB, Outcome(scores.matrix.dtype)
        return scores.in_shape(row_values(self.call(inputs), task, scores.matrix, outcome=outcome))

    def marginals(
        self, x: Form, given: Given = None, *, inputs: str = "logits", partial: bool = False
    ) -> Form:
        """Each column's probability given the rules, in the form of `x`. Differentiable."""
        self.require_circuit("marginals", partial=partial)
        scores = self.read(x, given, inputs)
        flat = self.matrix.for_user(self._marginals(scores, inputs), scores)
        return cast(Form, self.layout.scores_like(flat, x))

    def entropy(
        self, x: Tensors, given: Given = None, *, inputs: str = "logits", partial: bool = False
    ) -> Tensor:
        """The entropy, in nats, of each row's distribution given the rules. Differentiable."""
        self.require_circuit("entropy", partial=partial)
        scores = self.read(x, given, inputs)
        outcome = Outcome(scores.matrix.dtype)
        values = row_values(self.call(inputs), Task.ENTROPY, scores.matrix, outcome=outcome)
        return scores.in_shape(values)

    def expected_violations(
        self, x: Tensors, given: Given = None, *, inputs: str = "logits", partial: bool = False
    ) -> Tensor:
        """`[..., soft rules]`: how many of each rule's instances are expected to be broken."""
        self.require_circuit("expected_violations", partial=partial)
        scores = self.read(x, given, inputs)
        first = self.matrix.count + self.matrix.given_count
        broken = 0.0 - self._marginals(scores, inputs)[:, first:]
        totals = broken.new_zeros(len(broken), len(self.weights))
        totals = totals.index_add(1, self._indicator_weights.to(broken.device), broken)
        return totals.reshape(*scores.shape, len(self.weights))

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
        self.require_circuit("predict", exact=False, partial=partial)
        scores = self.read(x, given, inputs)
        logits = self.matrix.as_logits(scores.matrix, inputs)
        if self.exact:
            found = decoding.descend(self.call(), Task.PREDICT, logits)
        else:
            runs = self.evaluators[0].runs
            seconds = inf if timeout == inf else check_number("timeout", timeout, above=True)
            found = decoding.solve(self.compiled, runs, self.matrix, logits, seconds)
        return cast(Form, self._assignments(*found, scores, x))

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
        self.require_circuit("sample", partial=partial)
        n = check_count("n", n, least=0)
        if generator is not None and not isinstance(generator, torch.Generator):
            raise InputError(f"generator must be a torch.Generator, not {type(generator).__name__}")
        scores = self.read(x, given, inputs)
        logits = self.matrix.as_logits(scores.matrix, inputs).repeat(n, 1)
        device = generator.device if generator else "cpu"
        seed = int(torch.randint(2**62, (), generator=generator, device=device))
        found = decoding.descend(self.call(), Task.SAMPLE, logits, seed)
        return cast(Form, self._assignments(*found, scores, x, (n,)))

    def satisfied(self, y: Tensors, given: Given = None) -> Tensor:
        """Whether each assignment obeys the hard rules."""
        from kcompile_runtime.queries.report import satisfied

        return satisfied(self, y, given)

    def report(self, x: Tensors, given: Given = None, *, inputs: str = "logits") -> Report:
        """How often the network's own decisions break each rule."""
        from kcompile_runtime.queries.report import report

        return report(self, x, given, inputs)

    def project(self, x: Form, given: Given = None, *, partial: bool = False) -> Form:
        """The nearest real outputs that meet the linear equations. Differentiable."""
        from kcompile_runtime.solvers.projection import project

        return cast(Form, project(self, x, given, partial))

    def graph(self, fact: str) -> Any:
        """A fact as a torch-geometric graph."""
        from kcompile_runtime.methods.knowledge.fact_graph import fact_graph

        return fact_graph(self, fact)

    def require_circuit(self, user: str, exact: bool = True, partial: bool = False) -> None:
        """Refuse `user`, a query or a loss, if the circuit is missing or lacks some rules."""
        if not self.evaluators:
            if not self.program.sized:
                hint = "give every domain its values, or use FuzzyLoss"
            elif any(map(self.program.discrete, Role)):
                hint = "compile without --no-circuit, or use FuzzyLoss"
            else:
                hint = "declare a bool or a choice; for rules over reals, use NumericLoss"
            raise UnsupportedError(f"{user} needs a circuit, and these rules have none", hint=hint)
        if exact and not self.exact:
            raise UnsupportedError(
                f"{user} needs one exact circuit, and these rules were split",
                hint="compile without --split; SemanticLoss and predict work on split rules",
            )
        if not (partial or self._is_whole):
            raise circuit_omission(user, self.compiled)

    def read(self, x: Tensors, given: Given, inputs: str) -> Scores:
        weights = self._weight_of_each_indicator() if self.has_indicators else None
        return self.matrix.read(x, given, inputs, weights)

    def call(self, inputs: str = "logits", circuit: int = 0) -> Call:
        return Call(self.evaluators[circuit], self._kernel, inputs)

    def log_weight(self, matrix: Tensor, inputs: str, outcome: Outcome) -> Tensor:
        """The sum of the circuits' log Z for each row of a matrix."""
        if self.exact:
            return row_values(self.call(inputs), Task.LOG_PROB, matrix, outcome=outcome)
        calls = [self.call(inputs, circuit) for circuit in range(len(self.evaluators))]
        total = reduce(torch.add, [row_values(call, Task.LOG_PROB, matrix) for call in calls])
        if self.has_indicators:
            # Each circuit adds the size of a negative weight, whether it has the rule or not.
            weights = self._weight_of_each_indicator().to(matrix).to(total)
            total = total + (len(calls) - 1) * weights.clamp(max=0).sum()
        return outcome.of(total.masked_fill(total == -inf, -inf))  # No gradient there.

    def is_possible(self, x: Tensors, given: Given = None, inputs: str = "logits") -> Tensor:
        """Whether some valid assignment has a probability above 0, for each row."""
        scores = self.read(x, given, inputs)
        return scores.in_shape(self.log_weight(scores.matrix.detach(), inputs, Outcome()) > -inf)

    def _weight_of_each_indicator(self) -> Tensor:
        weights = self.weights
        return weights[self._indicator_weights.to(weights.device)]

    def _marginals(self, scores: Scores, inputs: str) -> Tensor:
        return operators.run(self.call(inputs), Task.MARGINALS, scores.matrix)[1]

    def _assignments(
        self, values: Tensor, found: Tensor, scores: Scores, x: Tensors, draws: tuple[int, ...] = ()
    ) -> Tensors:
        decoding.check_possible(values, scores, self.compiled, self.matrix)
        flat = self.matrix.for_user(found, scores, draws)
        return self.layout.assignments_like(flat.detach(), x)

    def __repr__(self) -> str:
        return description.as_text(self.compiled, self.weights.tolist())

    def _repr_html_(self) -> str:
        return description.as_html(self.compiled, self.weights.tolist())


def load(path: FilePath, kernel: str = "auto") -> Rules:
    """Read and verify a compiled file."""
    return Rules(read_artifact(path), kernel)
