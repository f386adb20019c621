"""Answer film questions of one to three hops with GRAFT-Net, from facts and from linked text.

Nine tenths of MetaQA's dev questions train the network and the rest validate it.
"""

from __future__ import annotations

import argparse
import random
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

import kcompile
from examples.common import Results, example_parser, fit, percent, split_rows
from examples.common.facts import compile_facts
from examples.metaqa.data import Question, Vocabulary, read_facts, read_questions

# Each task's hops, nodes retrieved for a question, and epochs. "half" keeps half of the facts.
TASKS = {"1 hop": (1, 50, 2), "2 hops": (2, 100, 1), "3 hops": (3, 200, 1), "half": (1, 50, 1)}
WIDTH = 32


class Task:
    """One question set as tensors. Its parts are rows of those tensors."""

    def __init__(self, arguments: argparse.Namespace, name: str, graph: kcompile.FactGraph) -> None:
        self.arguments, self.name = arguments, name
        self.hops, self.size, self.epochs = TASKS[name]
        dev, test = (
            read_questions(arguments.data / f"{self.hops}hop_{part}.tsv")
            for part in ("dev", "test")
        )
        self.questions = dev + test
        (self.train,), (self.valid,) = split_rows((torch.arange(len(dev)),), 0.9)
        self.test = torch.arange(len(dev), len(self.questions))
        self.vocabulary = Vocabulary(self.pick(self.train))
        self.tokens = self.vocabulary.encode(question.words for question in self.questions)
        self.topics = graph.nodes([question.topic] for question in self.questions)
        self.answers = graph.nodes(question.answers for question in self.questions)

    def pick(self, rows: Tensor) -> list[Question]:
        return [self.questions[row] for row in rows.tolist()]

    def run(
        self,
        results: Results,
        method: str,
        model: nn.Module,
        loss: Callable[[Tensor], Tensor],
        guess: Callable[[Tensor], Tensor],
    ) -> None:
        """Train `model`, and record how often `guess` names one of the answers."""

        @torch.no_grad()
        def hits(rows: Tensor) -> float:
            guesses = torch.cat([guess(batch) for batch in rows.split(128)])[:, None]
            return percent(((guesses == self.answers[rows]) & (guesses >= 0)).any(1))

        curve = fit(
            model,
            loss,
            (self.train,),
            epochs=self.arguments.epochs or self.epochs,
            batch_size=32,
            learning_rate=0.01,
            one_cycle=True,
            score=lambda: hits(self.valid),
            label=method,
        )
        results.add(method, {self.name: hits(self.test)}, curve)


def commonest_answer(task: Task, results: Results) -> None:
    counts: defaultdict[tuple[str, ...], Counter[str]] = defaultdict(Counter)
    for question in task.pick(task.train):
        counts[question.words].update(question.answers)
    best = {words: answers.most_common(1)[0][0] for words, answers in counts.items()}
    right = [best.get(question.words) in question.answers for question in task.pick(task.test)]
    results.add("commonest answer to the wording", {task.name: percent(torch.tensor(right))})


def without_facts(task: Task, results: Results) -> None:
    """With no graph there is nothing to retrieve, so choose among the training answers."""
    answers = task.answers[task.train]
    choices = answers[answers >= 0].unique()
    seen, topics = task.topics[:, 0].unique(return_inverse=True)
    words = nn.EmbeddingBag(task.vocabulary.size, WIDTH, padding_idx=0)
    names = nn.Embedding.from_pretrained(torch.zeros(len(seen), WIDTH), freeze=False)
    head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, len(choices)))

    def logits(rows: Tensor) -> Tensor:
        return head(words(task.tokens[rows]) + names(topics[rows]))

    def loss(rows: Tensor) -> Tensor:
        one = task.answers[rows].gather(1, (task.answers[rows] >= 0).float().multinomial(1))
        return nn.functional.cross_entropy(logits(rows), torch.searchsorted(choices, one[:, 0]))

    model = nn.ModuleList([words, names, head])
    task.run(results, "no facts", model, loss, lambda rows: choices[logits(rows).argmax(1)])


def with_facts(
    task: Task, results: Results, method: str, rules: kcompile.Rules, **text: Tensor
) -> None:
    build = partial(kcompile.GraftNet, rules, "triple", task.vocabulary.size, task.hops, WIDTH)
    subgraphs = build(**text).retrieve(task.topics, task.size)
    retrieved = subgraphs[task.test].mark(task.answers[task.test]).any(1)
    results.add(f"{method}: an answer is retrieved", {task.name: percent(retrieved)})

    def loss(network: kcompile.GraftNet, rows: Tensor) -> Tensor:
        return network.loss(task.tokens[rows], subgraphs[rows], task.answers[rows])

    def guess(network: kcompile.GraftNet, rows: Tensor) -> Tensor:
        return network.predict(task.tokens[rows], subgraphs[rows])

    for seed in range(task.arguments.seeds):
        torch.manual_seed(seed)
        network = build(**text)
        task.run(results, method, network, partial(loss, network), partial(guess, network))


def main(argv: Sequence[str] | None = None) -> Results:
    data = "kb.txt, and 1hop_dev.tsv to 3hop_test.tsv"
    parser = example_parser("metaqa", __doc__, epochs=None, data=data)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    arguments = parser.parse_args(argv)
    facts = read_facts(arguments.data)
    entities = sorted({(entity,) for head, _, tail in facts for entity in (head, tail)})
    source = Path(__file__).with_name("rules.kr")
    rules = compile_facts(source, arguments.out, triples=facts, entities=entities)
    graph = kcompile.FactGraph(rules, "triple")

    results = Results(decimals=1)
    for name in arguments.tasks:
        task = Task(arguments, name, graph)
        if name == "half":
            random.Random(0).shuffle(facts)
            kept, told = facts[::2], facts[1::2]
            half = compile_facts(source, arguments.out / name, triples=kept, entities=entities)
            text = task.vocabulary.sentences(told, graph.nodes(fact[::2] for fact in told))
            with_facts(task, results, "GRAFT-Net", half)
            with_facts(task, results, "GRAFT-Net with text", half, **text)
            continue
        commonest_answer(task, results)
        for seed in range(arguments.seeds):
            torch.manual_seed(seed)
            without_facts(task, results)
        with_facts(task, results, "GRAFT-Net", rules)
    results.show(arguments.out / "hits.png", arguments.tasks[-1], "validation Hits@1")
    return results


if __name__ == "__main__":
    main()
