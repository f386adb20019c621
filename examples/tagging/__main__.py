"""Tag named entities on a frozen encoder: with a plain head, with pytorch-crf, and with rules."""

from __future__ import annotations

from importlib.util import find_spec
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

import kcompile
from examples.common import Results, Rows, example_parser, fit, mlp, percent, split_rows, take
from examples.tagging.data import UNKNOWN, encoded, entities, read_sentences, words_first

RULES = Path(__file__).with_name("rules.kr")


class PlainHead(nn.Module):
    """Scores each piece's tags from its vector, and tags each word alone."""

    def __init__(self, vectors: Tensor, rules: kcompile.Rules) -> None:
        super().__init__()
        self.vectors, self.tags = vectors, len(rules.program.domains["Tag"].values or ())
        self.layers = nn.Sequential(nn.Dropout(0.1), mlp(vectors.shape[1], 128, self.tags))

    def forward(self, pieces: Tensor, is_word: Tensor) -> Tensor:
        """Only first pieces are read, so the others get zeros."""
        logits = self.layers(self.vectors[pieces[is_word]])
        return logits.new_zeros(*pieces.shape, self.tags).index_put((is_word,), logits)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return functional.cross_entropy(logits.mT, labels, reduction="sum") / len(labels)

    def decode(self, logits: Tensor, is_word: Tensor) -> Tensor:
        return logits.argmax(-1)


class RuleHead(PlainHead):
    def __init__(self, vectors: Tensor, rules: kcompile.Rules) -> None:
        super().__init__(vectors, rules)
        self.crf = kcompile.ConstrainedNLLLoss(rules)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        return self.crf(logits, labels, mask=labels != UNKNOWN)

    def decode(self, logits: Tensor, is_word: Tensor) -> Tensor:
        return self.crf.rules.predict(logits, mask=is_word)


class TorchCrfHead(PlainHead):
    """pytorch-crf takes no holes in its mask and no -100, so the words are gathered first."""

    def __init__(self, vectors: Tensor, rules: kcompile.Rules) -> None:
        from torchcrf import CRF

        super().__init__(vectors, rules)
        self.crf = CRF(self.tags, batch_first=True)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        logits, labels = (words_first(each, labels != UNKNOWN) for each in (logits, labels))
        return -self.crf(logits, labels.clamp(min=0), labels != UNKNOWN, reduction="mean")

    def decode(self, logits: Tensor, is_word: Tensor) -> Tensor:
        paths = self.crf.decode(words_first(logits, is_word), words_first(is_word, is_word))
        found = torch.tensor([tag for path in paths for tag in path])
        return torch.full(is_word.shape, UNKNOWN).index_put((is_word,), found)


def train(
    head: PlainHead, parts: list[Rows], rules: kcompile.Rules, epochs: int
) -> dict[str, float]:
    """The test metrics, after the epoch that is best on the validation sentences."""
    labelled, valid, test = parts
    tags = list(map(str, rules.program.domains["Tag"].values or ()))

    @torch.no_grad()
    def tagged(pieces: Tensor, labels: Tensor) -> Tensor:
        return head.decode(head(pieces, labels != UNKNOWN), labels != UNKNOWN)

    def entity_f1(answers: Tensor, labels: Tensor) -> float:
        is_word = labels != UNKNOWN
        live = words_first(is_word, is_word)
        found, wanted = (entities(words_first(y, is_word), live, tags) for y in (answers, labels))
        return 200 * len(found & wanted) / max(1, len(found) + len(wanted))

    fit(
        head,
        lambda pieces, labels: head.loss(head(pieces, labels != UNKNOWN), labels),
        labelled,
        epochs=epochs,
        batch_size=32,
        learning_rate=5e-3,
        one_cycle=True,
        score=lambda: entity_f1(tagged(*valid), valid[1]),
    )
    answers = tagged(*test)
    obeys = rules.satisfied(answers, mask=test[1] != UNKNOWN)
    return {"entity F1 %": entity_f1(answers, test[1]), "valid %": percent(obeys)}


def main(argv: list[str] | None = None) -> Results:
    files = "train.conll, dev.conll and test.conll, with WNUT-17's tags"
    parser = example_parser("tagging", __doc__, epochs=8, data=files)
    parser.add_argument(
        "--encoder",
        default="sentence-transformers/all-MiniLM-L6-v2",
        help="a Hugging Face model's name or folder (default: %(default)s)",
    )
    options = parser.parse_args(argv)
    rules = kcompile.compile(RULES)
    tags = list(map(str, rules.program.domains["Tag"].values or ()))
    sentences = [
        read_sentences(options.data / f"{part}.conll") for part in ("train", "dev", "test")
    ]
    joined = [sentence for part in sentences for sentence in part]
    vectors, *rows = encoded(joined, tags, options.encoder, options.out)
    spans = torch.arange(len(joined)).split(list(map(len, sentences)))
    everything, *held_out = (take(tuple(rows), span) for span in spans)

    heads = {"plain head": PlainHead, "pytorch-crf": TorchCrfHead, "kcompile": RuleHead}
    if not find_spec("torchcrf"):
        print("To compare with pytorch-crf: pip install pytorch-crf")
        del heads["pytorch-crf"]
    # A tenth of the sentences takes more passes to fit.
    shares = {"all labels": (everything, 1), "a tenth": (split_rows(everything, 0.1)[0], 3)}
    results = Results()
    for share, (labelled, passes) in shares.items():
        for name, make in heads.items():
            for seed in range(options.seeds):
                torch.manual_seed(seed)
                rules.reset_parameters()
                head, epochs = make(vectors, rules), passes * options.epochs
                results.add(f"{name}, {share}", train(head, [labelled, *held_out], rules, epochs))
    results.show(options.out / "tagging.png", "entity F1 %")
    return results


if __name__ == "__main__":
    main()
