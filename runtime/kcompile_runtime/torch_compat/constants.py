"""A module's fixed tensors, such as indices and masks, and the start of its learned ones."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from operator import attrgetter
from typing import Any, ClassVar, Self

import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from kcompile_runtime.torch_compat.eager import cpu_by_default
from kcompile_runtime.torch_compat.pickling import Picklable
from kcompile_runtime.torch_compat.precision import widest


class WithConstants(Picklable):
    """Its constants follow it from device to device, and nothing else touches them.

    They are no buffers, which `.half()` rounds, `to_empty` wipes and weight averaging truncates.
    They are made on the CPU, whatever the default device, so that a constructor can read them.
    """

    _is_shared: ClassVar[bool] = False
    """Whether it has users besides its parent, whose device therefore says nothing about it."""
    _start: Mapping[str, Tensor] = {}

    def __init__(self) -> None:
        super().__init__()
        self._as_made: dict[str, Tensor] = {}

    def _keep(self, **constants: Tensor | NDArray[Any]) -> None:
        """Make each an attribute."""
        for name, value in constants.items():
            self._as_made[name] = value if isinstance(value, Tensor) else torch.from_numpy(value)
            setattr(self, name, self._as_made[name])

    def _start_here(self, *names: str) -> None:
        """Make the present values of these parameters or buffers their `_initial_state`."""
        self._start = {name: attrgetter(name)(self).detach().clone() for name in names}

    def _initial_state(self) -> Mapping[str, Tensor]:
        """A start for each parameter or buffer, by its key, that no child resets by itself."""
        return self._start

    def reset_parameters(self) -> None:
        """Give everything that is learned its starting value, as is needed after `to_empty`."""
        _reset_children(self)
        self._initialize_own()

    @torch.no_grad()
    def _initialize_own(self) -> None:
        """Write `_initial_state` into the tensors that it names."""
        with cpu_by_default():
            initial = self._initial_state()
        for key, value in initial.items():
            held = attrgetter(key)(self)
            if not _is_protected(held):
                held.copy_(value)

    def _follow_parameters(self) -> None:
        """Move the constants to the parameters' device, from now on also after loading."""
        if _move_to_parameters not in self._load_state_dict_post_hooks.values():
            self.register_load_state_dict_post_hook(_move_to_parameters)  # type: ignore[no-untyped-call]
        _move_to_parameters(self)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for name in self._as_made:
            self._move(name, fn(getattr(self, name).new_empty(0, dtype=torch.float32)).device)
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        return self

    def _move(self, name: str, device: torch.device) -> None:
        held: Tensor = getattr(self, name)
        dtype = widest(device) if held.is_floating_point() else held.dtype
        setattr(self, name, (self._as_made[name] if held.is_meta else held).to(device, dtype))


class KeepsPrecision(WithConstants):
    """Casting it to half precision does not round the tensors that it holds fixed."""

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        held = (*self.buffers(), *self.parameters())
        fixed = {tensor for tensor in held if not tensor.requires_grad}

        def unrounded(tensor: Tensor) -> Tensor:
            cast = fn(tensor)
            is_rounded = cast.dtype.itemsize < min(tensor.dtype.itemsize, torch.float32.itemsize)
            return tensor.to(cast.device) if is_rounded and tensor in fixed else cast

        return super()._apply(unrounded, recurse)


def _move_to_parameters(module: nn.Module, *_keys: object) -> None:
    def move(part: nn.Module, device: torch.device) -> None:
        if isinstance(part, WithConstants) and not part._is_shared:
            for name in part._as_made:
                part._move(name, device)
            for child in part.children():
                move(child, device)

    if (parameter := next(module.parameters(), None)) is not None:
        move(module, parameter.device)


def _reset_children(module: nn.Module) -> None:
    for child in module.children():
        state = [*child.parameters(), *child.buffers()]
        if all(map(_is_protected, state)):
            continue
        if callable(reset := getattr(child, "reset_parameters", None)):
            reset()
        else:
            _reset_children(child)


def _is_protected(tensor: Tensor) -> bool:
    """Whether transformers is initialising a model, and has loaded this tensor from a checkpoint.

    For that time it makes `nn.init` skip the tensors that it has marked, as the probe shows.
    """
    if not getattr(tensor, "_is_hf_initialized", False):
        return False
    probe = torch.ones((), device="cpu")
    probe._is_hf_initialized = True  # type: ignore[attr-defined]
    return bool(nn.init.zeros_(probe))
