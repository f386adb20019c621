"""Compiled rules as an SVG picture."""

from __future__ import annotations

from unicodedata import east_asian_width
from xml.etree.ElementTree import Element, SubElement, tostring

from kcompile.drawing.outline import Captions, DrawnBox, Outline, Style
from kcompile.drawing.placement import Point, lay_out
from kcompile.summary import summarize, summary_lines
from kcompile_runtime.errors import printable
from kcompile_runtime.ir.compiled import Compiled

_FONT_SIZE, _LETTER_WIDTH, _LINE_HEIGHT = 12, 7.3, 16
_PADDING, _MARGIN = 6, 20
_LONGEST_IN_BOX, _LONGEST_IN_CAPTION = 44, 120
_COLORS = {
    Style.ALL: ("#e3eefa", "#2a62a0"),
    Style.ONE: ("#fdf0d9", "#9a5b00"),
    Style.FOLDED: ("#f4f4f4", "#666666"),
}
_KEY = (
    "Read from the top: a box holds when all of, or exactly one of, its lines and lower boxes do."
)


def draw(compiled: Compiled, title: str, most_boxes: int) -> tuple[bytes, bool]:
    """The picture, and whether it shows every gate. Split rules' circuits share the boxes."""
    font = {"font-family": "DejaVu Sans Mono, Menlo, Consolas, monospace"}
    svg = Element(
        "svg", {"xmlns": "http://www.w3.org/2000/svg", "font-size": f"{_FONT_SIZE}"} | font
    )
    svg.set("xml:space", "preserve")
    _add(svg, "rect", width="100%", height="100%", fill="white")
    names, share = Captions(compiled), max(1, most_boxes // len(compiled.circuits))
    boxes = [box for circuit in compiled.circuits for box in Outline(circuit, names, share).boxes]
    whole = all(box.style is not Style.FOLDED for box in boxes)

    caption = [title, *map(str.strip, summary_lines(compiled, summarize(compiled))), _KEY]
    if not whole:
        caption.append("Dashed boxes stand for parts that are not shown, which may overlap.")
    for row, line in enumerate(caption):
        text = _add_text(svg, line, _MARGIN, _MARGIN + row * _LINE_HEIGHT, _LONGEST_IN_CAPTION)
        text.set(*(("fill", "#444444") if row else ("font-weight", "bold")))
    caption_width = max(_width(_fitted(line, _LONGEST_IN_CAPTION)) for line in caption)

    index = {box: at for at, box in enumerate(boxes)}
    edges = [(index[box], index[child]) for box in boxes for child in box.children]
    layout = lay_out([_size(box) for box in boxes], edges)
    width = max(layout.width, caption_width) + 2 * _MARGIN
    top = 2 * _MARGIN + len(caption) * _LINE_HEIGHT
    graph = _add(svg, "g", transform=f"translate({(width - layout.width) / 2:.1f} {top})")
    for route in layout.routes:
        _add(graph, "path", d=_curve(route), fill="none", stroke="#8a8a8a")
    for box, corner in zip(boxes, layout.corners, strict=True):
        _add_box(graph, box, *corner)

    size = f"{width:.0f}", f"{top + layout.height + _MARGIN:.0f}"
    svg.attrib |= {"width": size[0], "height": size[1], "viewBox": f"0 0 {' '.join(size)}"}
    return tostring(svg, encoding="utf-8", xml_declaration=True), whole


def _add_box(parent: Element, box: DrawnBox, x: float, y: float) -> None:
    (fill, ink), (width, height) = _COLORS[box.style], _size(box)
    group = _add(parent, "g")
    frame = _add(group, "rect", x=x, y=y, width=width, height=height, rx=5, fill=fill, stroke=ink)
    if box.style is Style.FOLDED:
        frame.set("stroke-dasharray", "4 3")
    for row, line in enumerate([box.style, *box.lines]):
        text = _add_text(group, line, x + _PADDING, y + _PADDING + row * _LINE_HEIGHT)
        if not row:
            text.attrib |= {"fill": ink, "font-weight": "bold"}


def _add_text(
    parent: Element, line: str, left: float, top: float, longest: int = _LONGEST_IN_BOX
) -> Element:
    text = _add(parent, "text", x=left, y=top + _FONT_SIZE)
    text.text = _fitted(line, longest)
    if len(line) > longest:
        # Viewers show a title when the pointer rests on the text.
        _add(text, "title").text = _fitted(line, len(line))
    return text


def _add(parent: Element, tag: str, **attributes: str | float) -> Element:
    written = {
        key: value if isinstance(value, str) else f"{value:.1f}"
        for key, value in attributes.items()
    }
    return SubElement(parent, tag, written)


def _fitted(line: str, longest: int) -> str:
    """Cut in the middle, as an index ends a name. XML cannot hold control characters."""
    if len(line) > longest:
        line = f"{line[: longest // 2 - 1]}…{line[-(longest // 2) :]}"
    return printable(line)


def _width(line: str) -> float:
    return _LETTER_WIDTH * sum(2 if east_asian_width(letter) in "WF" else 1 for letter in line)


def _size(box: DrawnBox) -> Point:
    lines = [_fitted(line, _LONGEST_IN_BOX) for line in (box.style, *box.lines)]
    return max(map(_width, lines)) + 2 * _PADDING, len(lines) * _LINE_HEIGHT + 2 * _PADDING


def _curve(route: list[Point]) -> str:
    """Straight down through each layer, and a curve across each gap."""
    steps = ["M{:.1f} {:.1f}".format(*route[0])]
    for (x, y), (next_x, next_y) in zip(route[1::2], route[2::2], strict=True):
        middle = (y + next_y) / 2
        steps.append(
            f"V{y:.1f}C{x:.1f} {middle:.1f} {next_x:.1f} {middle:.1f} {next_x:.1f} {next_y:.1f}"
        )
    return "".join(steps)
