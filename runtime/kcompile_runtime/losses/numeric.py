"""Penalties for equations, inequalities and monotonicity over reals."""

from __future__ import annotations

import functools

from torch import Tensor

from kcompile_runtime.direct.lowering.violation import FORALL, ViolationLowering
from kcompile_runtime.errors import UnsupportedError, check_choice
from kcompile_runtime.inputs.masks import Mask
from kcompile_runtime.inputs.tensors import Given, Tensors
from kcompile_runtime.losses.written import WrittenLoss, for_rows
from kcompile_runtime.rules import Rules
from kcompile_runtime.storage.atomic_write import FilePath
from kcompile_runtime.torch_compat.precision import widest


class NumericLoss(WrittenLoss):
    """Penalises broken equations and inequalities over reals, derivatives and monotonicity.

        loss = Σ weight x violation

    The sum is over the rules that mention a real, and a hard rule weighs 1. The violation of
    `a <= b` is max(0, a - b), and that of `a == b` is |a - b|. `and` adds violations, `or` takes
    the least, and `guard -> formula` multiplies the formula's by the guard's truth.

    Args:
        rules: a `Rules`, or the path of a saved one.
        forall: how a quantifier joins its instances' violations: "mean", "sum" or "max".
        reduction: "mean", "sum" or "none".
        inputs: what the discrete outputs in guards are: "logits", "probs" or "log_probs". A real
            output is always its value.
        partial: accept that the logical rules are left out.
        dim: the axis of a flat tensor that holds the columns, as in `[B, C, H, W]`.

    Attributes:
        names: the rules that the loss covers, in the order of `violation`.

    Shape:
        - x: `[..., columns]`, or a dict with a tensor for each output.
        - given: a dict with a tensor for each given. It broadcasts over the batch.
        - mask: as in `Rules`. A row with no output left costs 0, and is not in the mean.
        - Output: a scalar, or `[...]` with `reduction="none"`.

    Example:
        >>> import kcompile, torch
        >>> rules = kcompile.compile_text('''
        ...     output mpg: real
        ...     rule: 5 <= mpg <= 50
        ... ''')
        >>> loss = kcompile.NumericLoss(rules, reduction="none")
        >>> loss(torch.tensor([[30.0], [53.0]]))
        tensor([0., 3.])
    """

    _fixed = ("rules", "forall")

    def __init__(
        self,
        rules: Rules | FilePath,
        *,
        forall: str = "mean",
        reduction: str = "mean",
        inputs: str = "logits",
        partial: bool = False,
        dim: int = -1,
    ) -> None:
        super().__init__(rules, reduction, inputs, dim)
        check_choice("forall", forall, FORALL)
        self._forall = forall
        program = self.rules.program
        numeric = [at for at, rule in enumerate(program.rules) if program.is_numeric(rule)]
        if not numeric:
            hint = "use SemanticLoss or FuzzyLoss for logical rules" if program.rules else None
            raise UnsupportedError(
                "NumericLoss needs a rule over reals, and there is none", hint=hint
            )
        self._cover(program, numeric, functools.partial(ViolationLowering, forall), partial)
        logical = [rule for rule in program.rules if not program.is_numeric(rule)]
        reason = "it measures only rules that mention a real"
        self._leave_out(logical, reason, "SemanticLoss or FuzzyLoss", partial)

    def forward(self, x: Tensors, given: Given = None, *, mask: Mask = None) -> Tensor:
        """The loss of the predictions `x` under the givens."""
        return self._masked_losses(x, given, mask)

    def _losses(self, x: Tensors, given: Given, reduction: str) -> Tensor:
        call = self.evaluator.read(self.rules.layout, x, given, self.inputs)
        # The sides of an equation cancel, and a given may be a large integer such as a time.
        return self._total(call, widest(call.batch.device), reduction)

    def violation(self, x: Tensors, given: Given = None, *, mask: Mask = None) -> Tensor:
        """Each rule's violation, `[..., rules]`, in the order of `names`."""
        return self._for_each_rule(x, given, mask, self._violation, 0.0)

    def _violation(self, x: Tensors, given: Given) -> Tensor:
        call = self.evaluator.read(self.rules.layout, x, given, self.inputs)
        return for_rows(self.evaluator.values(call, widest(call.batch.device)), call)
