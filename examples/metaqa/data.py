"""MetaQA's facts and questions, and sentences made from its facts."""

from __future__ import annotations

import random
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from examples.common import read_lines

# Model-written. HEAD is the film, and the order of HEAD and TAIL varies.
TEMPLATES = {
    "directed_by": ("HEAD was directed by TAIL", "TAIL is the director of HEAD"),
    "written_by": ("HEAD was written by TAIL", "TAIL wrote the script of HEAD"),
    "starred_actors": ("HEAD stars TAIL", "TAIL plays a part in HEAD"),
    "release_year": ("HEAD came out in TAIL", "TAIL saw the release of HEAD"),
    "in_language": ("HEAD was shot in TAIL", "TAIL is spoken in HEAD"),
    "has_genre": ("HEAD is a TAIL film", "TAIL is the genre of HEAD"),
    "has_tags": ("HEAD is about TAIL", "TAIL is a theme of HEAD"),
    "has_imdb_rating": ("HEAD is rated TAIL", "TAIL is the verdict on HEAD"),
    "has_imdb_votes": ("HEAD is thought of as TAIL", "TAIL is how well HEAD is known"),
}
_NAME = "<name>"


class Question(NamedTuple):
    """`words` has one placeholder for the topic's name."""

    words: tuple[str, ...]
    topic: str
    answers: list[str]


def read_facts(folder: Path) -> list[list[str]]:
    return [line.split("|") for line in read_lines(folder / "kb.txt")]


def read_questions(path: Path) -> list[Question]:
    questions = []
    for line in read_lines(path):
        text, answers, *_ = line.split("\t")
        before, topic, after = re.split(r"\[(.*)\]", text)
        words = (*before.lower().split(), _NAME, *after.lower().split())
        questions.append(Question(words, topic, answers.split("|")))
    return questions


class Vocabulary:
    """Token 0 is padding, and 1 is any word that training never saw."""

    def __init__(self, questions: Iterable[Question]) -> None:
        words = {word for question in questions for word in question.words}
        words.update(*(text.split() for texts in TEMPLATES.values() for text in texts))
        self.tokens = {word: token for token, word in enumerate(sorted(words), 2)}
        self.size = len(words) + 2

    def encode(self, texts: Iterable[Sequence[str]]) -> Tensor:
        rows = [torch.tensor([self.tokens.get(word, 1) for word in text]) for text in texts]
        return pad_sequence(rows, batch_first=True)

    def sentences(self, facts: Sequence[Sequence[str]], ends: Tensor) -> dict[str, Tensor]:
        """A sentence for each fact, whose head and tail are the nodes in `ends`."""
        chooser = random.Random(0)
        tokens = self.encode(chooser.choice(TEMPLATES[fact[1]]).split() for fact in facts)
        mentions = torch.full_like(tokens, -100)
        mentions[tokens == self.tokens["HEAD"]] = ends[:, 0]
        mentions[tokens == self.tokens["TAIL"]] = ends[:, 1]
        # One token for every name, so that only the wording tells which is the film.
        tokens[mentions >= 0] = self.tokens[_NAME]
        return {"sentences": tokens, "mentions": mentions}
