"""A user's own loss and hook. Released pickles name them, so they stay here."""

import kcompile


class ScaledLoss(kcompile.SemanticLoss):
    def __init__(self, rules, scale):
        super().__init__(rules, reduction="sum")
        self.scale = scale

    def forward(self, *arguments):
        return self.scale * super().forward(*arguments)


def add_one(_module, _arguments, result):
    return result + 1
