"""Fuzzy truth by plain recursion over one row, straight from the documented definitions."""

import math
import operator
from collections import defaultdict
from dataclasses import replace
from fractions import Fraction
from functools import reduce
from itertools import combinations, product

import numpy as np

from kcompile_runtime.ir.static import Scope, bind, evaluate, recoding
from kcompile_runtime.ir.terms import Op

BOTH = {"product": operator.mul, "godel": min, "lukasiewicz": lambda a, b: max(0, a + b - 1)}
RESIDUAL = {
    "product": lambda a, b: 1 if a <= b else b / a,
    "godel": lambda a, b: 1 if a <= b else b,
    "lukasiewicz": lambda a, b: min(1, 1 - a + b),
}
FUNCTIONS = {
    Op.NEGATE: operator.neg,
    Op.MULTIPLY: operator.mul,
    Op.DIVIDE: lambda a, b: Fraction(a) / b,
    Op.FLOOR_DIVIDE: operator.floordiv,
    Op.MODULO: operator.mod,
    Op.EQUAL: operator.eq,
    Op.NOT_EQUAL: operator.ne,
    Op.LESS: operator.lt,
    Op.LESS_EQUAL: operator.le,
    Op.IN: lambda a, *members: a in members,
}
RELATIONS = {Op.EQUAL, Op.NOT_EQUAL, Op.LESS, Op.LESS_EQUAL, Op.IN, Op.FACT}


class Reference:
    """`chances` has an array of probabilities for each variable, with a last axis for a choice."""

    def __init__(self, program, chances, semantics, sizes=None):
        self.program, self.chances, self.semantics = program, chances, semantics
        self.top = Scope(program, sizes=sizes or {})
        self.both = BOTH[semantics.tnorm]

    def truths(self):
        return [self.truth(rule.body, self.top) for rule in self.program.rules]

    def either(self, a, b):
        return 1 - self.both(1 - a, 1 - b)

    def implies(self, a, b):
        if self.semantics.implication == "material":
            return self.either(1 - a, b)
        return RESIDUAL[self.semantics.tnorm](a, b)

    def xor(self, truths):
        if len(truths) == 1:
            return truths[0]
        half = (len(truths) + 1) // 2
        a, b = self.xor(truths[:half]), self.xor(truths[half:])
        return self.either(self.both(a, 1 - b), self.both(1 - a, b))

    def truth(self, term, scope):
        op = term.op
        if term.static:
            return float(self.value(term, scope))
        if op is Op.VARIABLE:
            return float(self.element(term, scope))
        if op in RELATIONS:
            return self.outcomes(term, scope)[1]
        if op in (Op.FORALL, Op.EXISTS):
            return self.quantified(op, [self.truth(*it) for it in self.instances(term, scope)])
        if op in (Op.EXACTLY_ONE, Op.AT_MOST_ONE):
            counts = self.total(term, scope)
            return counts[1] + counts[0] * (op is Op.AT_MOST_ONE)
        if op is Op.ALL_DIFFERENT:
            items = [self.outcomes(*it) for it in self.items(term, scope)]
            differ = (combine(operator.ne, pair)[1] for pair in combinations(items, 2))
            return reduce(self.both, differ, 1)
        truths = [self.truth(arg, scope) for arg in term.args]
        if op is Op.NOT:
            return 1 - truths[0]
        if op is Op.XOR:
            return self.xor(truths)
        if op is Op.IFF:
            return self.both(self.implies(*truths), self.implies(*truths[::-1]))
        return reduce({Op.AND: self.both, Op.OR: self.either, Op.IMPLIES: self.implies}[op], truths)

    def quantified(self, op, truths):
        universal, p = op is Op.FORALL, self.semantics.p
        method = self.semantics.forall if universal else self.semantics.exists
        if not truths:
            return float(universal)
        if method == "tnorm":
            return reduce(self.both if universal else self.either, truths)
        if method == "pmean":
            terms = [max(1 - it if universal else it, 0) for it in truths]
            mean = (math.fsum(it**p for it in terms) / len(terms)) ** (1 / p)
            return 1 - mean if universal else mean
        return {"min": min, "max": max, "mean": lambda it: sum(it) / len(it)}[method](truths)

    def outcomes(self, term, scope):
        """The probability of each value of an expression."""
        op = term.op
        if term.static:
            return {self.value(term, scope): 1}
        if op in (Op.ADD, Op.SUM):
            return self.total(term, scope)
        if op in FUNCTIONS or op in (Op.FACT, Op.RECODE):
            parts = [self.outcomes(arg, scope) for arg in term.args]
            return combine(FUNCTIONS.get(op) or self.lookup(term), parts)
        domain = self.program.variables[term.value].domain if op is Op.VARIABLE else None
        if domain:
            codes = domain.codes(range(domain.size)).tolist()
            return dict(zip(codes, self.element(term, scope), strict=True))
        outer = self.semantics
        means = [name for name in ("forall", "exists") if "mean" in getattr(outer, name)]
        self.semantics = replace(outer, **dict.fromkeys(means, "tnorm"))
        truth, self.semantics = self.truth(term, scope), outer
        return {0: 1 - truth, 1: truth}

    def lookup(self, term):
        if term.op is Op.RECODE:
            return lambda code: int(recoding(term, self.program)[code])
        return lambda *codes: bool(self.program.facts[term.value].find(*codes) >= 0)

    def total(self, term, scope):
        total = defaultdict(float, {0: 1})
        for item in self.items(term, scope):
            total = combine(operator.add, [total, self.outcomes(*item)])
        return total

    def items(self, term, scope):
        for item in term.args:
            yield from self.instances(item, scope) if item.op is Op.EACH else [(item, scope)]

    def instances(self, term, scope):
        inner, _ = bind(term.args[:-1], scope)
        return [(term.args[-1], inner.take(np.array([at]))) for at in range(inner.shape[0])]

    def element(self, term, scope):
        return self.chances[term.value][tuple(self.value(arg, scope) for arg in term.args)]

    def value(self, term, scope):
        return np.asarray(evaluate(term, scope)).item()


def combine(function, parts):
    result = defaultdict(float)
    for outcome in product(*(part.items() for part in parts)):
        values, chances = zip(*outcome, strict=True)
        result[function(*values)] += math.prod(chances)
    return result
