"""The pickles in stored states. They fit into another env, and are loaded without running what they name.

Plain pickling would copy the layers, simulators and shared things that an attribute refers to, cut views off
from their arrays and closures from their common variables, rebuild an `EzPickle` from its arguments, make a
second class of each class from `__main__`, and store the names of our private modules.
"""

from __future__ import annotations

import contextlib
import enum
import functools
import importlib
import io
import pickle
import pkgutil
import random
import sys
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import cloudpickle
import numpy as np

from envpool_svc.envs.snapshots._format_1 import REBUILD
from envpool_svc.envs.snapshots._names import find_ours, load_stored, without_private_names
from envpool_svc.envs.snapshots._simulators import is_mujoco, mujoco_arrays, reduce_mujoco
from envpool_svc.objects.classes import original_of
from envpool_svc.objects.code import codes_in, is_users, package
from envpool_svc.objects.parts import walk
from envpool_svc.objects.pickler import GLOBAL_GENERATORS, Pickler
from envpool_svc.objects.summaries import code_key, is_link

PYTHON = "{}.{}".format(*sys.version_info)
Links = Mapping[tuple[Any, ...], Any]
"""By their keys in a pickle, the objects that the pickle refers to and does not copy."""

_NO_LINKS: Links = {}
_NOT_MAPPED = "its memory is shared, and the factory did not map it"
_STANDARD: Any = pickle._Unpickler.dispatch
# What these simulators pickle, if anything, lacks their contacts or lies in another process.
_INEXACT = frozenset({"Box2D", "pymunk", "pybullet", "pybullet_utils"})
# By package, the classes and functions that only build data.
_DATA = {
    "array": "array _array_reconstructor",
    "builtins": "bool bytearray bytes complex dict float frozenset int list object range set slice str tuple "
    "iter reversed enumerate zip Ellipsis NotImplemented",
    "cloudpickle": "_make_cell _make_empty_cell",
    "collections": "ChainMap Counter OrderedDict defaultdict deque",
    "copyreg": "__newobj__ __newobj_ex__",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "functools": "partial",
    "itertools": "chain count cycle islice repeat",
    "logging": "getLogger",
    "numpy": "_frombuffer _reconstruct _mareconstruct scalar dtype ndarray matrix recarray MaskedArray "
    "__bit_generator_ctor __generator_ctor __randomstate_ctor __pyx_unpickle_SeedSequence SeedSequence "
    "SeedlessSeedSequence __pyx_unpickle_SeedlessSeedSequence MT19937 PCG64 PCG64DXSM Philox SFC64 "
    "Generator RandomState",
    "pathlib": "Path PosixPath PurePosixPath",
    "random": "Random",
    "re": "_compile",
    "torch": "_rebuild_tensor_v2 _rebuild_tensor_v3 _rebuild_parameter _rebuild_parameter_with_state "
    "Size device Generator",
    "tensordict": "_make_td",
    "types": "SimpleNamespace",
}
# These are only ever filled with attributes.
_RECORDS = {"argparse": "Namespace", "uuid": "UUID", "mujoco": "MjData MjModel", "ale_py": "ALEState"}


def dumps(value: object) -> bytes:
    """Return a pickle of a value that belongs to no env."""
    return Saver().dumps(value)


def loads(data: bytes, trust: Trust, links: Links = _NO_LINKS, python: str = PYTHON) -> Any:
    """Return the value in what a Saver made. See Loader for the arguments.

    Raises:
        pickle.UnpicklingError: it holds something that `trust` does not cover.
    """
    loader = Loader(data, trust, links, python)
    loader.require_whole(value := loader.load())
    return value


class _Builder(str):
    """Stands in a pickle for the Loader's method `_build_NAME`. These names are part of the stored format."""

    def __call__(self) -> None:
        """Do nothing. Pickle only checks that it is callable."""


class Saver(Pickler):
    """Pickles one value, in which each object in `links` becomes its key.

    Attributes:
        definitions: the classes, functions and modules in the value.
    """

    def __init__(self, links: Links = _NO_LINKS) -> None:
        super().__init__(protocol=4)
        self.definitions: list[Any] = []
        self._links = [*links.values()]
        self._keys = {id(value): key for key, value in reversed(list(links.items()))}
        self._tensors: dict[Any, Any] = {}  # The first tensor that was seen of each storage.
        self._copied_struct = self._copied_foreign_array = False

    def dumps(self, value: object) -> bytes:
        """Return the pickle of `value`."""
        self.dump(value)
        if self._copied_struct and self._copied_foreign_array:
            raise pickle.PicklingError("it holds MuJoCo's data inside another object, and views of that data")
        return self.file.getvalue()

    def persistent_id(self, value: Any) -> Any:
        return str(value) if type(value) is _Builder else self._keys.get(id(value))

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if isinstance(value, np.ndarray) and (value.base is not None or kind is np.memmap):
            return self._reduce_view(value)
        if isinstance(value, type | types.FunctionType | types.ModuleType):
            return self._reduce_definition(value)
        if (kind.__module__, kind.__name__) == ("torch", "Tensor"):
            return self._reduce_tensor(value)
        if kind is types.BuiltinFunctionType:
            self.definitions.append(value)
        if kind is types.MethodType and getattr(value.__self__, value.__name__, None) == value:
            return getattr, (value.__self__, value.__name__)
        if package(kind) == "multiprocessing" and not is_link(value):
            raise pickle.PicklingError("it leads to another process, which may have state of its own")
        if package(kind) in _INEXACT:
            raise pickle.PicklingError(f"{package(kind)} has no way to save a simulation exactly")
        if is_link(value):
            raise pickle.PicklingError("it is shared with other processes, and the factory did not make it")
        if (package(kind), kind.__name__) == ("pygame", "Surface"):
            pixels = sys.modules["pygame"].image.tobytes(value, "RGBA")
            return _Builder("surface"), (pixels, value.get_size(), value.get_flags(), value.get_bitsize())
        if getattr(getattr(kind, "__setstate__", None), "__qualname__", "") == "EzPickle.__setstate__":
            return _Builder("blank"), (kind,), vars(value), None, None, _Builder("attributes")
        if is_mujoco(value):
            self._copied_struct = True
            return reduce_mujoco(value)
        return super().reducer_override(value)

    def _reduce_definition(self, defined: Any) -> Any:
        self.definitions.append(defined)
        is_class = isinstance(defined, type)
        if package(defined) == "envpool_svc" and (
            is_class or find_ours(defined.__qualname__, sys.modules.get) is defined
        ):
            return _Builder("class"), ("envpool_svc", defined.__qualname__, None)
        reduced = super().reducer_override(defined)
        if not is_class or reduced is NotImplemented or defined.__module__ in ("builtins", "types"):
            return reduced
        definition = None
        with contextlib.suppress(Exception):
            definition = without_private_names(cloudpickle.dumps(original_of(defined)))
        return _Builder("class"), (package(defined), defined.__qualname__, definition)

    def _reduce_view(self, view: np.ndarray) -> Any:
        root = view
        while isinstance(root.base, np.ndarray):
            root = root.base
        if not view.size or view.dtype.hasobject:
            return NotImplemented
        is_foreign = type(root.base).__name__ == "PyCapsule" or package(type(root.base)) == "mujoco"
        if is_foreign or is_link(view):
            for link, name, array in self._linked_arrays:
                if np.may_share_memory(view, array):
                    return _Builder("field"), (link, name, *_place(view, array))
            if not is_foreign and view.flags.writeable:
                raise pickle.PicklingError(_NOT_MAPPED)
            self._copied_foreign_array |= is_foreign
        if type(view) is np.memmap:
            return np.array(view).__reduce__()
        if root is view or {type(root), type(view)} != {np.ndarray} or not root.flags.forc:
            return NotImplemented
        return _Builder("view"), (root, *_place(view, root))

    def _reduce_tensor(self, tensor: Any) -> Any:
        # A tensor pickles with all of its storage, so the first of each storage serves as the root.
        if tensor.requires_grad or str(tensor.layout) != "torch.strided" or not tensor.numel():
            return NotImplemented
        if not self._tensors:
            self._tensors = {_storage(each): each for each in self._links if type(each) is type(tensor)}
        if (root := self._tensors.setdefault(_storage(tensor), tensor)) is tensor:
            if is_link(tensor) and not tensor.is_shared():
                raise pickle.PicklingError(_NOT_MAPPED)
            # An env may share a tensor with no other process, as TorchRL's SerialEnv does. That is its state.
            return NotImplemented
        return _Builder("tensor"), (root, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    @functools.cached_property
    def _linked_arrays(self) -> list[tuple[Any, str | None, np.ndarray]]:
        found: list[Any] = []
        for link in self._links:
            if is_mujoco(link):
                found += [(link, *field) for field in mujoco_arrays(link)]
            elif is_link(link):
                with contextlib.suppress(TypeError, ValueError, BufferError):  # It may be no block of memory.
                    found.append((link, None, _memory_of(link)))
        return sorted(found, key=lambda field: -field[2].nbytes)


def _memory_of(shared: Any) -> np.ndarray:
    return np.frombuffer(getattr(shared, "buf", shared), np.uint8)


def _storage(tensor: Any) -> tuple[Any, ...]:
    return tensor.untyped_storage().data_ptr(), tensor.untyped_storage().nbytes(), tensor.device, tensor.dtype


def _place(view: np.ndarray, root: np.ndarray) -> tuple[Any, ...]:
    return view.ctypes.data - root.ctypes.data, view.shape, view.strides, view.dtype


class Trust:
    """What a Loader may build besides data.

    Args:
        is_total: lets it build and call anything.
        packages: those whose classes it may build.
        own: returns the classes, functions and modules that the env and its factory already use. A function
            may be given as a pair of its code and its globals.
    """

    def __init__(
        self, is_total: bool, packages: Iterable[str] = (), own: Callable[[], list[Any]] = list
    ) -> None:
        self.is_total, self._own = is_total, own
        self.packages = {"envpool_svc", "gymnasium", "tensordict", *packages}

    @functools.cached_property
    def own(self) -> list[Any]:
        """What the argument `own` returns. Most states never need it."""
        return self._own()

    @functools.cached_property
    def codes(self) -> dict[Any, tuple[types.CodeType, dict[str, Any]]]:
        """By `code_key`, the code that the env has, and the globals of each."""
        pairs = [(f.__code__, f.__globals__) if type(f) is types.FunctionType else f for f in self.own]
        pairs = [pair for pair in pairs if isinstance(pair, tuple)]
        return {code_key(each): (each, names) for code, names in pairs[::-1] for each in codes_in(code)}

    def covers(self, found: Any) -> bool:
        """Whether a state may hold this class, function or constant."""
        if isinstance(found, type):
            is_data = issubclass(found, np.generic | types.SimpleNamespace) or package(found) in self.packages
        elif isinstance(found, types.FunctionType):
            # The env may call it with values from the state, so a library's loose functions are left out.
            is_data = package(found) in self.packages and (
                "." in found.__qualname__ or is_users(found.__module__)
            )
        elif isinstance(found, types.ModuleType):
            is_data = found.__name__ in ("math", "numpy", "numpy.random", "random")
        else:
            is_data = isinstance(found, np.ufunc) or package(found) == "math" or not callable(found)
        return self.is_total or is_data or any(found is each for each in self.own)


class _Refused:
    """Stands for something that was not loaded. That is an error only if it is part of the final value."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __reduce__(self) -> Any:
        raise _refusal(self.what)


def _refusal(what: str) -> pickle.UnpicklingError:
    return pickle.UnpicklingError(
        f"it holds {what}, which is neither data nor part of the env. "
        "If you trust the state, pass trusted=True"
    )


class Loader(pickle._Unpickler):  # Only this, the Python one, lets a subclass check each call.
    """Loads what a Saver made. Unless the trust is total, it calls only functions that build data.

    Args:
        links: this process's objects for the keys in the Saver's `links`.
        python: the version of Python that made the pickle.
    """

    dispatch = dict(_STANDARD)  # noqa: RUF012
    stack: list[Any]

    def __init__(self, data: bytes, trust: Trust, links: Links, python: str) -> None:
        super().__init__(io.BytesIO(data))
        self._trust, self._links, self._python = trust, links, python
        self._callables: list[Any] = []
        self._own_functions: list[Any] = []
        self._refused: list[str] = []

    def load(self) -> Any:
        try:
            return super().load()
        except Exception:
            if self._refused:
                raise _refusal(self._refused[0]) from None
            raise

    def require_whole(self, value: object) -> None:
        """Raise UnpicklingError if something in `value` was refused."""
        if self._refused:
            Saver(self._links).dump(value)

    def persistent_load(self, key: Any) -> Any:
        if type(key) is str:
            return self._allowed(getattr(self, f"_build_{key}"))
        if key not in self._links:
            name = ".".join(map(str, key[1 + (key[0] == "path") :]))
            raise pickle.UnpicklingError(f"the env that was saved shared {name}, and this one does not")
        return self._links[key]

    def find_class(self, module: str, name: str) -> Any:
        top, trust = module.partition(".")[0], self._trust
        if (module, name) == REBUILD:
            return self._allowed(lambda kind, *arguments: self.persistent_load(kind)(*arguments))
        own = getattr(self, f"_as_{name.strip('_')}", None)
        if own and top in ("builtins", "pkgutil", "cloudpickle", "torch"):
            return self._allowed(own)
        if trust.is_total:
            return super().find_class(module, name)
        is_data, is_record = (name in names.get(top, "").split() for names in (_DATA, _RECORDS))
        is_known = is_data or is_record or top in trust.packages or top in ("numpy", "torch")
        # Importing a module runs its code.
        if module in sys.modules or (is_known and not module.endswith(".__main__")):
            found = super().find_class(module, name)
            if is_data and package(found).strip("_") in (top, "builtins", ""):
                return self._allowed(found)
            if is_record or trust.covers(found):
                return found
        return self._refuse(f"{module}.{name}")

    def _allowed(self, function: Any) -> Any:
        self._callables.append(function)
        return function

    def _refuse(self, what: str) -> _Refused:
        self._refused.append(what)
        return _Refused(what)

    def _load_call(self) -> None:
        arguments, function = self.stack.pop(), self.stack[-1]
        # A class that pickles as a call of itself says so by having its own `__reduce__`.
        is_reducing = isinstance(function, type) and (
            issubclass(function, enum.Enum) or function.__reduce__ is not object.__reduce__
        )
        if isinstance(function, _Refused):
            return
        if self._trust.is_total or is_reducing or any(function is each for each in reversed(self._callables)):
            self.stack[-1] = function(*arguments)
        else:
            self.stack[-1] = self._refuse(f"a call of {getattr(function, '__qualname__', 'an object')}")

    def _load_object(self) -> None:
        if isinstance(self.stack[-2], _Refused):
            self.stack.pop()
        else:
            _STANDARD[pickle.NEWOBJ[0]](self)

    def _load_state(self) -> None:
        if isinstance(self.stack[-2], _Refused | type | types.ModuleType | types.FunctionType):
            self.stack.pop()  # A state never changes the env's code.
        else:
            _STANDARD[pickle.BUILD[0]](self)

    dispatch[pickle.REDUCE[0]], dispatch[pickle.NEWOBJ[0]] = _load_call, _load_object  # type: ignore[assignment]
    dispatch[pickle.BUILD[0]] = _load_state  # type: ignore[assignment]
    # These are calls too, in protocols that we never write.
    del dispatch[pickle.INST[0]], dispatch[pickle.OBJ[0]]

    # Each `_as_NAME` takes the place of a function NAME of Python, cloudpickle or torch.

    def _as_getattr(self, owner: Any, name: str) -> Any:
        trust, kind = self._trust, owner if isinstance(owner, type) else type(owner)
        is_data = issubclass(
            kind, list | dict | set | random.Random | np.random.Generator | np.random.RandomState
        )
        is_covered = (
            is_data or package(kind) == "collections" or (package(kind) != "numpy" and trust.covers(kind))
        )
        if trust.is_total or (is_covered and not name.startswith("__")):
            return getattr(owner, name)
        held = (each for each in trust.own if type(each) is types.BuiltinFunctionType)
        method = next((each for each in held if each.__self__ is owner and each.__name__ == name), None)
        return method or self._refuse(f"the method {name} of a {kind.__name__}")

    def _as_resolve_name(self, name: str) -> Any:
        is_allowed = self._trust.is_total or name in GLOBAL_GENERATORS
        return pkgutil.resolve_name(name) if is_allowed else self._refuse(name)

    def _as_load_from_bytes(self, data: bytes) -> Any:
        return importlib.import_module("torch").load(io.BytesIO(data), weights_only=True)

    def _as_subimport(self, name: str) -> Any:
        if self._trust.is_total or (name in sys.modules and self._trust.covers(sys.modules[name])):
            return importlib.import_module(name)
        return self._refuse(f"the module {name}")

    def _as_builtin_type(self, name: str) -> Any:
        if name == "CodeType":
            return self._allowed(self._build_code)
        is_harmless = name in ("MethodType", "MappingProxyType", "NoneType", "SimpleNamespace")
        return (
            self._allowed(getattr(types, name)) if is_harmless or self._trust.is_total else self._refuse(name)
        )

    def _as_make_function(self, code: Any, namespace: Any, name: Any, defaults: Any, closure: Any) -> Any:
        """Return a function with the env's own code and globals. Stored code runs only if it is trusted."""
        if isinstance(code, _Refused):
            return code
        if own := self._trust.codes.get(code_key(code)):
            self._own_functions.append(types.FunctionType(*own, name, defaults, closure))
            return self._own_functions[-1]
        if self._trust.is_total:
            return types.FunctionType(
                code, namespace | {"__builtins__": __builtins__}, name, defaults, closure
            )
        return self._refuse(f"the code of the function {code.co_name}")

    def _as_function_setstate(self, function: Any, state: Any) -> None:
        attributes, slots = state
        if any(function is each for each in self._own_functions):
            vars(function).update(attributes)
            function.__defaults__, function.__kwdefaults__ = slots["__defaults__"], slots["__kwdefaults__"]
            for cell, saved in zip(function.__closure__ or (), slots["__closure__"] or (), strict=True):
                with contextlib.suppress(ValueError):  # The cell is empty.
                    cell.cell_contents = saved.cell_contents
        elif self._trust.is_total and not isinstance(function, _Refused):
            cloudpickle.cloudpickle._function_setstate(function, state)

    def _build_code(self, *arguments: Any) -> Any:
        if self._python != PYTHON:
            raise pickle.UnpicklingError(f"it holds a function that only Python {self._python} can run")
        return types.CodeType(*arguments)

    def _build_anchor(self, position: int) -> Any:
        return self.persistent_load(("anchor", position))  # Only format 1 has this builder, and "fill".

    def _build_view(self, root: np.ndarray, offset: int, shape: Any, strides: Any, dtype: Any) -> Any:
        if np.dtype(dtype).hasobject:
            raise pickle.UnpicklingError("it holds a view of memory as Python objects")
        return np.ndarray(shape, dtype, root, offset, strides)

    def _build_tensor(self, root: Any, *place: Any) -> Any:
        return root.as_strided(*place)

    def _build_field(self, link: Any, name: str | None, *place: Any) -> Any:
        return self._build_view(getattr(link, name) if name else _memory_of(link), *place)

    def _build_blank(self, kind: Any) -> Any:
        return kind if isinstance(kind, _Refused) else object.__new__(kind)

    def _build_attributes(self, blank: object, attributes: dict[str, Any]) -> None:
        if not isinstance(blank, types.ModuleType | types.FunctionType):
            vars(blank).update(attributes)

    def _build_fill(self) -> Any:
        return self._allowed(self._build_attributes)

    def _build_surface(self, pixels: bytes, size: tuple[int, int], flags: int, depth: int) -> Any:
        import pygame

        surface = pygame.Surface(size, flags & pygame.SRCALPHA, depth)
        # A new surface is all zeros, so the larger of two values is the saved one, and nothing is blended.
        surface.blit(pygame.image.frombytes(pixels, size, "RGBA"), (0, 0), None, pygame.BLEND_RGBA_MAX)
        return surface

    def _build_class(self, origin: str, name: str, definition: bytes | None) -> Any:
        """Return the class of that name that the env's own code uses, so that `isinstance` and enums work."""
        found = find_ours(name, sys.modules.get) if origin == "envpool_svc" else None
        for candidates in (lambda: self._trust.own, _all_classes):
            if found is None:
                classes = (each for each in candidates() if isinstance(each, type))
                found = next((k for k in classes if k.__qualname__ == name and package(k) == origin), None)
        if found is None and origin == "envpool_svc":
            found = find_ours(name)
        if found is not None and self._trust.covers(found):
            return found
        if definition is None and found is None:
            raise pickle.UnpicklingError(f"there is no class {name} here")
        return load_stored(definition or b"") if self._trust.is_total else self._refuse(f"{origin}.{name}")


def _all_classes() -> list[Any]:
    """Return every class in this process, with the newest subclasses first."""
    found = walk([(0, object)], lambda kind: enumerate(type.__subclasses__(kind)))
    return [each.value for each in found][::-1]
