"""Concept expansion of bags of terms (Hotho et al. 2003)."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array

from kcompile_runtime.errors import InputError, check_count
from kcompile_runtime.methods.ontology.hierarchy import (
    Transformer,
    ancestors,
    read_parents,
    several,
    warn_if_unrelated,
)
from kcompile_runtime.storage.atomic_write import FilePath
from kcompile_runtime.torch_compat.pickling import PickledByPublicName

if TYPE_CHECKING:
    from kcompile_runtime.rules import Rules

Bag = Iterable[Hashable] | Mapping[Any, float]
_Feature = tuple[str, Hashable]


class ConceptExpansion(PickledByPublicName, Transformer):
    """A scikit-learn transformer that counts terms and the concepts above them (Hotho et al. 2003).

        count(concept) = Σ count(term), over the terms at most `depth` steps below the concept

    Args:
        hierarchy: a dict from child to parents; or rules with a (child, parent) fact, such as an
            ontology's, or their path.
        lexicon: each term's concept or concepts. Without it, a term is the concept of that name.
        depth: how many steps up to go. The default is all.
        keep_terms: count the terms themselves too.
        min_documents: drop the features that fewer training documents have.
        fact: the name of the hierarchy's fact.

    Shape:
        - documents: for each, a list of terms or a dict from term to count.
        - Output: a sparse `[documents, features]`, in the order of `get_feature_names_out()`.

    Example:
        >>> import kcompile
        >>> hierarchy = {"dog": "animal", "cat": "animal"}
        >>> expansion = kcompile.ConceptExpansion(hierarchy, keep_terms=False)
        >>> expansion.fit_transform([["dog", "cat", "dog"]]).toarray()
        array([[3., 1., 2.]])
        >>> expansion.get_feature_names_out().tolist()
        ['concept=animal', 'concept=cat', 'concept=dog']
    """

    def __init__(
        self,
        hierarchy: Rules | FilePath | Mapping[Any, Any],
        lexicon: Mapping[Any, Any] | None = None,
        *,
        depth: int | None = None,
        keep_terms: bool = True,
        min_documents: int = 1,
        fact: str = "is_a",
    ) -> None:
        self.hierarchy = hierarchy
        self.lexicon = lexicon
        self.depth = depth
        self.keep_terms = keep_terms
        self.min_documents = min_documents
        self.fact = fact

    def fit(self, documents: Iterable[Bag], y: object = None) -> Self:
        """Choose the features from these documents. `y` is ignored."""
        self.fit_transform(documents)
        return self

    def fit_transform(self, documents: Iterable[Bag], y: object = None) -> csr_array:
        """`fit` and `transform`, in one pass over the documents."""
        if self.depth is not None:
            check_count("depth", self.depth, 0)
        check_count("min_documents", self.min_documents, 0)
        if self.lexicon is not None and not hasattr(self.lexicon, "get"):
            raise InputError(f"the lexicon must be a dict, not {type(self.lexicon).__name__}")
        self.parents_ = read_parents(self.hierarchy, self.fact)
        self.concepts_ = {
            *self.parents_,
            *(up for parents in self.parents_.values() for up in parents),
        }
        counts, terms = _count(documents)
        expanded = [self._expand(term) for term in terms]
        features = sorted({feature for features in expanded for feature in features}, key=repr)
        warn_if_unrelated(self.parents_, (name for kind, name in features if kind == "concept"))
        matrix = counts @ _incidence(expanded, {feature: at for at, feature in enumerate(features)})
        common = np.flatnonzero((matrix != 0).sum(0) >= self.min_documents)
        self.vocabulary_ = {features[old]: new for new, old in enumerate(common)}
        return matrix[:, common]

    def transform(self, documents: Iterable[Bag]) -> csr_array:
        """`[documents, features]` counts. A term that training never saw still has its concepts."""
        self._check_fitted()
        counts, terms = _count(documents)
        return counts @ _incidence([self._expand(term) for term in terms], self.vocabulary_)

    def get_feature_names_out(self, input_features: object = None) -> NDArray[np.object_]:
        """Each feature's name, such as "term=puppy" or "concept=dog"."""
        self._check_fitted()
        return np.array([f"{kind}={name}" for kind, name in self.vocabulary_], object)

    def _expand(self, term: Hashable) -> list[_Feature]:
        if self.lexicon is None:
            concepts: tuple[Hashable, ...] = (term,) if term in self.concepts_ else ()
        else:
            concepts = several(self.lexicon.get(term, ()))
        features = [
            ("concept", concept) for concept in ancestors(self.parents_, concepts, self.depth)
        ]
        return [("term", term), *features] if self.keep_terms else features


def _count(documents: Iterable[Bag]) -> tuple[csr_array, list[Hashable]]:
    bags = []
    for at, document in enumerate(documents):
        if isinstance(document, str | bytes) or not isinstance(document, Iterable):
            raise InputError(
                f"document {at} must be a list of terms, not {type(document).__name__}",
                hint="split a text into its terms first",
            )
        try:
            bags.append({term: float(count) for term, count in Counter(document).items()})
        except (TypeError, ValueError) as error:
            cause = f"document {at} must be a list of terms or a dict of their counts: {error}"
            raise InputError(cause) from None
    terms = list(dict.fromkeys(term for bag in bags for term in bag))
    counts = _incidence(bags, {term: at for at, term in enumerate(terms)})
    counts.data[:] = [count for bag in bags for count in bag.values()]
    return counts, terms


def _incidence(rows: Iterable[Iterable[Any]], columns: Mapping[Any, int]) -> csr_array:
    """A 1 for each row's items that are among the columns, stored in the rows' own order."""
    indices: list[int] = []
    starts = [0]
    for row in rows:
        indices += [columns[item] for item in row if item in columns]
        starts.append(len(indices))
    # Several of scikit-learn's models refuse 64-bit indices.
    parts = np.ones(len(indices)), np.array(indices, np.int32), np.array(starts, np.int32)
    return csr_array(parts, shape=(len(starts) - 1, len(columns)))
