"""The CPU's vector code for a tile of rows: a sweep along the sequence, and a sweep back.

`alpha[state]` is the log-weight of the prefixes that end in a state, less the largest. A step is a
matrix product of exp(alpha), whose results are the `sums`. Underflow costs a sum at most 1e-300,
so one that is below `floor` is found again from the logarithms, and stored as 0 to say so.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum
from functools import reduce
from math import inf, nan
from operator import add
from typing import NamedTuple

from llvmlite import ir

from kcompile_runtime.automata.chain import BLOCK
from kcompile_runtime.circuit.cpu.llvm import DOUBLE, INT32, INT64, Cell, Value, VectorCode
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


class _Position(Rows):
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
        with code.loop(arguments.first_tile, arguments.tiles, arguments.threads) as self.tile:
            self.lane, gathered = self.tile * LANES, self.buffer(Buffer.GATHERED)
            with code.loop(0, LANES) as lane:
                length = _integer(arguments.lengths, self.row(lane))
                (gathered.address + lane * 8).store(length.cast("sitofp", DOUBLE))
            self.lengths = gathered(0)
            self.sweep(_integer(arguments.lengths, self.row(0)))

    def row(self, lane: Value | int) -> Value:
        """Lanes past the last row repeat it."""
        rank = self.code.minimum(self.lane + lane, self.arguments.rows - 1)
        return _integer(self.arguments.order, rank)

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
        return _integer(self.arguments.ranges, start), _integer(self.arguments.ranges, start + 1)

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
        code, rows, classes = self.code, _Position(self, at), self.arguments.classes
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
            label = _integer(arguments.labels, state)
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
            label = _integer(self.arguments.target, _Position(self, at).row(lane))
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


class BackwardSweep(TileSweep):
    """Carries each state's posterior probability back, times the row's upstream gradient."""

    def sweep(self, longest: Value) -> None:
        code, arguments = self.code, self.arguments
        numbers = Value(code.builder, ir.Constant(code.reals, list(map(float, range(LANES)))))
        # Lanes past the last row repeat it, and must not count again.
        self.is_row = numbers + self.as_real(self.lane) < self.as_real(arguments.rows)
        upstream = self.copy_by_row(outwards=False)
        self.filled = Cell(code.integer(0))
        for run in range(2):
            with code.loop(0, arguments.width) as state:
                self.buffer(Buffer.POSTERIOR, run).set(state, 0.0)
        with code.loop(0, longest) as done:
            at: Value = longest - (done + 1)
            by_class = self._start_position(at, upstream(1))
            with code.loop(0, arguments.runs) as run:
                self._enter_rows(run, at, upstream(run))
                posterior = self.buffer(Buffer.POSTERIOR, run)
                with code.loop(0, arguments.states) as state:
                    by_class.add(_integer(arguments.labels, state), posterior(state))
                with code.when(at > 0):
                    self._step_back(run, at)
                with code.when(at == 0), code.loop(0, arguments.states) as state:
                    self._count(arguments.flows, arguments.width, state, posterior(state))
                with code.when((self.filled.get() == CHUNK) | (at == 0)):
                    self._add_products()
            rows, staged = _Position(self, at), self.buffer(Buffer.STAGED).address
            is_active = self.as_real(at) < self.lengths
            with code.loop(0, arguments.classes) as index:
                rows.write(staged, index, code.where(is_active, by_class(index), 0.0))
            rows.scatter(staged, arguments.gradient)

    def _start_position(self, at: Value, upstream: Value) -> Vectors:
        """The classes' gradients, which start from that of the normaliser if there is one."""
        code, classes = self.code, self.arguments.classes
        by_class, gaps = self.buffer(Buffer.BY_CLASS), self.buffer(Buffer.GAPS)
        with code.loop(0, classes) as index:
            by_class.set(index, 0.0)
        with code.when((self.arguments.runs == 1) & self.any(~(upstream == 0.0))):
            self.read_gaps(at)
            with code.loop(0, classes) as index:
                by_class.set(index, code.exp(gaps(index)))
            scale = upstream / self.folded(classes, by_class)
            with code.loop(0, classes) as index:
                by_class.set(index, by_class(index) * scale)
        return by_class

    def _enter_rows(self, run: Value, at: Value, upstream: Value) -> None:
        """Start the rows whose last position this is."""
        code, arguments = self.code, self.arguments
        is_last, alpha = self.as_real(at + 1) == self.lengths, self.stored(run, at)[0]
        with code.when(self.any(is_last), likely=False):
            mass = self.folded(arguments.states, lambda state: code.exp(alpha(state)))
            scale = code.where(is_last & (mass > 0.0), upstream / mass, 0.0)
            with code.loop(0, arguments.states) as state:
                share = code.exp(alpha(state)) * scale
                self.buffer(Buffer.POSTERIOR, run).add(state, share)
                self._count(arguments.flows, arguments.width + 1, state, share)

    def _step_back(self, run: Value, at: Value) -> None:
        code, arguments, slot = self.code, self.arguments, self.filled.get()
        before, sums = self.stored(run, at - 1)[0], self.stored(run, at)[1]
        posterior, from_logs = self.buffer(Buffer.POSTERIOR, run), self.buffer(Buffer.GATHERED)
        sources, ratios = self.buffer(Buffer.SOURCES, slot), self.buffer(Buffer.RATIOS, slot)
        with code.loop(0, arguments.states) as state:
            sources.set(state, code.exp(before(state)))
            from_logs.set(state, 0.0)
        with code.loop(0, arguments.states) as state:
            is_small = sums(state) == 0.0
            ratios.set(state, code.where(is_small, 0.0, posterior(state) / sums(state)))
            is_needed = is_small & (abs(posterior(state)) > 0.0)
            with code.when(self.any(is_needed), likely=False):
                term, top = self.incoming(before, state)
                mass = self.folded(self.span(state), lambda at: code.exp(term(at) - top))
                scale = code.where(is_needed, posterior(state) / mass, 0.0)
                with code.loop(*self.span(state)) as source:
                    share = code.exp(term(source) - top) * scale
                    from_logs.add(source, share)
                    self._count(arguments.flows, source, state, share)
        with code.loop(0, arguments.width, BLOCK) as block:

            def terms(state: Value) -> Iterator[Value]:
                arcs = (self.arc(arguments.weights, block + k, state) for k in range(BLOCK))
                return (ratios(state) * arc for arc in arcs)

            for k, total in enumerate(self.block_products(self.span(block, True), terms)):
                posterior.set(block + k, sources(block + k) * total + from_logs(block + k))
        self.filled.set(slot + 1)

    def _add_products(self) -> None:
        """Add sources times ratios, over the lanes and the steps since the last call."""
        code, arguments = self.code, self.arguments
        steps = code.integer(0), self.filled.get()
        self.filled.set(steps[0])
        products = self.cell(arguments.flows, arguments.width + 2, steps[0])
        with (
            code.when(arguments.flows > 0),
            code.loop(0, arguments.width, BLOCK) as block,
            code.loop(*self.span(block)) as source,
        ):

            def terms(slot: Value) -> Iterator[Value]:
                ratios, sources = (
                    self.buffer(Buffer.RATIOS, slot),
                    self.buffer(Buffer.SOURCES, slot),
                )
                return (sources(source) * ratios(block + k) for k in range(BLOCK))

            for k, total in enumerate(self.block_products(steps, terms)):
                self._count(products, source, block + k, total)

    def _count(self, matrix: Value, source: Value, state: Value, shares: Value) -> None:
        """Add the rows' shares to one arc, if the arcs' gradient is wanted."""

        def halved(vector: Value, size: int) -> Value:
            low, high = (list(range(start, start + size)) for start in (0, size))
            return vector.shuffle(vector, low) + vector.shuffle(vector, high)

        code, address = self.code, self.cell(matrix, source, state)
        with code.when(self.arguments.flows > 0):
            sizes = [LANES >> shift for shift in range(1, LANES.bit_length())]
            single = reduce(halved, sizes, code.where(self.is_row, shares, 0.0))
            total = single.wrap(code.builder.extract_element(single.raw, INT32(0)))
            address.store(address.load(DOUBLE) + total)


def _integer(array: Value, index: Value | int) -> Value:
    return (array + index * 8).load(INT64)
