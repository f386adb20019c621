"""Moving a tile between a tensor and a vector for each column."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from kcompile_runtime.circuit.cpu.llvm import DOUBLE, FLOAT, Cell, Value, VectorCode

_REGISTER_BYTES = 32
_TILES_AHEAD = 4

Move = Callable[[list[Value], list[Value], ir.VectorType], None]
"""Copies between addresses in a tensor and in a buffer, in one direction or the other."""


class Rows:
    """The rows of one tile. Lanes beyond the tensor's end repeat its last row.

    A tensor is [rows / span, columns, span]: row-major if the span is 1, and else in *planes*,
    where a column's rows are neighbours already.
    """

    def __init__(
        self,
        code: VectorCode,
        itemsize: int,
        first_row: Value,
        rows: Value,
        columns: Value,
        span: Value,
    ) -> None:
        self.code = code
        self.itemsize = itemsize
        self.item = FLOAT if itemsize == 4 else DOUBLE
        self.first_row, self.rows, self.columns = first_row, rows, columns
        self.column_bytes, self.span = code.lanes * itemsize, span
        self._vector = ir.VectorType(self.item, code.lanes)
        self._start, self._plane_bytes = self._offset(first_row), span * itemsize
        by_rows = span == 1
        next_tile = code.where(by_rows, columns, _TILES_AHEAD) * self.column_bytes
        self._ahead = self._start + next_tile
        self._ahead_step = code.where(by_rows, self.column_bytes, self._plane_bytes)

    def row(self, lane: Value | int) -> Value:
        row: Value = self.code.minimum(self.first_row + lane, self.rows - 1)
        return row

    def read(self, buffer: Value, column: Value) -> Value:
        stored = (buffer + column * self.column_bytes).load(self._vector)
        return stored.cast("fpext", self.code.reals)

    def write(self, buffer: Value, column: Value, real: Value) -> None:
        narrowed = real.cast("fptrunc", self._vector)
        (buffer + column * self.column_bytes).store(narrowed)

    def read_plane(self, tensor: Value, plane: Value) -> Value:
        """The tile's entries in a tensor of [planes, rows]."""
        code, start = self.code, tensor + plane * self.rows * self.itemsize
        entries = Cell(Value(code.builder, self._vector(ir.Undefined)))
        is_whole = self.rows >= self.first_row + code.lanes
        with code.when(is_whole):
            entries.set((start + self.first_row * self.itemsize).load(self._vector))
        with code.when(~is_whole), code.loop(0, code.lanes) as lane:
            entry = (start + self.row(lane) * self.itemsize).load(self.item)
            entries.set(
                entry.wrap(code.builder.insert_element(entries.get().raw, entry.raw, lane.raw))
            )
        return entries.get().cast("fpext", code.reals)

    def prefetch(self, tensor: Value, column: Value) -> None:
        """One column's share of a later tile's memory, which would have to wait for it."""
        (tensor + self._ahead + column * self._ahead_step).prefetch()

    def gather(self, tensor: Value, buffer: Value) -> None:
        self._copy(tensor, buffer, _move)

    def scatter(self, buffer: Value, tensor: Value) -> None:
        self._copy(tensor, buffer, lambda outer, inner, kind: _move(inner, outer, kind))

    def _offset(self, row: Value) -> Value:
        """The bytes before a row's first column."""
        offset: Value = (row + row / self.span * self.span * (self.columns - 1)) * self.itemsize
        return offset

    def _copy(self, tensor: Value, buffer: Value, move: Move) -> None:
        code, size = self.code, self.itemsize
        with code.when(self.span == 1):
            self._transpose(tensor, buffer, move)
        is_whole = (self.first_row / self.span + 1) * self.span >= self.first_row + code.lanes
        with code.when(is_whole), code.loop(0, self.columns) as column:
            outer = tensor + self._start + column * self._plane_bytes
            move([outer], [buffer + column * self.column_bytes], self._vector)
        with code.when((self.span > 1) & ~is_whole), code.loop(0, code.lanes) as lane:
            row, own = tensor + self._offset(self.row(lane)), buffer + lane * size
            with code.loop(0, self.columns) as column:
                places = [row + column * self._plane_bytes], [own + column * self.column_bytes]
                move(*places, ir.VectorType(self.item, 1))

    def _transpose(self, tensor: Value, buffer: Value, move: Move) -> None:
        code, size = self.code, self.itemsize
        side = min(_REGISTER_BYTES // size, code.lanes)
        whole = self.columns & -side
        with code.loop(0, code.lanes, side) as lane:
            rows = [tensor + self.row(lane + k) * self.columns * size for k in range(side)]
            lanes = buffer + lane * size
            with code.loop(0, whole, side) as column:
                inner = [lanes + (column + k) * self.column_bytes for k in range(side)]
                move([row + column * size for row in rows], inner, ir.VectorType(self.item, side))
            with code.loop(whole, self.columns) as column:
                for k, row in enumerate(rows):
                    place = lanes + column * self.column_bytes + k * size
                    move([row + column * size], [place], ir.VectorType(self.item, 1))


def _move(sources: list[Value], targets: list[Value], kind: ir.VectorType) -> None:
    """Transpose a square block by swapping ever smaller blocks across the diagonal."""
    vectors = [source.load(kind) for source in sources]
    side = len(vectors)
    step = side // 2
    while step:
        low = [side + k - step if k & step else k for k in range(side)]
        high = [side + k if k & step else k + step for k in range(side)]
        for k in range(side):
            if not k & step:
                one, other = vectors[k], vectors[k + step]
                vectors[k], vectors[k + step] = one.shuffle(other, low), one.shuffle(other, high)
        step //= 2
    for target, vector in zip(targets, vectors, strict=True):
        target.store(vector)
