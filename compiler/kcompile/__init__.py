"""kcompile: rule files become exact, fast PyTorch losses.

Names load on first use, so that the command starts without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from kcompile_runtime import __version__ as __version__
from kcompile_runtime.compiler_hook import provide_compiler as _provide_compiler

if TYPE_CHECKING:
    from kcompile.api import compile as compile
    from kcompile.api import compile_text as compile_text
    from kcompile.logic_embeddings import EmbeddingLoss as EmbeddingLoss
    from kcompile.logic_embeddings import load_embedder as load_embedder
    from kcompile.logic_embeddings import train_embedder as train_embedder
    from kcompile_runtime.errors import ArtifactError as ArtifactError
    from kcompile_runtime.errors import InputError as InputError
    from kcompile_runtime.errors import KCompileError as KCompileError
    from kcompile_runtime.errors import LimitError as LimitError
    from kcompile_runtime.errors import SourceError as SourceError
    from kcompile_runtime.errors import UnsatisfiableError as UnsatisfiableError
    from kcompile_runtime.errors import UnsupportedError as UnsupportedError
    from kcompile_runtime.losses.constrained import ConstrainedNLLLoss as ConstrainedNLLLoss
    from kcompile_runtime.losses.distillation import DistillationLoss as DistillationLoss
    from kcompile_runtime.losses.fuzzy import FuzzyLoss as FuzzyLoss
    from kcompile_runtime.losses.laplacian import LaplacianLoss as LaplacianLoss
    from kcompile_runtime.losses.numeric import NumericLoss as NumericLoss
    from kcompile_runtime.losses.preference import PreferenceLoss as PreferenceLoss
    from kcompile_runtime.losses.semantic import SemanticLoss as SemanticLoss
    from kcompile_runtime.methods.embeddings.embedder import Embedder as Embedder
    from kcompile_runtime.methods.knowledge.context import KnowledgeContext as KnowledgeContext
    from kcompile_runtime.methods.knowledge.fact_graph import FactGraph as FactGraph
    from kcompile_runtime.methods.knowledge.fusion import GatedFusion as GatedFusion
    from kcompile_runtime.methods.knowledge.graftnet import GraftNet as GraftNet
    from kcompile_runtime.methods.knowledge.retrieval import Subgraphs as Subgraphs
    from kcompile_runtime.methods.ontology.boxes import BoxEmbedding as BoxEmbedding
    from kcompile_runtime.methods.ontology.expansion import ConceptExpansion as ConceptExpansion
    from kcompile_runtime.methods.ontology.hyperbolic import HyperbolicHead as HyperbolicHead
    from kcompile_runtime.methods.ontology.patterns import GraphPatterns as GraphPatterns
    from kcompile_runtime.methods.records import RecordProcessor as RecordProcessor
    from kcompile_runtime.queries.report import Report as Report
    from kcompile_runtime.rules import Rules as Rules
    from kcompile_runtime.rules import load as load

_HOMES = {
    "ArtifactError": "kcompile_runtime.errors",
    "BoxEmbedding": "kcompile_runtime.methods.ontology.boxes",
    "ConceptExpansion": "kcompile_runtime.methods.ontology.expansion",
    "ConstrainedNLLLoss": "kcompile_runtime.losses.constrained",
    "DistillationLoss": "kcompile_runtime.losses.distillation",
    "Embedder": "kcompile_runtime.methods.embeddings.embedder",
    "EmbeddingLoss": "kcompile.logic_embeddings",
    "FactGraph": "kcompile_runtime.methods.knowledge.fact_graph",
    "FuzzyLoss": "kcompile_runtime.losses.fuzzy",
    "GatedFusion": "kcompile_runtime.methods.knowledge.fusion",
    "GraftNet": "kcompile_runtime.methods.knowledge.graftnet",
    "GraphPatterns": "kcompile_runtime.methods.ontology.patterns",
    "HyperbolicHead": "kcompile_runtime.methods.ontology.hyperbolic",
    "InputError": "kcompile_runtime.errors",
    "KCompileError": "kcompile_runtime.errors",
    "KnowledgeContext": "kcompile_runtime.methods.knowledge.context",
    "LaplacianLoss": "kcompile_runtime.losses.laplacian",
    "LimitError": "kcompile_runtime.errors",
    "NumericLoss": "kcompile_runtime.losses.numeric",
    "PreferenceLoss": "kcompile_runtime.losses.preference",
    "RecordProcessor": "kcompile_runtime.methods.records",
    "Report": "kcompile_runtime.queries.report",
    "Rules": "kcompile_runtime.rules",
    "SemanticLoss": "kcompile_runtime.losses.semantic",
    "SourceError": "kcompile_runtime.errors",
    "Subgraphs": "kcompile_runtime.methods.knowledge.retrieval",
    "UnsatisfiableError": "kcompile_runtime.errors",
    "UnsupportedError": "kcompile_runtime.errors",
    "compile": "kcompile.api",
    "compile_text": "kcompile.api",
    "load": "kcompile_runtime.rules",
    "load_embedder": "kcompile.logic_embeddings",
    "train_embedder": "kcompile.logic_embeddings",
}

_provide_compiler(
    lambda: import_module("kcompile.pipeline").compile_on_demand,
    lambda: import_module("kcompile.cnf.clauses_only").compile_clauses,
)

if not TYPE_CHECKING:
    __all__ = list(_HOMES)

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module 'kcompile' has no attribute {name!r}")
        globals()[name] = getattr(import_module(_HOMES[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *_HOMES})
