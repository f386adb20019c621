"""What the feature transformers share: a hierarchy of names, and scikit-learn's base classes."""

from __future__ import annotations

import os
import warnings
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any

from kcompile_runtime.errors import InputError, did_you_mean
from kcompile_runtime.extras import require
from kcompile_runtime.storage.atomic_write import FilePath

if TYPE_CHECKING:
    from kcompile_runtime.rules import Rules

Parents = dict[Hashable, tuple[Hashable, ...]]


def read_parents(hierarchy: Rules | FilePath | Mapping[Any, Any] | None, fact: str) -> Parents:
    """Each name's parents, from a mapping or from a binary (child, parent) fact of some rules."""
    if hierarchy is None or isinstance(hierarchy, Mapping):
        return {child: several(parents) for child, parents in (hierarchy or {}).items()}
    from kcompile_runtime.rules import Rules, load

    if not isinstance(hierarchy, Rules | str | os.PathLike):
        raise InputError(
            "the hierarchy must be rules, their path, or a dict from child to parents, "
            f"not {type(hierarchy).__name__}"
        )
    facts = (hierarchy if isinstance(hierarchy, Rules) else load(hierarchy)).program.facts
    if fact not in facts or len(facts[fact].domains) != 2:
        raise InputError(
            f"the rules have no fact '{fact}' of (child, parent) pairs",
            hint=did_you_mean(fact, facts.keys() - {fact}) or "name yours with fact=",
        )
    below, above = (domain.values or () for domain in facts[fact].domains)
    parents: dict[Hashable, list[Hashable]] = {}
    for child, parent in facts[fact].rows.tolist():
        parents.setdefault(below[child], []).append(above[parent])
    return {child: tuple(names) for child, names in parents.items()}


def several(names: Any) -> tuple[Hashable, ...]:
    """One name or a collection of them, as a tuple."""
    return tuple(names) if isinstance(names, Iterable) and not isinstance(names, str) else (names,)


def warn_if_unrelated(parents: Parents, names: Iterable[Hashable]) -> None:
    """Names spelled another way than the hierarchy's would silently get no ancestors."""
    if parents and parents.keys().isdisjoint(names):
        warnings.warn(
            "nothing in the training data has a parent in the hierarchy, whose names look like "
            f"{next(iter(parents))!r}",
            stacklevel=3,
        )


def ancestors(parents: Parents, names: Iterable[Hashable], depth: int | None = None) -> set[Any]:
    """The names, and all that lie at most `depth` steps above one of them."""
    found = frontier = set(names)
    steps = 0
    while frontier and steps != depth:
        frontier = {parent for name in frontier for parent in parents.get(name, ())} - found
        found |= frontier
        steps += 1
    return found


try:
    from sklearn.base import BaseEstimator, TransformerMixin

    class Transformer(TransformerMixin, BaseEstimator):  # type: ignore[misc]
        def _check_fitted(self) -> None:
            require("sklearn.utils.validation", "ontology").check_is_fitted(self)

except ModuleNotFoundError:
    # Importing every public name must work without the extra; only using this one fails.
    class Transformer:  # type: ignore[no-redef]
        def __new__(cls, *args: Any, **keywords: Any) -> Any:
            require("sklearn", "ontology")
