"""The instances of a quantifier: axes of the grid where they fill it, and a list where not."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from typing import Any, TypeVar

import numpy as np

from kcompile_runtime.direct.lowering.stages import (
    LONGEST_SUM,
    Builder,
    Do,
    Shape,
    Slots,
    Value,
    on_axis,
)
from kcompile_runtime.errors import LimitError, SourceError
from kcompile_runtime.ir.static import MAX_INSTANCES, Scope, bind, bound_codes, evaluate
from kcompile_runtime.ir.symbols import Ints
from kcompile_runtime.ir.terms import Op, Term, walk

MAX_GRID = 2_000_000_000
MAX_FILTERED = 200_000_000
_SMALLEST_MASKED = 1024

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Range:
    """The `scope` inside some binders, under a grid of shape `outer`.

    Either the scope's leading axes are the binders, and `mask` marks the instances that count; or
    the scope is a list, and `parents` has each instance's position in the outer grid.
    """

    scope: Scope
    outer: Shape
    mask: Any = None
    parents: Ints | None = None

    @property
    def axes(self) -> Shape:
        return self.scope.shape[: len(self.scope.shape) - len(self.outer)]

    def counts(self) -> Any:
        """How many instances each outer point has."""
        if self.parents is not None:
            return np.bincount(self.parents, minlength=math.prod(self.outer)).reshape(self.outer)
        if self.mask is None:
            return np.array(math.prod(self.axes))
        shape = np.broadcast_shapes(self.mask.shape, self.axes + (1,) * len(self.outer))
        return np.broadcast_to(self.mask, shape).sum(tuple(range(len(self.axes))))

    def inherit(self, slots: Slots) -> Slots:
        """Slots over the outer grid, as each instance sees them."""
        if self.parents is None:
            return slots
        return slots.map(lambda part: np.broadcast_to(part, self.outer).ravel()[self.parents])

    def reduce(self, builder: Builder, op: Do, value: Value, empty: float = 0) -> Slots:
        """The sum, least or greatest of the instances' values; `empty` where there are none."""
        counts = self.counts()
        if self.parents is None:
            value = _masked(builder, value, self.mask, int(op is Do.MIN))
            result = builder.reduce(op, value, self.axes, len(self.outer))
        elif op is Do.ADD and counts.max() > LONGEST_SUM:
            buckets = min(math.isqrt(counts.max()), math.ceil(counts.mean()))
            target = Slots(0, [np.arange(len(self.parents)) % buckets * counts.size + self.parents])
            sums = builder.scatter(op, value, self.scope.shape, target, (buckets, *self.outer))
            result = builder.reduce(op, sums, (buckets,), len(self.outer))
        else:
            target = Slots(0, [self.parents])
            result = builder.scatter(op, value, self.scope.shape, target, self.outer)
        filled = counts > 0
        if filled.all():
            return result
        index = np.where(filled, result.index(), builder.constant(empty).offset)
        return Slots(0, [index], result.level, result.learned)

    def fold(
        self, builder: Builder, join: Callable[[Value, Value], Value], value: Value, neutral: int
    ) -> Slots:
        """Join the instances' truths by an associative operation, in a balanced tree."""
        axes, mask, spread = self.padded()
        if self.parents is not None:
            value = builder.store(value).map(spread)
        slots = builder.store(_masked(builder, value, mask, neutral))
        return halve(
            slots, axes, len(self.outer), Slots.map, lambda *halves: builder.store(join(*halves))
        )

    def padded(self) -> tuple[Shape, Any, Callable[[Any], Any]]:
        """The instances as axes and a mask, and what moves an array over the scope onto them."""
        if self.parents is None:
            return self.axes, self.mask, lambda array: array
        counts = self.counts()
        check_size(float(counts.max()) * counts.size, MAX_INSTANCES)
        steps = on_axis(np.arange(counts.max()), len(self.outer))
        mask = steps < counts
        starts = counts.cumsum().reshape(self.outer) - counts
        chosen = np.argsort(self.parents, kind="stable")[np.where(mask, starts + steps, 0)]

        def spread(array: Any) -> Any:
            varies = array.shape[-1] > 1
            return array[..., chosen if varies else np.zeros((1,) * chosen.ndim, np.int64)]

        return (len(steps),), None if mask.all() else mask, spread


def ranges(binders: Sequence[Term], scope: Scope, masks: bool) -> Iterator[Range]:
    """The ways to lay out the instances, best first.

    A mask is cheaper than a long list, but the body must then make sense on masked instances too.
    """
    inner = _as_axes([binder for binder in binders if binder.op is not Op.WHERE], scope)
    conditions = [binder.args[0] for binder in binders if binder.op is Op.WHERE]
    if inner and conditions:
        check_size(math.prod(inner.shape), MAX_FILTERED)
    mask = _mask(conditions, inner) if inner else None
    if inner is None or mask is None:
        inner, parents = bind(binders, scope)
        yield Range(inner, scope.shape, parents=parents)
    elif mask.all():
        yield Range(inner, scope.shape)
    else:
        if masks and math.prod(inner.shape) >= _SMALLEST_MASKED and mask.mean() >= 0.5:
            yield Range(inner, scope.shape, mask)
        check_size(mask.mean() * math.prod(inner.shape), MAX_INSTANCES)
        kept = np.flatnonzero(inner.spread(mask))
        codes = {
            name: np.broadcast_to(code, inner.shape).flat[kept]
            for name, code in inner.codes.items()
        }
        listed = replace(inner, codes=codes, shape=(len(kept),))
        yield Range(listed, scope.shape, parents=kept % math.prod(scope.shape))


def halve(
    item: Item,
    axes: Shape,
    depth: int,
    select: Callable[[Item, Callable[[Any], Any]], Item],
    join: Callable[[Item, Item], Item],
) -> Item:
    """Join an item's halves until none of these `axes`, with `depth` axes behind them, is left."""
    for at, length in enumerate(axes):
        behind = depth + len(axes) - at - 1
        odd = []
        while length > 1:
            half = length // 2
            if length % 2:
                odd.append(select(item, _along(behind, slice(length - 1, length))))
            low, high = _along(behind, slice(half)), _along(behind, slice(half, 2 * half))
            item, length = join(select(item, low), select(item, high)), half
        item = select(reduce(join, odd, item), _along(behind, 0))
    return item


def pairs(left: Ints, right: Ints, same: bool) -> tuple[Ints, Ints]:
    """The positions that agree in two ascending arrays; each pair once if they are the `same`."""
    starts = np.arange(1, len(left) + 1) if same else np.searchsorted(right, left)
    counts = np.searchsorted(right, left, side="right") - starts
    check_size(counts.sum(), MAX_INSTANCES)
    first = np.repeat(np.arange(len(left)), counts)
    return first, np.arange(len(first)) + (starts - counts.cumsum() + counts)[first]


def check_size(instances: float, limit: int) -> None:
    if instances > limit:
        raise LimitError(f"this takes {instances:,.0f} terms, and the limit is {limit:,}")


def _along(depth: int, index: slice | int) -> Callable[[Any], Any]:
    def select(array: Any) -> Any:
        if array.ndim <= depth or (isinstance(index, slice) and array.shape[-depth - 1] == 1):
            return array
        return array[(..., index, *[slice(None)] * depth)]

    return select


def _masked(builder: Builder, value: Value, mask: Any, neutral: int) -> Value:
    if mask is None:
        return value
    kept = builder.apply(Do.MULTIPLY, value, builder.constant(mask))
    return builder.apply(Do.ADD, kept, builder.constant(~mask)) if neutral else kept


def _as_axes(binders: Sequence[Term], scope: Scope) -> Scope | None:
    """The scope with an axis for each binder, unless a range needs `bind` to check or expand it."""
    program, lengths, lows = scope.program, [], []
    for binder in binders:
        if binder.op is Op.FOR_RANGE:
            if any(term.op is Op.BOUND for term in walk(binder.args)):
                return None
            ends = [evaluate(end, Scope(program, {}, (), scope.sizes)) for end in binder.args]
            if any(end % 1 or abs(end) > MAX_GRID for end in ends):
                return None
            low, high = map(int, ends)
            lengths.append(max(high - low + 1, 0))
        elif binder.op is Op.FOR_DOMAIN:
            low = 0
            lengths.append(scope.size(program.domains[binder.value[1]]))
        else:
            low = 0
            lengths.append(program.facts[binder.value[1]].size)
        lows.append(low)
    shape = (*lengths, *scope.shape)
    check_size(math.prod(shape), MAX_GRID)
    # The fused loop lists the points of all axes but one.
    longest = max((1, *shape))
    check_size(max(longest, math.prod(shape) // longest), MAX_INSTANCES)
    codes = dict(scope.codes)
    for at, (binder, low) in enumerate(zip(binders, lows, strict=True)):
        steps = on_axis(np.arange(lengths[at]), len(shape) - at - 1)
        in_range = binder.op is Op.FOR_RANGE
        codes |= {binder.value: steps + low} if in_range else bound_codes(binder, steps, program)
    return replace(scope, codes=codes, shape=shape)


def _mask(conditions: Sequence[Term], scope: Scope) -> Any:
    """Where the conditions hold, or None if one makes sense only where an earlier one holds."""
    try:
        holds = (np.asarray(evaluate(condition, scope), bool) for condition in conditions)
        return reduce(np.logical_and, holds, np.array(True))
    except SourceError:
        return None
