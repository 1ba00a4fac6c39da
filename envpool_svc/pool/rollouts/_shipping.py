"""Pickles a policy as it is at this moment, with its tensors as plain CPU memory beside the pickle."""

from __future__ import annotations

import functools
import importlib
import inspect
import io
import itertools
import operator
import pickle
import pkgutil
import random
import sys
import types
import uuid
from collections import OrderedDict
from typing import Any

import numpy as np
import torch

from envpool_svc.common import unpickle
from envpool_svc.engine.config import global_generators, name_of, unpicklable
from envpool_svc.process.script import is_scripts_own
from envpool_svc.protocol.pickler import Pickler

_PROCESS = uuid.uuid4()
_GENERATORS = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)


class ShippedPolicy:
    """A policy on its way to the workers. Until it has been written out, it still shares the live weights.

    Raises:
        TypeError: the policy cannot be pickled. The message names it, and what it holds that cannot.
    """

    def __init__(self, policy: Any) -> None:
        file = io.BytesIO()
        pickler = _Pickler(file)
        try:
            # Each item is pickled after those before it, which are what fills the pickler's lists.
            pickler.dump((policy, _ModuleValues(), pickler.stateful))
        except Exception as error:
            remedy = "Keep that object out of the policy, or leave in_workers off."
            raise unpicklable(f"The policy {name_of(policy)}", policy, error, remedy) from error
        self._data, self._buffers, self._origin = file.getvalue(), pickler.buffers, _PROCESS

    def load(self) -> tuple[Any, list[Any]]:
        """Return the policy, and the modules and random generators in it."""
        policy, values, stateful = unpickle(self._data, self._buffers)
        # Without workers, the Python modules are the caller's own, and are up to date.
        for (module, name), value in values if self._origin != _PROCESS else ():
            setattr(importlib.import_module(module), name, value)
        return policy, stateful


class _ModuleValues:
    """Pickles as a list of the globals that the policy's code reads in the user's own Python modules.

    Functions and classes of those modules travel by name, so a worker would otherwise see their globals as
    its own import left them: a network with other weights, or an epsilon that has not decayed.
    """


class _Pickler(Pickler):
    def __init__(self, file: io.BytesIO) -> None:
        self.buffers: list[pickle.PickleBuffer] = []
        self.stateful: list[Any] = []
        self._seen: set[int] = set()
        self._generators = global_generators()
        self._names: set[str] = set()  # All that the policy's code mentions.
        self._modules: set[str] = set()  # The user's modules that it holds as objects.
        self._globals: dict[
            tuple[str, str], bool
        ] = {}  # Each module and name, and whether it has been pickled.
        super().__init__(file, 5, self.buffers.append)

    def reducer_override(self, value: Any) -> Any:
        if type(value) is OrderedDict:
            # Every module has a dozen empty ones, for its hooks, and their own way to be pickled is slow.
            return NotImplemented if value or vars(value) else (OrderedDict, ())
        if type(value) in (torch.Tensor, torch.nn.Parameter) and _is_dense(value):
            data = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy(force=True)
            is_parameter = type(value) is torch.nn.Parameter
            arguments = data, value.dtype, tuple(value.shape), is_parameter, value.requires_grad
            return _tensor, arguments, vars(value) or None, None, None, _set_attributes
        if isinstance(value, types.CodeType | types.FunctionType | types.ModuleType | type):
            self._note_code(value)
        elif type(value) is _ModuleValues:
            # These values may hold more code, whose globals then follow in the same way.
            return (
                (operator.add, (found, _ModuleValues())) if (found := self._unsent_globals()) else (list, ())
            )
        elif id(value) in self._generators:
            return pkgutil.resolve_name, (self._generators[id(value)],)
        elif type(value) is torch.device:
            return torch.device, ("cpu",)
        has_state = isinstance(value, _GENERATORS) or (isinstance(value, torch.nn.Module) and value._buffers)
        if has_state and id(value) not in self._seen:
            self._seen.add(id(value))
            self.stateful.append(value)
        return super().reducer_override(value)

    def _note_code(self, value: Any) -> None:
        if isinstance(value, types.CodeType):
            self._names.update(value.co_names)
        elif isinstance(value, types.ModuleType):
            self._modules.update([value.__name__] * _is_users(value.__name__))
        elif isinstance(value, type):
            for base in filter(lambda base: _is_users(base.__module__), value.__mro__):
                for member in vars(base).values():
                    function = getattr(member, "__func__", None) or getattr(member, "fget", member)
                    if isinstance(function, types.FunctionType):
                        self._note_code(function)
        elif _is_users(value.__module__):
            self._names.update(names := _global_names(inspect.unwrap(value).__code__))
            for name in names:
                self._globals.setdefault((value.__module__, name), False)

    def _unsent_globals(self) -> list[tuple[tuple[str, str], Any]]:
        for place in itertools.product(self._modules, self._names):
            self._globals.setdefault(place, False)
        unsent = [place for place, is_sent in self._globals.items() if not is_sent]
        self._globals.update(dict.fromkeys(unsent, True))
        return [
            ((module, name), vars(sys.modules[module])[name])
            for module, name in unsent
            if name in vars(sys.modules[module])
        ]


@functools.cache
def _is_users(module: str | None) -> bool:
    file = getattr(sys.modules.get(module or ""), "__file__", None)
    is_elsewhere = not module or module == "__main__" or module.startswith(("envpool_svc", "envpool_workers"))
    return not is_elsewhere and isinstance(file, str) and is_scripts_own(file)


@functools.lru_cache(1024)
def _global_names(code: types.CodeType) -> set[str]:
    inner = [_global_names(constant) for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return {name for name in code.co_names if not name.startswith("__")}.union(*inner)


def state_of(value: Any) -> bytes:
    """Return bytes that change whenever a module's own buffers do, or a generator is drawn from."""
    if isinstance(value, torch.nn.Module):
        dense = [buffer for buffer in value.buffers(recurse=False) if _is_dense(buffer)]
        return b"".join(
            buffer.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() for buffer in dense
        )
    return value.get_state().numpy().tobytes() if isinstance(value, torch.Generator) else pickle.dumps(value)


def _is_dense(tensor: torch.Tensor) -> bool:
    is_special = tensor.is_quantized or tensor.is_nested or tensor.is_meta or tensor.is_conj()
    return tensor.layout is torch.strided and not is_special and tensor.numel() > 0


def _tensor(
    data: np.ndarray, dtype: torch.dtype, shape: tuple[int, ...], is_parameter: bool, requires_grad: bool
) -> torch.Tensor:
    tensor = torch.from_numpy(data).view(dtype).reshape(shape)
    return torch.nn.Parameter(tensor, requires_grad) if is_parameter else tensor


def _set_attributes(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
