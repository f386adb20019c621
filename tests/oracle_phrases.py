"""Random phrases of the rule language, each made together with a function that evaluates it.

A meaning takes the bound names' values, and gives a Python value or an array of Python values with
one for each assignment. Python's own operators then do the arithmetic, exactly.
"""

import operator
from fractions import Fraction
from functools import partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np

DOMAINS = {"Tag": ["O", "B", "I x"], "Pair": ["yes", "no"], "Odd": [5, 1, 3], "Node": [0, 1, 2, 3]}
EDGES = [(0, 1), (2, 1), (0, 2), (2, 3), (3, 1)]
FACTS = {"edge": EDGES, "next": [("O", 3), ("B", 1), ("O", 5)]}
FACT_DOMAINS = {"edge": ("Node", "Node"), "next": ("Tag", "Odd")}
PRELUDE = """\
const TWO = 2  # a comment
domain Tag = {O, B, "I x"}
domain Pair = {yes, no}
domain Odd = {5, 1, 3}
domain Node = 0..TWO + 1
fact edge(Node, Node) = {(0, 1), (2, 1), (0, 2), (2, 3), (3, 1)}
fact next(Tag, Odd) = {(O, 3), (B, 1), (O, 5)}"""

QUANTIFIER, IFF, IMPLIES, OR, XOR, AND, NOT, COMPARISON, SUM, PRODUCT, SIGN, ATOM = range(12)
CONNECTIVES = [
    (IFF, ["<->", "<=>", "↔", "⇔"], lambda a, b: a == b),
    (IMPLIES, ["->", "=>", "→", "⇒"], lambda a, b: not a or b),
    (OR, ["or", "|", "∨"], lambda a, b: a or b),
    (XOR, ["xor", "^", "⊕"], lambda a, b: a != b),
    (AND, ["and", "&", "∧"], lambda a, b: a and b),
]
COMPARISONS = {
    "==": operator.eq,
    "!=": operator.ne,
    "<": operator.lt,
    "<=": operator.le,
    ">": operator.gt,
    ">=": operator.ge,
}
GROUPS = {
    "exactly_one": lambda *items: sum(items) == 1,
    "at_most_one": lambda *items: sum(items) <= 1,
    "all_different": lambda *items: len(set(items)) == len(items),
}


class Declared(NamedTuple):
    """`values` is None for a bool."""

    name: str
    shape: tuple[int, ...]
    values: list | None


class Phrase(NamedTuple):
    text: str
    level: int
    meaning: Any


def each(function, *values):
    """The function's result in each assignment."""
    if not any(isinstance(value, np.ndarray) for value in values):
        return function(*values)
    rows = max(len(value) for value in values if isinstance(value, np.ndarray))
    columns = [value if isinstance(value, np.ndarray) else [value] * rows for value in values]
    return np.array(list(map(function, *columns)), object)


def combined(text, level, function, *parts):
    return Phrase(text, level, lambda names: each(function, *(it.meaning(names) for it in parts)))


def fixed(value):
    text = f'"{value}"' if " " in str(value) else str(value)
    return Phrase(text, SIGN if text[0] == "-" else ATOM, lambda names: value)


def bound(name):
    return Phrase(name, ATOM, operator.itemgetter(name))


def is_path(*flags):
    """Walk from one marked node until the used edges run out."""
    left = [edge for edge, used in zip(EDGES, flags, strict=False) if used]
    ends = [node for node, marked in enumerate(flags[len(EDGES) :]) if marked]
    visited = ends[:1]
    while len(ends) == 2 and len(steps := [edge for edge in left if visited[-1] in edge]) == 1:
        left.remove(steps[0])
        visited.append(sum(steps[0]) - visited[-1])
    return len(ends) == 2 and not left and visited[-1] == ends[1]


class Phrases:
    """A scope maps each bound name to the values that it can take."""

    def __init__(self, rng, variables, axes, assignments):
        self.rng, self.axes, self.rows = rng, axes, len(assignments)
        self.variables = self.allowed = variables
        self.columns = {}
        self.defines = []
        self.names = 0
        columns = iter(assignments.T)
        for variable in variables:
            values = np.array(variable.values or [False, True], object)
            for index in product(*map(self.labels, axes[variable.name])):
                self.columns[variable.name, index] = values[next(columns)]

    @staticmethod
    def labels(axis):
        return list(range(int(axis))) if axis.isdigit() else DOMAINS.get(axis) or FACTS[axis]

    def rule(self, barred):
        """A rule's text, and how many of its instances each assignment breaks."""
        self.allowed = [variable for variable in self.variables if variable not in barred]
        binders, scope, instances = "", {}, lambda names: [names]
        if self.rng.random() < 0.35:
            binders, scope, instances = self.binders({})
        body = self.formula(scope, self.rng.randint(1, 3))
        while not binders and body.text.lstrip("(").startswith(("forall", "∀", "d")):
            # The instances of a soft rule must be those that are counted here.
            body = self.formula(scope, 2)
        broken = np.zeros(self.rows, int)
        for names in instances({}):
            broken += np.logical_not(np.array(body.meaning(names), bool))
        return (f"forall {binders}: " if binders else "") + body.text, broken

    def define(self, name, barred):
        self.allowed = [variable for variable in self.variables if variable not in barred]
        parameters = {"k": [0, 1]} if self.rng.random() < 0.5 else {}
        is_formula = self.rng.random() < 0.7
        body = (self.formula if is_formula else self.number)(parameters, 2)
        self.defines.append((name, is_formula, parameters, body))
        return f"define {name}{'(k)' if parameters else ''} = {body.text}"

    def use_of_define(self, scope, is_formula):
        fitting = [define for define in self.defines if define[1] == is_formula]
        if not fitting:
            return None
        name, _, parameters, body = self.rng.choice(fitting)
        if not parameters:
            return Phrase(name, ATOM, lambda names: body.meaning({}))
        argument = self.index(scope, [0, 1])
        text = f"{name}({argument.text})"
        return Phrase(text, ATOM, lambda names: body.meaning({"k": argument.meaning(names)}))

    def at(self, phrase, level):
        """The text, in brackets if it must be and now and then if not."""
        needless = phrase.level < ATOM and self.rng.random() < 0.1
        return f"({phrase.text})" if phrase.level < level or needless else phrase.text

    def beside(self, sign, phrase, level):
        """The text as an operand. Comparisons, words and signs may need brackets between them."""
        compares = any(mark in phrase.text for mark in (*COMPARISONS, " in "))
        has_word = any(word in phrase.text for word in ("and ", "not "))
        is_ambiguous = (compares and sign in "&|^~!¬") or (has_word and sign in "&|^")
        is_ambiguous |= any(mark in phrase.text for mark in "&|^") and sign in ("and", "not ")
        return self.at(phrase, ATOM if is_ambiguous else level)

    def fresh(self):
        self.names += 1
        return f"i{self.names}"

    def binders(self, scope):
        """The text, the scope inside, and a function from names to those of each instance."""
        rng, texts, steps = self.rng, [], []
        for _ in range(rng.choice([1, 1, 1, 2])):
            name, kind = self.fresh(), rng.randrange(4)
            if kind == 0:
                fact, other = rng.choice(list(FACTS)), self.fresh()
                texts.append(f"({name}, {other}) in {fact}")
                first, second = (DOMAINS[domain] for domain in FACT_DOMAINS[fact])
                scope = {**scope, name: first, other: second}
                rows = [dict(zip((name, other), row, strict=True)) for row in FACTS[fact]]
                steps.append(lambda names, rows=rows: rows)
            elif kind == 1:
                domain = rng.choice(["Tag", "Odd", "Pair"])
                texts.append(f"{name} in {domain}")
                scope = {**scope, name: DOMAINS[domain]}
                steps.append(lambda names, n=name, d=domain: [{n: it} for it in DOMAINS[d]])
            else:
                low, high = rng.choice([0, 0, 1]), self.index(scope, [0, 1, 2])
                texts.append(f"{name} in {low}..{high.text}")
                scope = {**scope, name: list(range(low, 3))}
                steps.append(partial(self.range_step, name, low, high))
        condition = self.static_formula(scope) if rng.random() < 0.3 else None

        def instances(names):
            found = [names]
            for step in steps:
                found = [{**outer, **added} for outer in found for added in step(outer)]
            return [inner for inner in found if not condition or condition.meaning(inner)]

        return (
            ", ".join(texts) + (f" where {condition.text}" if condition else ""),
            scope,
            instances,
        )

    @staticmethod
    def range_step(name, low, high, names):
        return [{name: value} for value in range(low, high.meaning(names) + 1)]

    def index(self, scope, labels):
        """A static phrase whose value is always one of the labels."""
        options = [bound(name) for name, values in scope.items() if set(values) <= set(labels)]
        if labels == list(range(len(labels))):
            for name, values in scope.items():
                if isinstance(values[0], int):
                    text = f"({name} + 1) % {len(labels)}"
                    wrapped = combined(
                        text, PRODUCT, lambda it: (it + 1) % len(labels), bound(name)
                    )
                    options.append(wrapped)
        if options and self.rng.random() < 0.8:
            return self.rng.choice(options)
        return fixed(self.rng.choice(labels))

    def static_formula(self, scope):
        if self.rng.random() < 0.5:
            fact = self.rng.choice(list(FACTS))
            first, second = (self.index(scope, DOMAINS[it]) for it in FACT_DOMAINS[fact])
            text = f"{fact}({first.text}, {second.text})"
            return combined(text, ATOM, lambda *row: row in FACTS[fact], first, second)
        return self.comparison(self.index(scope, [0, 1, 2]), self.index(scope, [0, 1]))

    def comparison(self, left, right, signs=tuple(COMPARISONS)):
        sign = self.rng.choice(signs)
        text = f"{self.at(left, SUM)} {sign} {self.at(right, SUM)}"
        return combined(text, COMPARISON, COMPARISONS[sign], left, right)

    def pick(self, kind, array=False):
        """A variable whose values are of a type, if there is one."""
        fitting = [it for it in self.allowed if type((it.values or [True])[0]) is kind]
        fitting = [it for it in fitting if it.shape or not array]
        return self.rng.choice(fitting) if fitting else None

    def element(self, scope, variable):
        parts = []
        for axis in self.axes[variable.name]:
            if axis in FACTS:
                row = self.rng.choice(FACTS[axis])
                text = ", ".join(fixed(value).text for value in row)
                parts.append(Phrase(text, ATOM, lambda names, row=row: row))
            else:
                parts.append(self.index(scope, self.labels(axis)))
        text = variable.name + (f"[{', '.join(it.text for it in parts)}]" if parts else "")

        def meaning(names):
            return self.columns[variable.name, tuple(it.meaning(names) for it in parts)]

        return Phrase(text, ATOM, meaning)

    def whole(self, name, row=None):
        keys = [key for key in self.columns if key[0] == name and row in (None, *key[1][:1])]
        return [self.columns[key] for key in keys]

    def call(self, scope, depth, name, function, kind):
        """A built-in over an array, a slice, a generator or a list."""
        rng, item = self.rng, self.formula if kind is bool else self.number
        array = self.pick(kind, array=True) if rng.random() < 0.4 else None
        if array:
            row = (
                self.index(scope, [0, 1]) if len(array.shape) == 2 and rng.random() < 0.6 else None
            )
            text = f"{array.name}[{row.text}, :]" if row else array.name

            def items(names):
                return self.whole(array.name, row.meaning(names) if row else None)
        elif rng.random() < 0.4:
            binders, inner, instances = self.binders(scope)
            body = item(inner, depth - 1)
            text = f"{self.at(body, IFF)} for {binders}"

            def items(names):
                return [body.meaning(inner) for inner in instances(names)]
        else:
            parts = [item(scope, depth - 1) for _ in range(rng.randint(2, 4))]
            text = ", ".join(self.at(part, IFF) for part in parts)

            def items(names):
                return [part.meaning(names) for part in parts]

        return Phrase(f"{name}({text})", ATOM, lambda names: each(function, *items(names)))

    def atom(self, scope):
        rng = self.rng
        if rng.random() < 0.04:
            truth = rng.random() < 0.5
            return Phrase(str(truth).lower(), ATOM, lambda names: truth)
        if rng.random() < 0.05:
            return self.static_formula(scope)
        variable = rng.choice(self.allowed)
        if variable.name == "used" and any(it.name == "ends" for it in self.allowed):
            flags = [*self.whole("used"), *self.whole("ends")]
            if rng.random() < 0.5:
                return Phrase("path(used, ends)", ATOM, lambda names: each(is_path, *flags))
        element = self.element(scope, variable)
        if variable.values is None:
            return element
        if rng.random() < 0.3:
            return self.membership(element, rng.sample(variable.values * 2, 2))
        twin = rng.choice([it for it in self.allowed if it.values == variable.values])
        other = self.element(scope, twin) if rng.random() < 0.4 else self.index(scope, twin.values)
        named = isinstance(variable.values[0], str)
        return self.comparison(element, other, ("==", "!=") if named else tuple(COMPARISONS))

    def membership(self, tested, members):
        word = self.rng.choice(["in", "not in"])
        text = f"{self.at(tested, SUM)} {word} {{{', '.join(fixed(it).text for it in members)}}}"
        return combined(text, COMPARISON, lambda it: (it in members) == (word == "in"), tested)

    def formula(self, scope, depth):
        rng, kind = self.rng, self.rng.randrange(14)
        if depth <= 0:
            return self.atom(scope)
        if kind < 6:
            level, spellings, function = rng.choice(CONNECTIVES)
            left, right = self.formula(scope, depth - 1), self.formula(scope, depth - 1)
            levels = (level + 1, level) if level == IMPLIES else (level + (level == IFF), level + 1)
            sign = rng.choice(spellings)
            sides = self.beside(sign, left, levels[0]), self.beside(sign, right, levels[1])
            return combined(f" {sign} ".join(sides), level, function, left, right)
        if kind == 6:
            inner = self.formula(scope, depth - 1)
            sign = rng.choice(["not ", "~", "!", "¬"])
            text = sign + self.beside(sign, inner, NOT)
            return combined(text, NOT, operator.not_, inner)
        if kind == 7:
            word, test = rng.choice([("forall", all), ("∀", all), ("exists", any), ("∃", any)])
            binders, inside, instances = self.binders(scope)
            body = self.formula(inside, depth - 1)

            def meaning(names):
                return each(lambda *truths: test(truths), *map(body.meaning, instances(names)))

            return Phrase(f"{word} {binders}: {body.text}", QUANTIFIER, meaning)
        if kind == 8:
            name = rng.choice(list(GROUPS))
            return self.call(scope, depth, name, GROUPS[name], int if name[:3] == "all" else bool)
        if kind == 9:
            return self.use_of_define(scope, True) or self.atom(scope)
        value = self.number(scope, depth)
        if rng.random() < 0.15:
            value = self.times(rng.choice(["0.5", "1.25"]), value)
        if kind == 10:
            return self.membership(value, rng.sample(range(-1, 5), 3))
        if kind == 11:
            low, high = rng.randint(-1, 2), rng.randint(2, 5)
            text = f"{low} <= {self.at(value, SUM)} < {high}"
            return combined(text, COMPARISON, lambda it: low <= it < high, value)
        return self.comparison(value, self.number(scope, depth - 1))

    def times(self, factor, phrase):
        exact = Fraction(factor) if isinstance(factor, str) else factor
        return combined(
            f"{factor} * {self.at(phrase, SIGN)}", PRODUCT, lambda it: exact * it, phrase
        )

    def number(self, scope, depth):
        rng, kind = self.rng, self.rng.randrange(10)
        if depth <= 0:
            variable = self.pick(int) if kind < 6 else None
            if variable:
                return self.element(scope, variable)
            return self.index(scope, [0, 1, 2, 3]) if kind % 3 == 0 else self.atom(scope)
        if kind < 2:
            name, of = rng.choice([("count", bool), ("sum", int)])
            return self.call(scope, depth, name, lambda *items: sum(items), of)
        left = self.number(scope, depth - 1)
        if kind < 6:
            right = self.number(scope, depth - 1)
            sign, function = rng.choice([("+", operator.add), ("-", operator.sub)])
            text = f"{self.at(left, SUM)} {sign} {self.at(right, PRODUCT)}"
            return combined(text, SUM, function, left, right)
        if kind == 6:
            return self.times(rng.choice([2, 3, -2, 0, 10**20 + 1]), left)
        if kind == 7:
            return self.use_of_define(scope, False) or combined(
                f"-{self.at(left, ATOM)}", SIGN, operator.neg, left
            )
        divisor = rng.choice([2, 2, 3, -2])
        sign, function = rng.choice([("//", operator.floordiv), ("%", operator.mod)])
        text = f"{self.at(left, PRODUCT)} {sign} {divisor}"
        return combined(text, PRODUCT, lambda it: function(it, divisor), left)
