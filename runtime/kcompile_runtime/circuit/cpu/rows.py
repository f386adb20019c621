"""Moving a tile between a row-major tensor and a vector for each column."""

from __future__ import annotations

from collections.abc import Callable

from llvmlite import ir

from kcompile_runtime.circuit.cpu.llvm import DOUBLE, FLOAT, Value, VectorCode

_REGISTER_BYTES = 32


class Rows:
    """The rows of one tile. Lanes beyond the tensor's end repeat its last row."""

    def __init__(
        self, code: VectorCode, itemsize: int, first_row: Value, rows: Value, columns: Value
    ) -> None:
        self.code = code
        self.itemsize = itemsize
        self.item = FLOAT if itemsize == 4 else DOUBLE
        self.first_row, self.rows, self.columns = first_row, rows, columns
        self.column_bytes = code.lanes * itemsize

    def row(self, lane: Value | int) -> Value:
        row: Value = self.code.minimum(self.first_row + lane, self.rows - 1)
        return row

    def read(self, buffer: Value, column: Value) -> Value:
        stored = (buffer + column * self.column_bytes).load(
            ir.VectorType(self.item, self.code.lanes)
        )
        return stored.cast("fpext", self.code.reals)

    def write(self, buffer: Value, column: Value, real: Value) -> None:
        narrowed = real.cast("fptrunc", ir.VectorType(self.item, self.code.lanes))
        (buffer + column * self.column_bytes).store(narrowed)

    def prefetch(self, tensor: Value, column: Value) -> None:
        """One column's share of the next tile's memory, whose transposition would wait for it."""
        start = (self.first_row + self.code.lanes) * self.columns * self.itemsize
        (tensor + start + column * self.column_bytes).prefetch()

    def gather(self, tensor: Value, buffer: Value) -> None:
        self._transpose(tensor, buffer, _move)

    def scatter(self, buffer: Value, tensor: Value) -> None:
        self._transpose(tensor, buffer, lambda outer, inner, kind: _move(inner, outer, kind))

    def _transpose(
        self,
        tensor: Value,
        buffer: Value,
        move: Callable[[list[Value], list[Value], ir.VectorType], None],
    ) -> None:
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
