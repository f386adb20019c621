"""A `state_dict` that says what the positions in its tensors stand for."""

from __future__ import annotations

import json
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor, nn

from kcompile_runtime.errors import InputError, listing
from kcompile_runtime.ir.program import Program
from kcompile_runtime.ir.symbols import Domain, Role
from kcompile_runtime.torch_compat.constants import WithConstants

RECORD = "_extra_state"
"""The key under which torch stores `get_extra_state()`."""

Numbering = dict[str, list[str]]
"""For each kind of thing, such as "column", the name at each position."""


class Checkpointed(WithConstants):
    """Saves its `_numbering` with its state, and holds a checkpoint to it on loading.

    A checkpoint with another name at some position is refused, since the user's own layers rely on
    those positions too. One without the record, as 0.2.0 wrote it, loads by position.
    """

    _matched_by_name: ClassVar[Mapping[str, str]] = {}
    """The kinds that may move, each with the only parameter whose rows it numbers."""
    _packed: tuple[tuple[str, ...], bytes] | None = None
    _saved_names: Mapping[str, list[str]] = {}
    _in_from_pretrained = False

    def _numbering(self) -> Numbering:
        return {}

    def get_extra_state(self) -> Tensor:
        """The numbering as one tensor, which is all that safetensors can store.

        It has a float for each byte, so that averaging checkpoints, or casting them to half
        precision, leaves it readable.
        """
        present = tuple(name for name, _ in self.named_parameters(recurse=False))
        if self._packed is None or self._packed[0] != present:
            self._packed = present, zlib.compress(json.dumps(self._numbering()).encode())
        record = torch.from_numpy(np.frombuffer(self._packed[1], np.uint8).astype(np.float32))
        constants = (getattr(self, name) for name in self._as_made)
        beside = next(chain(self.parameters(), self.buffers(), constants), record)
        return record if beside.is_meta else record.to(beside.device)

    def set_extra_state(self, state: Tensor) -> None:
        """transformers calls this itself, and then assigns the parameters one by one."""
        self._check_record(state, RECORD)
        self._in_from_pretrained = True

    def _check_record(self, record: Tensor, key: str) -> None:
        self._saved_names = {}
        if record.is_meta or torch.equal(record.cpu().float(), self.get_extra_state().cpu()):
            return
        saved, own = _unpack(record, key), self._numbering()
        for kind, names in own.items():
            if kind not in self._matched_by_name and (moves := _moves(saved.get(kind, []), names)):
                raise InputError(
                    f"the checkpoint's {kind} are not those of this {type(self).__name__}: "
                    + listing(moves, 4),
                    hint="declare the values in their old order, or use the old rules; if only "
                    f"names changed, delete '{key}' from the checkpoint",
                )
        self._saved_names = {
            name: saved[kind]
            for kind, name in self._matched_by_name.items()
            if kind in saved and kind in own
        }

    def _match(self, name: str, saved: Tensor) -> tuple[Tensor, list[str], list[str]]:
        """A saved parameter in this module's order; the names that it lacks, and has to spare."""
        pending = dict(self._saved_names)
        saved_names, self._saved_names = pending.pop(name), pending
        if saved.shape[:1] != (len(saved_names),):
            return saved, [], []
        rows_by_name = defaultdict[str, deque[int]](deque)
        for row, saved_name in enumerate(saved_names):
            rows_by_name[saved_name].append(row)
        kind = next(kind for kind, held in self._matched_by_name.items() if held == name)
        current, rows, missing = self.get_parameter(name), [], []
        for position, own_name in enumerate(self._numbering()[kind]):
            if rows_by_name[own_name]:
                rows.append(saved[rows_by_name[own_name].popleft()])
            else:
                rows.append(current[position].to(saved))
                missing.append(own_name)
        spare = [saved_name for saved_name, left in rows_by_name.items() if left]
        return torch.stack(rows).detach(), missing, spare

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        key = prefix + RECORD
        state_dict = dict(state_dict)
        if key in state_dict:
            self._check_record(state_dict.pop(key), key)
        for name in [name for name in self._saved_names if prefix + name in state_dict]:
            state_dict[prefix + name], missing, spare = self._match(name, state_dict[prefix + name])
            missing_keys += [f"{prefix}{name}[{row!r}]" for row in missing]
            unexpected_keys += [f"{prefix}{name}[{row!r}]" for row in spare]
        # Loaders that assign pass one key at a time, so the parameter may still be to come.
        if not local_metadata.get("assign_to_params_buffers"):
            self._saved_names = {}
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if key in missing_keys:
            missing_keys.remove(key)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == RECORD:  # transformers' stand-in for a record that the checkpoint lacks
            self._in_from_pretrained = True
            return
        if name in self._saved_names and isinstance(value, nn.Parameter):
            matched, missing, spare = self._match(name, value)
            if missing or spare:
                raise InputError(
                    f"the checkpoint's {name} are for {listing(map(repr, spare)) or 'less'}, "
                    f"and not for {listing(map(repr, missing)) or 'these rules'}"
                )
            value.data = matched
        super().__setattr__(name, value)

    @property
    def _is_hf_initialized(self) -> bool:
        """transformers asks this of each module once it has loaded a checkpoint.

        It has put bare memory in place of every tensor that the checkpoint lacks, and initialises
        only the layers that it knows. This question is the one moment at which we can do the rest.
        """
        if self._in_from_pretrained:
            self._in_from_pretrained, self._saved_names = False, {}
            self.reset_parameters()
            self._follow_parameters()
        return False

    @_is_hf_initialized.setter
    def _is_hf_initialized(self, _done: bool) -> None:
        pass


def output_columns(program: Program) -> list[str]:
    """The columns' names, where `*` stands for all the positions on an axis without a size."""
    anywhere, names = Domain("*", ("*",)), list[str]()
    for output in program.with_role(Role.OUTPUT):
        axes = tuple(anywhere if axis.size is None else axis for axis in output.axes)
        names += replace(output, axes=axes).column_names()
    return names


def soft_rule_names(program: Program) -> list[str]:
    """A rule without a name goes by its whole text: its made-up name can be cut, or numbered."""
    return [
        rule.text if "…" in rule.name or rule.name.startswith(rule.text + " ") else rule.name
        for rule in program.rules
        if rule.weight is not None
    ]


def _unpack(record: Tensor, key: str) -> Numbering:
    try:
        packed = record.detach().cpu().float().round().to(torch.uint8).numpy().tobytes()
        numbering: Numbering = json.loads(zlib.decompress(packed))
    except (zlib.error, ValueError):
        raise InputError(
            f"the checkpoint's record of names, '{key}', is damaged",
            hint="checkpoints of different rules cannot be averaged; to load by position, "
            "delete that key",
        ) from None
    return numbering


def _moves(saved: Sequence[str], own: Sequence[str]) -> list[str]:
    """What became of each saved name whose position now holds another."""
    positions = {name: position for position, name in enumerate(own)}

    def changes() -> Iterator[str]:
        for position, (old, new) in enumerate(zip(saved, own, strict=False)):
            if old != new and old in positions:
                yield f"{old!r} moved from {position} to {positions[old]}"
            elif old != new:
                yield f"{old!r} at {position} gave way to {new!r}"

    return list(changes())
