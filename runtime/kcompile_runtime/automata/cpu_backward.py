"""The CPU's vector code for the sweep back along a trellis, which gives the gradients."""

from __future__ import annotations

from collections.abc import Iterator
from functools import reduce
from typing import Any

from llvmlite import ir

from kcompile_runtime.automata.chain import BLOCK
from kcompile_runtime.automata.cpu_sweeps import (
    CHUNK,
    LANES,
    Buffer,
    TilePosition,
    TileSweep,
    Vectors,
    integer_at,
)
from kcompile_runtime.circuit.cpu.llvm import DOUBLE, INT32, Cell, Value


class BackwardSweep(TileSweep):
    """Carries each state's posterior probability back, times the row's upstream gradient."""

    def sweep(self, longest: Value) -> None:
        code, arguments = self.code, self.arguments
        numbers = Value(code.builder, ir.Constant(code.reals, list(map(float, range(LANES)))))
        # Lanes past the last row repeat it, and must not count again.
        self.is_row = numbers + self.as_real(self.lane) < self.as_real(arguments.rows)
        upstream = self.copy_by_row(outwards=False)
        self.filled = Cell(code.integer(0))
        for part in range(2):
            with code.loop(0, arguments.width) as state:
                self.buffer(Buffer.POSTERIOR, part).set(state, 0.0)
        with code.loop(0, longest) as done:
            at: Any = longest - (done + 1)
            by_class = self._start_position(at, upstream(1))
            with code.loop(0, arguments.runs) as run:
                self._enter_rows(run, at, upstream(run))
                posterior = self.buffer(Buffer.POSTERIOR, run)
                with code.loop(0, arguments.states) as state:
                    by_class.add(integer_at(arguments.labels, state), posterior(state))
                with code.when(at > 0):
                    self._step_back(run, at)
                with code.when(at == 0), code.loop(0, arguments.states) as state:
                    self._count(arguments.flows, arguments.width, state, posterior(state))
                with code.when((self.filled.get() == CHUNK) | (at == 0)):
                    self._add_products()
            rows, staged = TilePosition(self, at), self.buffer(Buffer.STAGED).address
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
