"""`mask` for the rules as written, whose plans depend on the length: one call for each length."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kcompile_runtime.inputs.masks import Axes, Mask, Masks, masks_by_domain
from kcompile_runtime.inputs.tensors import Batch, Given, Layout, Tensors, result_dtype
from kcompile_runtime.ir.program import Program
from kcompile_runtime.sequences.compacted import Named, by_name, raw_givens

Evaluate = Callable[[Any, Given], Tensor]


class ByRow(NamedTuple):
    values: Tensor
    has_output: Tensor


def for_each_length(
    program: Program,
    layout: Layout,
    x: Tensors,
    given: Given,
    mask: Mask,
    evaluate: Evaluate,
    if_empty: Tensor,
    holds_scores: bool = True,
) -> ByRow:
    """What `evaluate` gives for each row once it is cut, or `if_empty` if no output is left."""
    masks_by_domain(program, mask)
    x = by_name(layout, x)
    batch = layout.predictions(x) if holds_scores else _unchecked(layout, x)
    observed = raw_givens(layout, batch, given, ())
    masks = Masks(program, batch, mask)
    domains = list(masks.lengths)
    keys = torch.stack([masks.has_output.long(), *masks.lengths.values()], 1)
    distinct, groups, counts = keys.unique(dim=0, return_inverse=True, return_counts=True)
    order = groups.argsort(stable=True)

    def in_groups(tensor: Tensor, axes: Axes) -> list[Tensor]:
        tensor = masks.cut(tensor, axes).expand(masks.rows, *tensor.shape[1:])
        parts = list(tensor.index_select(0, order).split(counts.tolist())) if masks.rows else []
        for group, (_, *lengths) in enumerate(distinct.tolist()):
            for at, axis in enumerate(axes, 1):
                if axis and axis.size is None:
                    parts[group] = parts[group].narrow(at, 0, lengths[domains.index(axis.name)])
        return parts

    outputs = {
        output.name: in_groups(batch.rows(output, holds_scores), output.axes)
        for output in layout.outputs
    }
    givens = {
        name: in_groups(each, program.variables[name].axes) for name, each in observed.items()
    }
    scores = [tensor for tensor in batch.tensors.values() if tensor.is_floating_point()]
    if_empty = if_empty.to(batch.device)
    if if_empty.is_floating_point():
        # `backward` must work even if every row is empty.
        zero = sum(tensor.reshape(-1)[:0].sum() for tensor in scores)
        if_empty = (if_empty + zero).to(result_dtype(*scores))
    results = [if_empty.expand(0, *if_empty.shape)]
    for group, count in enumerate(counts.tolist()):
        if distinct[group, 0]:
            results.append(evaluate(_group(outputs, group), _group(givens, group)))
        else:
            results.append(if_empty.expand(count, *if_empty.shape))
    values = torch.cat(results).index_select(0, order.argsort())
    return ByRow(values.reshape((*batch.shape, *if_empty.shape)), masks.has_output)


def _group(parts: dict[str, list[Tensor]], group: int) -> Named:
    return {name: each[group] for name, each in parts.items()}


def _unchecked(layout: Layout, y: Tensors) -> Batch:
    """Assignments with only their shapes checked, since a masked position may hold anything."""
    batch = Batch()
    if isinstance(y, Tensor):
        layout.assignments(y)
        y = layout.assignments_like(y, {})
    for output, values in zip(layout.outputs, layout.by_output(y), strict=True):
        batch.add(output, values)
    return batch
