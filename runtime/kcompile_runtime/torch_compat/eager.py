"""Whether a kernel may work on tensors' memory behind torch's back.

torch has no public way to ask these questions, so the private calls are all here. If this torch
lacks any of them, each question gets its cautious answer. That sends every call through custom
operators and plain torch, which is slower and as right.
"""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd import Function, forward_ad
from torch.compiler import is_compiling
from torch.func import debug_unwrap
from torch.nn import Parameter

Result = TypeVar("Result")

try:
    from torch import _assert_async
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
    from torch.utils._python_dispatch import _disable_current_modes

    _PRE_DISPATCH, _VMAP = DispatchKey.PreDispatch, TransformType.Vmap
    _is_zero_tensor = Tensor._is_zerotensor
    PUBLIC_ONLY = not hasattr(forward_ad, "_current_level")
except (ImportError, AttributeError):
    PUBLIC_ONLY = True


def is_recorded() -> bool:
    """Whether a tracer or a dispatch mode may watch the operations, and would miss raw writes."""
    return (
        PUBLIC_ONLY
        or is_compiling()
        or _is_tracing()
        or _len_torch_dispatch_stack() > 0
        # Modes that run before dispatch have a stack of their own.
        or _dispatch_tls_is_dispatch_key_included(_PRE_DISPATCH)
    )


def is_traced() -> bool:
    """Whether `torch.jit.trace` may be at work."""
    return not is_compiling() and (PUBLIC_ONLY or _is_tracing())


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation may be under way."""
    return PUBLIC_ONLY or _are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_mapped(tensor: Tensor) -> bool:
    """Whether `vmap` is under way, where the tensor's values cannot decide a branch."""
    if PUBLIC_ONLY:
        return debug_unwrap(tensor).dim() > tensor.dim()
    return _are_functorch_transforms_active() and any(
        level.key() == _VMAP for level in get_interpreter_stack()
    )


def all_mapped(flags: Tensor) -> Tensor:
    """Whether all the flags hold, in every slice that `vmap` maps over."""
    with nullcontext() if PUBLIC_ONLY else _DisableFuncTorch():
        return debug_unwrap(flags).all()


def assert_async(holds: Tensor, cause: str) -> None:
    """Raise `RuntimeError` unless it holds; if torch can, without waiting for the device."""
    if not PUBLIC_ONLY:
        _assert_async(holds, cause)
    elif not holds.is_meta and not holds:
        raise RuntimeError(cause)


def has_memory(tensor: Tensor) -> bool:
    """False for subclasses, batched gradients, and the storageless zeros of some derivatives."""
    ordinary = type(tensor) is Tensor or type(tensor) is Parameter
    return ordinary and not PUBLIC_ONLY and _has_storage(tensor) and not _is_zero_tensor(tensor)


def is_eager(tensor: Tensor) -> bool:
    """Whether the tensor is ordinary memory, with nothing recording or transforming the call."""
    return not (is_recorded() or is_transformed()) and has_memory(tensor)


def cpu_by_default() -> AbstractContextManager[object]:
    """Undo the user's default device, for work that belongs on the CPU."""
    # Any default device, even the CPU, is a mode that slows every call to torch.
    is_needed = PUBLIC_ONLY or _is_torch_function_mode_enabled()
    return torch.device("cpu") if is_needed else nullcontext()


def unrecorded(make: Callable[[], Result]) -> Result:
    """Call a function that makes ordinary CPU tensors, which no tracer or transform knows of."""
    if PUBLIC_ONLY:  # Tracers, transforms and modes each belong to one thread.
        with ThreadPoolExecutor(1) as fresh_thread:
            return fresh_thread.submit(make).result()
    state = _get_tracing_state()
    _set_tracing_state(None)
    try:
        with (
            torch.inference_mode(False),
            _disable_current_modes(),
            _DisableFuncTorch(),
            cpu_by_default(),
        ):
            return make()
    finally:
        _set_tracing_state(state)


def known_scalar(tensor: Tensor) -> float | None:
    """A scalar's value, if reading it neither stalls a device nor escapes a tracer."""
    return tensor.item() if not tensor.ndim and tensor.is_cpu and is_eager(tensor) else None


def without_functorch(function: type[Function]) -> Callable[..., Any]:
    """The function's `apply`, for eager tensors: all that Python adds to it serves `torch.func`."""
    apply: Callable[..., Any] = getattr(super(Function, function), "apply", function.apply)
    return apply
