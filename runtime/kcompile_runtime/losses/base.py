"""What the losses have in common."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from kcompile_runtime.circuit.interface import Outcome, Task
from kcompile_runtime.circuit.operators import plain
from kcompile_runtime.circuit.steps import Step, make_step
from kcompile_runtime.errors import InputError, check_choice
from kcompile_runtime.inputs.scores import Scores
from kcompile_runtime.inputs.tensors import INPUTS, Given, Tensors, reduced
from kcompile_runtime.ir.omissions import circuit_omission, omission
from kcompile_runtime.ir.program import Rule
from kcompile_runtime.rules import Rules, load
from kcompile_runtime.storage.atomic_write import FilePath
from kcompile_runtime.torch_compat.constants import WithConstants
from kcompile_runtime.torch_compat.eager import is_eager

_CHOICES = {"reduction": ("mean", "sum", "none"), "inputs": INPUTS}


class Loss(WithConstants):
    """A value for each row, and a reduction over the rows."""

    fixed: ClassVar[tuple[str, ...]] = ()
    """The arguments that only the constructor can act on."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction

    def __setattr__(self, name: str, value: Any) -> None:
        # Every loss takes its rules first, and nothing else that is fixed is an attribute.
        if name in self.fixed and self._modules.get("rules", value) is not value:
            hint = f"make a new {type(self).__name__}"
            raise InputError(f"{name} cannot change once the loss is made", hint=hint)
        super().__setattr__(name, self.checked(name, value))

    def checked(self, option: str, value: Any) -> Any:
        """An option's value, whether it was passed to the constructor or assigned later."""
        if option in _CHOICES:
            check_choice(option, value, _CHOICES[option])
        return value

    def reduce(self, losses: Tensor) -> Tensor:
        return reduced(losses, self.reduction)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Casting a model to half precision does not round what its loss holds fixed."""
        held = (*self.buffers(), *self.parameters())
        fixed = {tensor for tensor in held if not tensor.requires_grad}

        def unrounded(tensor: Tensor) -> Tensor:
            cast = fn(tensor)
            is_rounded = cast.dtype.itemsize < min(tensor.dtype.itemsize, torch.float32.itemsize)
            return tensor.to(cast.device) if is_rounded and tensor in fixed else cast

        return super()._apply(unrounded, recurse)


class RuleLoss(Loss):
    """A loss over compiled rules, given as a `Rules` or as the path of a saved one."""

    def __init__(
        self, rules: Rules | FilePath, reduction: str = "mean", inputs: str = "logits"
    ) -> None:
        super().__init__(reduction)
        self.inputs = inputs
        self.rules = as_rules(rules)

    def leave_out(self, rules: Sequence[Rule], reason: str, other_loss: str, partial: bool) -> None:
        """Refuse rules that this loss cannot honour, unless the user passed `partial=True`."""
        if rules and not partial:
            raise omission(type(self).__name__, rules, reason, f"then add a {other_loss}")

    def leave_out_reals(self, rules: Rules, partial: bool) -> None:
        """The same, for the rules that the circuit does not hold."""
        if rules.compiled.left_out and not partial:
            raise circuit_omission(type(self).__name__, rules.compiled)


class CircuitLoss(RuleLoss):
    """A loss from a circuit. It is +inf on an impossible row, or 0 with `zero_infinity`."""

    needs_exact = True
    _last: tuple[object, Step] | None = None
    """What the last call looked like, and its prepared step."""

    def __init__(
        self,
        rules: Rules | FilePath,
        reduction: str = "mean",
        inputs: str = "logits",
        zero_infinity: bool = False,
        partial: bool = False,
    ) -> None:
        super().__init__(rules, reduction, inputs)
        self.zero_infinity = zero_infinity
        self.rules.require_circuit(type(self).__name__, self.needs_exact, partial)

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_last": None}  # type: ignore[no-untyped-call]

    def outcome(self, scores: Scores) -> Outcome:
        """What a kernel must do to turn its log-probabilities into the result."""
        rows = scores.matrix.shape[0]
        scale = -1 / rows if self.reduction == "mean" and rows else -1.0
        summed = self.reduction != "none"
        return Outcome(scores.matrix.dtype, scale, summed, zero_infinity=self.zero_infinity)

    def repeated_step(self, x: Tensors, given: Given) -> Step | None:
        """The last call's step, if this call is just like it.

        Training repeats one call. On a small circuit, checking it again would double its cost.
        """
        last = self._last
        if last is None or given is not None or type(x) is not Tensor or not is_eager(x):
            return None
        return last[1] if last[0] == self._signature(x) else None

    def remember_step(self, x: Tensors, scores: Scores, task: Task) -> None:
        """Keep a step for `repeated_step`, if the kernel reads `x` itself and nothing else."""
        matrix = scores.matrix
        if type(x) is Tensor and is_eager(x) and plain(matrix) is x and self.inputs == "logits":
            step = make_step(self.rules.call(), task, matrix, self.outcome(scores))
            self._last = self._signature(x), step

    def _signature(self, x: Tensor) -> tuple[object, ...]:
        # Going through `Module.__getattr__` would take longer than all of this.
        rules: Any = self._modules["rules"]
        learns = x.requires_grad and torch.is_grad_enabled()
        tensor = x.shape, x.dtype, x.device, x.is_contiguous(), x.is_neg(), learns
        return tensor, rules, rules._kernel, self.inputs, self.reduction, self.zero_infinity


def as_rules(rules: Rules | FilePath) -> Rules:
    if isinstance(rules, Rules):
        return rules
    if isinstance(rules, str) and "\n" in rules:
        raise InputError("expected Rules or a path, not text", hint="pass it to compile_text")
    return load(rules)


def without_autocast(device: torch.device) -> torch.autocast:
    return torch.autocast("cpu" if device.type == "meta" else device.type, enabled=False)
