"""Whether a kernel may work on tensors' memory behind torch's back.

torch has no public way to ask these questions, so the private calls are all here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch._C import (  # type: ignore[attr-defined]
    DispatchKey,
    _are_functorch_transforms_active,
    _DisableFuncTorch,
    _dispatch_tls_is_dispatch_key_included,
    _get_tracing_state,
    _has_storage,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    _set_tracing_state,
)
from torch._C._functorch import TransformType, get_interpreter_stack
from torch.autograd import Function, forward_ad
from torch.compiler import is_compiling
from torch.func import debug_unwrap
from torch.nn import Parameter
from torch.utils._python_dispatch import _disable_current_modes

_PRE_DISPATCH = DispatchKey.PreDispatch


def is_recorded() -> bool:
    """Whether a tracer or a dispatch mode watches the operations, and would miss raw writes."""
    return (
        is_compiling()
        or _is_tracing()
        or _len_torch_dispatch_stack() > 0
        # Modes that run before dispatch have a stack of their own.
        or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_traced() -> bool:
    """Whether `torch.jit.trace` is at work."""
    return not is_compiling() and _is_tracing()


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is under way."""
    return _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_mapped() -> bool:
    """Whether `vmap` is under way, where no tensor's values can decide a branch."""
    return _are_functorch_transforms_active() and any(
        level.key() == TransformType.Vmap for level in get_interpreter_stack()
    )


def all_mapped(flags: Tensor) -> Tensor:
    """Whether all the flags hold, in every slice that `vmap` maps over."""
    with _DisableFuncTorch():
        return debug_unwrap(flags).all()


def has_memory(tensor: Tensor) -> bool:
    """False for subclasses, batched gradients, and the storageless zeros of some derivatives."""
    ordinary = type(tensor) is Tensor or type(tensor) is Parameter
    return ordinary and _has_storage(tensor) and not tensor._is_zerotensor()


def is_eager(tensor: Tensor) -> bool:
    """Whether the tensor is ordinary memory, with nothing recording or transforming the call."""
    return not (is_recorded() or is_transformed()) and has_memory(tensor)


def cpu_by_default() -> AbstractContextManager[object]:
    """Undo the user's default device, for work that belongs on the CPU."""
    # Any default device, even the CPU, is a mode that slows every call to torch.
    return torch.device("cpu") if _is_torch_function_mode_enabled() else nullcontext()


@contextmanager
def unrecorded() -> Iterator[None]:
    """Make ordinary CPU tensors, which no tracer or transform knows of."""
    state = _get_tracing_state()
    _set_tracing_state(None)
    try:
        with _disable_current_modes(), _DisableFuncTorch(), cpu_by_default():
            yield
    finally:
        _set_tracing_state(state)


def known_scalar(tensor: Tensor) -> float | None:
    """A scalar's value, if reading it neither stalls a device nor escapes a tracer."""
    return tensor.item() if not tensor.ndim and tensor.is_cpu and is_eager(tensor) else None


def without_functorch(function: type[Function]) -> Callable[..., Any]:
    """The function's `apply`, for eager tensors: all that Python adds to it serves `torch.func`."""
    apply: Callable[..., Any] = super(Function, function).apply  # type: ignore[misc]
    return apply
