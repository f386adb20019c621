"""For each public module: the options that its pickle holds, and how they make it again.

Options are plain data and other public modules. Their names are a stored format: a new one needs
a default, and an old one must stay understood.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pkgutil import resolve_name
from typing import Any

import numpy as np
import torch
from torch import nn

from kcompile_runtime.ir.compiled import Compiled
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Domain, Fact
from kcompile_runtime.rules import Rules
from kcompile_runtime.storage import migrations
from kcompile_runtime.storage.circuit_file import FORMAT_VERSION, compiled_as_data, compiled_from
from kcompile_runtime.storage.container import check_version
from kcompile_runtime.torch_compat.eager import cpu_by_default
from kcompile_runtime.torch_compat.pickling import is_ours

Options = dict[str, Any]

_OF_LOSSES = ("rules", "reduction", "inputs", "dim")
_ATTRIBUTES = {
    "Rules": ("kernel", "effort"),
    "SemanticLoss": (*_OF_LOSSES, "zero_infinity"),
    "ConstrainedNLLLoss": (*_OF_LOSSES, "zero_infinity"),
    "DistillationLoss": (*_OF_LOSSES, "zero_infinity", "imitation", "decay", "temperature"),
    "FuzzyLoss": (*_OF_LOSSES, "zero_infinity"),
    "NumericLoss": _OF_LOSSES,
    "EmbeddingLoss": (*_OF_LOSSES, "embedder"),
    "LaplacianLoss": ("rules", "reduction"),
    "PreferenceLoss": ("reduction", "segments"),
    "Embedder": ("encoder",),
    "HyperbolicHead": ("rules",),
    "BoxEmbedding": ("concepts", "roles"),
    "FactGraph": ("name", "arity", "entities", "relations"),
    "KnowledgeContext": ("graph", "width", "hops"),
    "GraftNet": ("graph",),
    "GatedFusion": (),
}
"""Every public module, with the options that it keeps as attributes of the same name."""

_PARTIAL = {
    "SemanticLoss",
    "ConstrainedNLLLoss",
    "DistillationLoss",
    "FuzzyLoss",
    "NumericLoss",
    "HyperbolicHead",
}
"""`partial` only silences a refusal, which the module has passed when it was first made."""


def public_name(module_class: type) -> str | None:
    ours = filter(is_ours, module_class.__mro__)
    return next((base.__name__ for base in ours if base.__name__ in _ATTRIBUTES), None)


def options_of(name: str, module: Any) -> Options:
    options = {option: getattr(module, option) for option in _ATTRIBUTES[name]}
    return options | _computed_options(name, module)


def _computed_options(name: str, module: Any) -> Options:
    def array(constant: str) -> Any:
        held = getattr(module, constant)
        return (module._as_made[constant] if held.is_meta else held).cpu().numpy()

    match name:
        case "Rules":
            content, arrays = compiled_as_data(module.compiled)
            return {"format": FORMAT_VERSION, "content": json.dumps(content), "arrays": arrays}
        case "FuzzyLoss":
            return {**asdict(module.semantics), "reads_conditions": module._reads_conditions}
        case "NumericLoss":
            return {"forall": module._forall}
        case "EmbeddingLoss":
            return {"rule_sets": module._rule_sets}
        case "LaplacianLoss":
            return {"fact": module.graph.name}
        case "Embedder":
            return {
                "names": list(module.vocabulary.positions),
                "mixing_shape": tuple(module.vocabulary.mixing.shape),
                "settings": dict(module._settings()),
                "history": list(map(tuple, module.history)),
            }
        case "HyperbolicHead":
            in_features, dimensions = module.encoder.in_features, module.labels.shape[1]
            return {"in_features": in_features, "dimensions": dimensions}
        case "BoxEmbedding":
            axioms = {form: array(f"_{form}").T for form in module.forms}
            axioms["empty"] = np.argwhere(array("empty"))
            return {"axioms": axioms, "dimensions": module.low.shape[1]}
        case "FactGraph":
            return {"edge_index": array("edge_index"), "edge_type": array("edge_type")}
        case "KnowledgeContext":
            return {"in_features": module.out_features - 3 * module.width}
        case "GraftNet":
            vocabulary, width = module.words.weight.shape
            text = {"sentences": array("sentences"), "mentions": array("mentions")}
            return {"vocabulary": vocabulary, "width": width, "hops": len(module.layers), **text}
    return {}


def construct(name: str, options: Mapping[str, Any], subclass: type | None) -> Any:
    module_class: Any = subclass or resolve_name(f"kcompile:{name}")
    if name == "Embedder":
        module = _undisturbing(lambda: _embedder(**options))
        module.__class__ = subclass or type(module)
        return module
    module = module_class.__new__(module_class)
    _undisturbing(lambda: _initialize(module, name, dict(options)))
    return module


def construct_released(module: Any, attributes: dict[str, Any]) -> dict[str, Any]:
    """Construct a blank module from the attributes that an old release pickled. Gives its state."""
    name = str(public_name(type(module)))
    options, state = migrations.migrate(name, attributes)
    if name == "Embedder":
        embedder = construct(name, options, None)
        module.__class__ = type(embedder)
        vars(module).update(vars(embedder))
    else:
        _undisturbing(lambda: _initialize(module, name, options))
    return state


def _undisturbing(make: Callable[[], Any]) -> Any:
    """Loading draws none of the user's random numbers, and heeds none of the user's modes."""
    with torch.random.fork_rng(devices=[]), torch.inference_mode(False), cpu_by_default():
        return make()


def _initialize(module: Any, name: str, options: Options) -> None:
    """Run the public class's constructor. A subclass's own attributes come with the state."""
    rule_sets = options.pop("rule_sets", None)
    if not options.pop("reads_conditions", True):
        vars(module)["_reads_conditions"] = False
    resolve_name(f"kcompile:{name}").__init__(module, **_arguments(name, options))
    if rule_sets is not None:
        module._rule_sets = rule_sets


def _arguments(name: str, options: Options) -> Options:
    match name:
        case "Rules":
            check_version(options["format"], FORMAT_VERSION)
            compiled = compiled_from(json.loads(options["content"]), options["arrays"])
            effort = options.get("effort", 1.0)
            return {"compiled": compiled, "kernel": options["kernel"], "effort": effort}
        case "BoxEmbedding":
            from kcompile_runtime.methods.ontology.forms import NormalForms

            forms = NormalForms(options["concepts"], options["roles"], options["axioms"])
            return {"rules": _rules_of(forms.facts()), "dimensions": options["dimensions"]}
        case "FactGraph":
            return {"rules": _rules_of([_fact(**options)]), "name": options["name"]}
        case "KnowledgeContext" | "GraftNet":
            graph = options.pop("graph")
            for text in options.keys() & {"sentences", "mentions"}:
                options[text] = torch.from_numpy(options[text])
            rules = _rules_of([_fact(**options_of("FactGraph", graph))])
            return {"rules": rules, "fact": graph.name, **options}
        case "EmbeddingLoss":  # The real embedder comes with the state, and may be on any device.
            blank = _embedder(**options_of("Embedder", options["embedder"]))
            return {**options, "embedder": blank, "partial": True}
        case "GatedFusion":  # All its layers come with the state.
            return {"expert": nn.Identity(), "features": 1, "expert_features": 1}
    return {**options, "partial": True} if name in _PARTIAL else options


def _embedder(
    encoder: str, names: list[str], mixing_shape: tuple[int, int], settings: Options, history: Any
) -> Any:
    from kcompile_runtime.methods.embeddings.embedder import Epoch
    from kcompile_runtime.methods.embeddings.encoders import make_embedder

    formula_graph = resolve_name("kcompile.logic_embeddings:formula_graph")
    embedder = make_embedder(formula_graph, encoder, names, torch.zeros(mixing_shape), **settings)
    embedder.history = [Epoch(*epoch) for epoch in history]
    return embedder


def _fact(
    name: str, arity: int, entities: Any, relations: Any, edge_index: Any, edge_type: Any
) -> Fact:
    """A fact with this graph. Heads and tails share one domain, which lists all the nodes."""
    nodes, (heads, tails) = Domain("nodes", entities), edge_index
    if arity == 2:
        return Fact(name, (nodes, nodes), np.stack([heads, tails], 1))
    domains = nodes, Domain("relations", relations), nodes
    return Fact(name, domains, np.stack([heads, edge_type, tails], 1))


def _rules_of(facts: list[Fact]) -> Rules:
    domains = {domain.name: domain for fact in facts for domain in fact.domains}
    return Rules(Compiled(Program(domains, {fact.name: fact for fact in facts}, {}, ())))
