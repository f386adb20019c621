"""What the losses have in common."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

from torch import Tensor

from kcompile_runtime.errors import InputError, check_choice
from kcompile_runtime.inputs.column_axis import check_dim
from kcompile_runtime.inputs.tensors import INPUTS, reduced
from kcompile_runtime.ir.omissions import circuit_omission, factor_omission, omission
from kcompile_runtime.ir.program import Rule
from kcompile_runtime.rules import Rules, as_rules
from kcompile_runtime.storage.atomic_write import FilePath
from kcompile_runtime.torch_compat.constants import KeepsPrecision

_CHOICES = {"reduction": ("mean", "sum", "none"), "inputs": INPUTS}


class Loss(KeepsPrecision):
    """A value for each row, and a reduction over the rows."""

    _fixed: ClassVar[tuple[str, ...]] = ()
    """The arguments that only the constructor can act on."""

    def __init__(self, reduction: str = "mean") -> None:
        super().__init__()
        self.reduction = reduction

    def __setattr__(self, name: str, value: Any) -> None:
        # Every loss takes its rules first, and nothing else that is fixed is an attribute.
        if name in self._fixed and getattr(self, "rules", value) is not value:
            hint = f"make a new {type(self).__name__}"
            raise InputError(f"{name} cannot change once the loss is made", hint=hint)
        super().__setattr__(name, self._checked(name, value))

    def _checked(self, option: str, value: Any) -> Any:
        """An option's value, whether it was passed to the constructor or assigned later."""
        if option in _CHOICES:
            check_choice(option, value, _CHOICES[option])
        return check_dim(value) if option == "dim" else value

    def _reduce(self, losses: Tensor) -> Tensor:
        return reduced(losses, self.reduction)

    def _reduce_over(self, losses: Tensor, counted: Tensor) -> Tensor:
        """The same, where the mean is over the rows that are `counted`. The others cost 0."""
        if self.reduction == "mean":
            return losses.sum() / counted.sum().clamp(min=1)
        return self._reduce(losses)


class RuleLoss(Loss):
    """A loss over compiled rules, given as a `Rules` or as the path of a saved one."""

    def __init__(
        self,
        rules: Rules | FilePath,
        reduction: str = "mean",
        inputs: str = "logits",
        dim: int = -1,
    ) -> None:
        super().__init__(reduction)
        self.inputs, self.dim = inputs, dim
        self.rules = as_rules(rules)

    def _leave_out(
        self, rules: Sequence[Rule], reason: str, other_loss: str, partial: bool
    ) -> None:
        """Refuse rules that this loss cannot honour, unless the user passed `partial=True`."""
        if rules and not partial:
            raise omission(type(self).__name__, rules, reason, f"then add a {other_loss}")

    def _leave_out_factors(self, partial: bool) -> None:
        if self.rules.program.factors and not partial:
            raise factor_omission(type(self).__name__, self.rules.program)

    def _leave_out_reals(self, rules: Rules, partial: bool) -> None:
        """The same, for the rules that the circuit does not hold."""
        if rules.compiled.left_out and not partial:
            raise circuit_omission(type(self).__name__, rules.compiled)
