"""Finding the variables among a table's columns, by name. Files and data frames share it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from kcompile_runtime.errors import InputError, did_you_mean, listing
from kcompile_runtime.ir.symbols import Variable


def folded(name: str) -> str:
    """A column's name without its case, spaces and underscores."""
    return "".join(name.casefold().replace("_", " ").split())


class Placed(NamedTuple):
    """An element's one column or, if it `is_one_hot`, the column of each of its values."""

    element: str
    places: tuple[int, ...]
    is_one_hot: bool


class Headings:
    """A table's column names. `claims` has the element that each column was found to hold."""

    def __init__(self, names: Iterable[object]) -> None:
        self.names = [str(name) for name in names]
        self.claims: dict[int, str] = {}
        self._exact: dict[str, list[int]] = defaultdict(list)
        self._loose: dict[str, list[int]] = defaultdict(list)
        for at, name in enumerate(self.names):
            self._exact[name].append(at)
            self._loose[folded(name)].append(at)

    def locate(self, variable: Variable, scores: bool = False) -> list[Placed]:
        """Each element's columns, which are none if it is missing. `scores` are never labels."""
        located = [self._place(variable, element, scores) for element in variable.element_names()]
        for element, places, _ in located:
            for place in places:
                if self.claims.setdefault(place, element) != element:
                    cause = f"'{self.names[place]}' could be {self.claims[place]} or {element}"
                    raise InputError(cause, hint="name each column in full")
        return located

    def require(self, located: Iterable[Placed], advice: str | None = None) -> None:
        """Refuse elements that have no column. The `advice` is for when no name is close."""
        if missing := [placed.element for placed in located if not placed.places]:
            unused = [name for at, name in enumerate(self.names) if at not in self.claims]
            hint = did_you_mean(missing[0], unused) or advice
            raise InputError(f"the table has no column for {listing(missing)}", hint=hint)

    def find(self, names: Sequence[str]) -> int | None:
        """The column of the first of these names that has one."""
        for name in names:
            places = self._exact.get(name) or self._loose.get(folded(name))
            if places and len(places) > 1:
                raise InputError(f"{len(places)} columns are named '{name}'")
            if places:
                return places[0]
        return None

    def of_values(self, variable: Variable, element: str) -> list[int | None]:
        """The column of each of a choice's values, as in `size=small`."""
        names, values = spellings(variable, element)[:2], _values(variable)
        return [
            self.find([f"{name}{sign}{value}" for name in names for sign in "=_"])
            for value in values
        ]

    def _place(self, variable: Variable, element: str, scores: bool) -> Placed:
        names = spellings(variable, element)
        if not (scores and variable.domain) and (place := self.find(names)) is not None:
            return Placed(element, (place,), False)
        marks = self.of_values(variable, element)
        if None in marks and not variable.axes:
            # A classifier's `classes_` name its columns by their values alone.
            marks = [self.find([str(value)]) for value in _values(variable)]
        found = tuple(place for place in marks if place is not None)
        is_complete = bool(found) and len(set(found)) == len(marks)
        return Placed(element, found if is_complete else (), is_complete)


def _values(variable: Variable) -> Sequence[int | str]:
    return variable.domain.values or () if variable.domain else ()


def spellings(variable: Variable, element: str) -> list[str]:
    """`label[dog]`, `label_dog` and `dog`."""
    index = element.removeprefix(f"{variable.name}[").removesuffix("]")
    names = [element, f"{variable.name}_{index.replace(', ', '_')}", index]
    return names[: 1 if index == element else 3 if len(variable.axes) == 1 else 2]
