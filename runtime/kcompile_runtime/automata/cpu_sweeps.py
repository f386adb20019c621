"""The CPU's vector code for a tile of rows: the sweep along the sequence.

`alpha[state]` is the log-weight of the prefixes that end in a state, less the largest. A step is a
matrix product of exp(alpha), whose results are the `sums`. Underflow costs a sum at most 1e-300,
so one that is below `floor` is found again from the logarithms, and stored as 0 to say so.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from math import inf, nan
from operator import add
from typing import Any, NamedTuple

from llvmlite import ir

from kcompile_runtime.automata.chain import BLOCK
from kcompile_runtime.circuit.cpu.llvm import DOUBLE, INT64, Cell, Value, VectorCode
from kcompile_runtime.circuit.cpu.rows import Rows

LANES = 8
CHUNK = 24
"""The steps whose shares of the arcs' gradient are added up together."""
_VECTOR = 8 * LANES
Ends = tuple[Value, Value]


class SweepArguments(NamedTuple):
    """Numbers, and the addresses of arrays, which are 0 where there is none."""

    first_tile: Value
    tiles: Value
    threads: Value
    rows: Value
    positions: Value
    classes: Value
    states: Value
    width: Value
    runs: Value
    """2 with a target: the second run keeps to it. With 1, the scores are normalised."""
    scores: Value
    target: Value
    gradient: Value
    floor: Value
    order: Value
    """The rows, longest first."""
    lengths: Value
    labels: Value
    ranges: Value
    logs: Value
    weights: Value
    trellis: Value
    scratch: Value
    by_row: Value
    """[2, rows]: the totals, or on the way back their upstream gradients."""
    flows: Value
    """Two matrices of arcs. Their gradient is the first, plus the second times `weights`."""


class Buffer(IntEnum):
    """The parts of the scratch memory. Each has a vector for each state or class."""

    STAGED = 0
    GAPS = 1
    BY_CLASS = 2
    GATHERED = 3
    BY_ROW = 4
    EXPS = 5  # One for each run, as the next.
    POSTERIOR = 7
    SOURCES = 9  # CHUNK of them, as the next.
    RATIOS = SOURCES + CHUNK
    END = RATIOS + CHUNK


@dataclass(frozen=True)
class Vectors:
    code: VectorCode
    address: Value

    def __call__(self, index: Value | int) -> Value:
        return (self.address + index * _VECTOR).load(self.code.reals)

    def set(self, index: Value | int, vector: Value | float) -> None:
        (self.address + index * _VECTOR).store(self.code.real(vector))

    def add(self, index: Value | int, vector: Value) -> None:
        self.set(index, self(index) + vector)


class TilePosition(Rows):
    """The scores at one position, of the rows that `order` gives to a tile."""

    def __init__(self, sweep: TileSweep, at: Value) -> None:
        arguments = sweep.arguments
        shape = arguments.rows, arguments.classes, sweep.code.integer(1)
        super().__init__(sweep.code, sweep.itemsize, sweep.lane, *shape)
        self._sweep, self._at = sweep, at

    def row(self, lane: Value | int) -> Value:
        row: Value = self._sweep.row(lane) * self._sweep.arguments.positions + self._at
        return row


class TileSweep:
    """What both directions share. `write` generates the loop over the tiles."""

    def __init__(self, builder: ir.IRBuilder, itemsize: int, arguments: SweepArguments) -> None:
        self.code = VectorCode(builder, LANES, precise=True)
        self.itemsize = itemsize
        self.arguments = arguments._replace(scratch=(arguments.scratch + _VECTOR - 1) & -_VECTOR)

    def write(self) -> None:
        code, arguments = self.code, self.arguments
        stride: Any = arguments.threads
        with code.loop(arguments.first_tile, arguments.tiles, stride) as self.tile:
            self.lane, gathered = self.tile * LANES, self.buffer(Buffer.GATHERED)
            with code.loop(0, LANES) as lane:
                length = integer_at(arguments.lengths, self.row(lane))
                (gathered.address + lane * 8).store(length.cast("sitofp", DOUBLE))
            self.lengths = gathered(0)
            self.sweep(integer_at(arguments.lengths, self.row(0)))

    def row(self, lane: Value | int) -> Value:
        """Lanes past the last row repeat it."""
        rank = self.code.minimum(self.lane + lane, self.arguments.rows - 1)
        return integer_at(self.arguments.order, rank)

    def copy_by_row(self, outwards: bool) -> Vectors:
        """Copy between `by_row` and the tile's two vectors of it."""
        vectors, arguments = self.buffer(Buffer.BY_ROW), self.arguments
        with self.code.loop(0, 2) as part, self.code.loop(0, LANES) as lane:
            inner = vectors.address + part * _VECTOR + lane * 8
            outer = arguments.by_row + (part * arguments.rows + self.row(lane)) * 8
            source, destination = (inner, outer) if outwards else (outer, inner)
            destination.store(source.load(DOUBLE))
        return vectors

    def sweep(self, longest: Value) -> None:
        raise NotImplementedError

    def buffer(self, part: Buffer, index: Value | int = 0) -> Vectors:
        arguments = self.arguments
        size = self.code.maximum(arguments.width, arguments.classes) * _VECTOR
        return Vectors(self.code, arguments.scratch + size * (index + int(part)))

    def stored(self, run: Value, at: Value, parts: int = 2) -> list[Vectors]:
        """A position's `alpha` in the trellis, and its `sums`."""
        arguments = self.arguments
        step = ((self.tile * arguments.positions + at) * arguments.runs + run) * parts
        size = arguments.width * _VECTOR
        return [Vectors(self.code, arguments.trellis + (step + k) * size) for k in range(parts)]

    def cell(self, matrix: Value, source: Value, state: Value) -> Value:
        address: Value = matrix + (source * self.arguments.width + state) * 8
        return address

    def arc(self, matrix: Value, source: Value, state: Value) -> Value:
        return self.code.splat(self.cell(matrix, source, state).load(DOUBLE))

    def span(self, state: Value, successors: bool = False) -> Ends:
        start = state / BLOCK * 4 + 2 * successors
        return integer_at(self.arguments.ranges, start), integer_at(
            self.arguments.ranges, start + 1
        )

    def as_real(self, integer: Value) -> Value:
        return self.code.splat(integer.cast("sitofp", DOUBLE))

    def any(self, condition: Value) -> Value:
        return self.code.bits(condition) > 0

    def folded(
        self,
        span: Ends | Value,
        term: Callable[[Value], Value],
        combine: Callable[[Value, Value], Value] = add,
        start: float = 0.0,
    ) -> Value:
        total = Cell(self.code.real(start))
        with self.code.loop(*(span if isinstance(span, tuple) else (0, span))) as index:
            total.set(combine(term(index), total.get()))
        return total.get()

    def read_gaps(self, at: Value) -> Value:
        """Fill GAPS with each score less the largest. Gives NaN in a lane that has one, else 0."""
        code, rows, classes = self.code, TilePosition(self, at), self.arguments.classes
        staged, gaps = self.buffer(Buffer.STAGED).address, self.buffer(Buffer.GAPS)
        rows.gather(self.arguments.scores, staged)
        top = self.folded(classes, lambda index: rows.read(staged, index), code.maximum, -inf)
        poison = Cell(code.real(0.0))
        with code.loop(0, classes) as index:
            score = rows.read(staged, index)
            gaps.set(index, code.where(score < top, score - top, 0.0))
            poison.set(code.where(score == score, poison.get(), nan))
        return poison.get()

    def block_products(
        self, span: Ends, term: Callable[[Value], Iterator[Value]], maximise: bool = False
    ) -> list[Value]:
        """For each state of a block, the sum or the largest of its terms."""
        totals = [Cell(self.code.real(-inf if maximise else 0.0)) for _ in range(BLOCK)]
        with self.code.loop(*span) as index:
            for total, value in zip(totals, term(index), strict=True):
                total.set((self.code.maximum if maximise else add)(value, total.get()))
        return [total.get() for total in totals]

    def incoming(self, alpha: Vectors, state: Value) -> tuple[Callable[[Value], Value], Value]:
        """The log-weight with which each source reaches a state, and the largest."""

        def term(source: Value) -> Value:
            return alpha(source) + self.arc(self.arguments.logs, source, state)

        return term, self.folded(self.span(state), term, self.code.maximum, -inf)


class ForwardSweep(TileSweep):
    """Fills the trellis and the totals. To `maximise` is Viterbi's algorithm."""

    def __init__(
        self, builder: ir.IRBuilder, itemsize: int, arguments: SweepArguments, maximise: bool
    ) -> None:
        super().__init__(builder, itemsize, arguments)
        self.maximise, self.parts = maximise, 1 if maximise else 2

    def sweep(self, longest: Value) -> None:
        code, arguments = self.code, self.arguments
        totals = self.buffer(Buffer.BY_ROW)
        for part in range(2):
            totals.set(part, 0.0)
        with code.loop(0, longest) as at:
            is_active = self.as_real(at) < self.lengths
            totals.add(0, code.where(is_active, self.read_gaps(at), 0.0))
            with code.loop(0, arguments.runs) as run:
                totals.add(run, code.where(is_active, self._step(run, at, is_active), 0.0))
            if not self.maximise:
                with code.when(arguments.runs == 1):
                    gaps = self.buffer(Buffer.GAPS)
                    mass = self.folded(arguments.classes, lambda index: code.exp(gaps(index)))
                    totals.add(1, code.where(is_active, code.log(mass), 0.0))
        self.copy_by_row(outwards=True)

    def _step(self, run: Value, at: Value, is_active: Value) -> Value:
        """Find one position's `alpha`, and give what was taken off it."""
        code, arguments = self.code, self.arguments
        alpha, gaps = self.stored(run, at, self.parts)[0], self.buffer(Buffer.GAPS)
        is_last, wanted = self.as_real(at + 1) == self.lengths, self._wanted(run, at)
        with code.loop(0, arguments.states) as state:
            label = integer_at(arguments.labels, state)
            fits = is_active & ((wanted < 0.0) | (wanted == self.as_real(label)))
            ending = code.where(is_last, self.arc(arguments.logs, arguments.width + 1, state), 0.0)
            alpha.set(state, code.where(fits, gaps(label) + ending, -inf))
        with code.when(at == 0), code.loop(0, arguments.states) as state:
            alpha.add(state, self.arc(arguments.logs, arguments.width, state))
        with code.when(at > 0):
            (self._add_best_arcs if self.maximise else self._add_arcs)(run, at)
        top = self.folded(arguments.states, alpha, code.maximum, -inf)
        shift, exps = code.where(top > -inf, top, 0.0), self.buffer(Buffer.EXPS, run)

        def normalise(state: Value) -> Value:
            alpha.add(state, -shift)
            if not self.maximise:
                exps.set(state, code.exp(alpha(state)))
            return exps(state)

        mass = self.folded(arguments.states, normalise)
        return top if self.maximise else top + code.log(code.where(is_last, mass, 1.0))

    def _wanted(self, run: Value, at: Value) -> Value:
        """The class that each lane must take, or -1."""
        code, gathered = self.code, self.buffer(Buffer.GATHERED)
        gathered.set(0, -1.0)
        with code.when(run > 0), code.loop(0, LANES) as lane:
            label = integer_at(self.arguments.target, TilePosition(self, at).row(lane))
            (gathered.address + lane * 8).store(label.cast("sitofp", DOUBLE))
        return gathered(0)

    def _add_best_arcs(self, run: Value, at: Value) -> None:
        (before,), (alpha,) = self.stored(run, at - 1, 1), self.stored(run, at, 1)
        with self.code.loop(0, self.arguments.width, BLOCK) as block:

            def terms(source: Value) -> Iterator[Value]:
                arcs = (self.arc(self.arguments.logs, source, block + k) for k in range(BLOCK))
                return (before(source) + arc for arc in arcs)

            for k, best in enumerate(self.block_products(self.span(block), terms, maximise=True)):
                alpha.add(block + k, best)

    def _add_arcs(self, run: Value, at: Value) -> None:
        code, arguments = self.code, self.arguments
        (alpha, sums), exps = self.stored(run, at), self.buffer(Buffer.EXPS, run)
        with code.loop(0, arguments.width, BLOCK) as block:

            def terms(source: Value) -> Iterator[Value]:
                arcs = (self.arc(arguments.weights, source, block + k) for k in range(BLOCK))
                return (exps(source) * arc for arc in arcs)

            for k, total in enumerate(self.block_products(self.span(block), terms)):
                sums.set(block + k, total)
        floor = code.splat(arguments.floor)
        with code.loop(0, arguments.states) as state:
            is_small, own = sums(state) < floor, alpha(state)
            alpha.set(state, code.where(is_small, -inf, own + code.log(sums(state))))
            sums.set(state, code.where(is_small, 0.0, sums(state)))
            with code.when(self.any(is_small & (own > -inf)), likely=False):
                term, top = self.incoming(self.stored(run, at - 1)[0], state)
                with code.when(self.any(is_small & (top > -inf))):
                    mass = self.folded(self.span(state), lambda at: code.exp(term(at) - top))
                    alpha.set(state, code.where(is_small, own + top + code.log(mass), alpha(state)))


def integer_at(array: Value, index: Value | int) -> Value:
    return (array + index * 8).load(INT64)
