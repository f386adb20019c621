"""Filling a cache from inside `torch.compile`, without the work being traced."""

from __future__ import annotations

from collections.abc import Callable
from functools import wraps
from typing import Any, Self, TypeVar, cast
from weakref import WeakValueDictionary

import torch

from kcompile_runtime.torch_compat.eager import PUBLIC_ONLY, unrecorded

Function = TypeVar("Function", bound=Callable[..., object])

_by_id: WeakValueDictionary[int, object] = WeakValueDictionary()


class Preparable:
    """Can be found by its `id`, since torch 2.11 passes only constants to an untraced function."""

    def __new__(cls, *_arguments: Any, **_options: Any) -> Self:
        made = super().__new__(cls)
        _by_id[id(made)] = made
        return made


def preparation(function: Function) -> Function:
    """Mark a function of a `Preparable` and constants, which fills a cache with real tensors.

    It does so whatever mode its caller is in. `torch.compile` then finds what it has made.
    """

    def untraced(identity: int, *constants: Any) -> Any:
        return unrecorded(lambda: function(_by_id[identity], *constants))

    if PUBLIC_ONLY:
        untraced = torch.compiler.assume_constant_result(untraced)
    else:  # All that the public call does, but it imports dynamo, which takes a second.
        vars(untraced)["_dynamo_marked_constant"] = True

    @wraps(function)
    def run(owner: Preparable, *constants: Any) -> Any:
        return untraced(id(owner), *constants)

    return cast(Function, run)
