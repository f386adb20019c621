"""An ontology's axioms, whatever the format of its file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from enum import StrEnum
from hashlib import blake2b
from itertools import combinations
from typing import NamedTuple

from kcompile_runtime.errors import LimitError, Span
from kcompile_runtime.methods.ontology.forms import ANONYMOUS, BOTTOM, TOP

MAX_DISJOINT = 1_000


class Constructor(StrEnum):
    """How a class expression is built. From SOME on, the value names it in the summary."""

    AND = "and"
    OR = "or"
    NOT = "not"
    SOME = "existential restriction"
    ALL = "universal restriction"
    CARDINALITY = "cardinality restriction"
    OTHER = "data or self restriction"


class Expression(NamedTuple):
    shape: Constructor
    args: tuple[str, ...] = ()
    role: str = ""


class Axiom(NamedTuple):
    """Concept inclusions that one statement of the file makes, each as (left, right)."""

    inclusions: tuple[tuple[str, str], ...]
    line: int


class Ontology:
    """A concept is a string: a class's name, a nominal, or the key of one of `expressions`.

    A key is a digest of the expression, so nothing depends on the file's order or blank nodes.
    """

    def __init__(self, file: str, check: Callable[[], None]) -> None:
        self.file = file
        self.check = check
        """Raises when the time or memory for reading is spent."""
        self.classes: set[str] = set()
        self.expressions: dict[str, Expression] = {}
        self.axioms: list[Axiom] = []
        self.role_axioms: dict[str, set[tuple[str, ...]]] = {}
        self.ranges: set[tuple[str, str]] = set()
        self.role_aliases: dict[str, list[str]] = {}
        """Each role's labels and cross-references."""
        self.aliases: dict[str, str] = {}
        """The class that each alternative id stands for."""
        self.retired: dict[str, str | None] = {}
        """The obsolete classes, each with its replacement if it has one."""
        self.left_out: Counter[str] = Counter()

    def build(self, shape: Constructor, args: Sequence[str] = (), role: str = "") -> str:
        self.check()
        key = ANONYMOUS + digest([shape, role, *args])
        self.expressions[key] = Expression(shape, tuple(args), role)
        return key

    def both(self, concepts: Iterable[str]) -> str:
        return self._join(Constructor.AND, concepts, TOP, BOTTOM)

    def either(self, concepts: Iterable[str]) -> str:
        return self._join(Constructor.OR, concepts, BOTTOM, TOP)

    def complement(self, concept: str) -> str:
        if concept in (TOP, BOTTOM):
            return TOP if concept == BOTTOM else BOTTOM
        return self.build(Constructor.NOT, [concept])

    def some(self, role: str, filler: str) -> str:
        return BOTTOM if filler == BOTTOM else self.build(Constructor.SOME, [filler], role)

    def parts(self, concept: str, shape: Constructor) -> tuple[str, ...]:
        """The concept's arguments if it has this shape, and otherwise the concept alone."""
        expression = self.expressions.get(concept)
        return expression.args if expression and expression.shape is shape else (concept,)

    def include(self, left: str, right: str, line: int = 0) -> None:
        self.axioms.append(Axiom(((left, right),), line))

    def equate(self, left: str, right: str, line: int = 0) -> None:
        self.axioms.append(Axiom(((left, right), (right, left)), line))

    def separate(self, concepts: Sequence[str], line: int = 0) -> None:
        """No two of the concepts share a member."""
        if len(concepts) > MAX_DISJOINT:
            raise LimitError(
                f"one axiom makes {len(concepts):,} classes disjoint; the limit is "
                f"{MAX_DISJOINT:,}",
                Span(self.file, line),
                "say at_most_one(...) in a rule file that includes the ontology instead",
            )
        pairs = combinations(concepts, 2)
        self.axioms.append(Axiom(tuple((self.both(pair), BOTTOM) for pair in pairs), line))

    def add_role_axiom(self, chain: Sequence[str], role: str) -> None:
        """Following the roles of `chain` in turn is one way to follow `role`."""
        self.left_out["property axiom"] += 1
        *steps, last = chain
        if not steps:
            self.role_axioms.setdefault("subrole", set()).add((last, role))
            return
        chains = self.role_axioms.setdefault("chain", set())
        first = steps[0]
        for step in steps[1:]:
            joined = ANONYMOUS + digest([first, step])
            chains.add((first, step, joined))
            first = joined
        chains.add((first, last, role))

    def add_range(self, role: str, concept: str) -> None:
        self.left_out["property axiom"] += 1
        self.ranges.add((role, concept))

    def _join(
        self, shape: Constructor, concepts: Iterable[str], neutral: str, absorbing: str
    ) -> str:
        args = {part for concept in concepts for part in self.parts(concept, shape)} - {neutral}
        if absorbing in args:
            return absorbing
        return self.build(shape, sorted(args)) if len(args) > 1 else next(iter(args), neutral)


def digest(parts: Iterable[str]) -> str:
    return blake2b("\0".join(parts).encode(), digest_size=12).hexdigest()
