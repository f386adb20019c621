"""Learn a network and its rules' weights with Lightning, and restore both from a checkpoint."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.utils.data import DataLoader, random_split

from examples.common import example_parser
from examples.common.options import positive
from examples.distributed.task import Classifier, make_dataset, save_rules

try:
    import lightning
except ImportError:
    raise SystemExit('error: this example needs Lightning: pip install ".[examples]"') from None


class RuleModule(lightning.LightningModule):
    """The rules are a submodule, so Lightning moves, averages and saves them with the network."""

    def __init__(self) -> None:
        super().__init__()
        self.model = Classifier()

    def training_step(self, batch: list[Tensor]) -> Tensor:
        return self.model(*batch)

    def validation_step(self, batch: list[Tensor]) -> None:
        features, labels = batch
        answers = self.model.likelihood.rules.predict(self.model.network(features))
        right = (answers == labels).all(-1).float().mean()
        self.log_dict({"loss": self.model(*batch), "right": right}, prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.05)


def main(argv: list[str] | None = None) -> None:
    parser = example_parser("lightning_module", __doc__, epochs=3, data=None, seeds=False)
    parser.add_argument("--devices", type=positive, default=1, help="default: %(default)s")
    options = parser.parse_args(argv)
    torch.manual_seed(0)
    train, valid = random_split(make_dataset(), [0.9, 0.1])
    trainer = lightning.Trainer(
        max_epochs=options.epochs, devices=options.devices, logger=False, enable_checkpointing=False
    )
    trainer.fit(RuleModule(), DataLoader(train, 256, shuffle=True), DataLoader(valid, 1024))
    trainer.save_checkpoint(options.out / "last.ckpt")
    if trainer.is_global_zero:
        restored = RuleModule.load_from_checkpoint(options.out / "last.ckpt", weights_only=True)
        save_rules(restored.model, options.out)


if __name__ == "__main__":
    main()
