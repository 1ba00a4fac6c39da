"""Pickles an env's attributes so that they fit into another env, and keep what plain pickling loses.

Plain pickling would copy the layers and simulators that the attributes refer to, cut views off from their
arrays and tensors, rebuild an `EzPickle` from its arguments, and make a second class of each class from
`__main__`.
"""

from __future__ import annotations

import contextlib
import functools
import io
import pickle
import sys
import types
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import cloudpickle
import numpy as np

from envpool_svc.common import unpickle
from envpool_svc.envs.snapshots import _mujoco
from envpool_svc.envs.snapshots._attributes import package

# What these simulators pickle, if anything, lacks their contacts or lies in another process.
_INEXACT = frozenset({"Box2D", "pymunk", "pybullet", "pybullet_utils"})


def rebuild(kind: str, *arguments: Any) -> Any:
    """Stands in a pickle for `Loader._rebuild_KIND`. Saved states hold this name, and those kinds."""
    raise pickle.UnpicklingError("A snapshot is loaded by load_state_dict(), and not by pickle.")


class Saver(cloudpickle.Pickler):
    """Pickles one value, in which each of `anchors` becomes its position in that list.

    Attributes:
        classes: the classes in the value.
        has_bytecode: whether it has a function that cannot be imported.
    """

    def __init__(self, anchors: Sequence[Any]) -> None:
        self._file = io.BytesIO()
        super().__init__(self._file, protocol=4)
        self.classes: list[type] = []
        self.has_bytecode = False
        self._positions = {id(anchor): at for at, anchor in enumerate(anchors)}
        self._structs = [anchor for anchor in anchors if _mujoco.is_struct(anchor)]
        self._tensors: dict[Any, Any] = {}  # The first tensor that was seen of each storage.
        self._copied_struct = self._copied_foreign_array = False

    def dumps(self, value: object) -> bytes:
        """Return the pickle of `value`."""
        self.dump(value)
        if self._copied_struct and self._copied_foreign_array:
            raise pickle.PicklingError("it holds MuJoCo's data inside another object, and views of that data")
        return self._file.getvalue()

    def reducer_override(self, value: Any) -> Any:
        kind = type(value)
        if id(value) in self._positions:
            return rebuild, ("anchor", self._positions[id(value)])
        if kind is np.ndarray:
            return NotImplemented if value.base is None else self._reduce_view(value)
        if isinstance(value, type):
            return self._reduce_class(value)
        if (kind.__module__, kind.__name__) == ("torch", "Tensor"):
            return self._reduce_tensor(value)
        if package(kind) in _INEXACT:
            raise pickle.PicklingError(f"{package(kind)} has no way to save a simulation exactly")
        if (package(kind), kind.__name__) == ("pygame", "Surface"):
            pixels = sys.modules["pygame"].image.tobytes(value, "RGBA")
            return rebuild, ("surface", pixels, value.get_size(), value.get_flags(), value.get_bitsize())
        if getattr(getattr(kind, "__setstate__", None), "__qualname__", "") == "EzPickle.__setstate__":
            return rebuild, ("blank", kind), vars(value), None, None, _Fill()
        self._copied_struct |= _mujoco.is_struct(value)
        self.has_bytecode |= kind is types.CodeType
        return super().reducer_override(value)

    def _reduce_class(self, kind: type) -> Any:
        self.classes.append(kind)
        if package(kind) == "envpool_svc":
            # Our private modules may move between releases.
            return rebuild, ("class", "envpool_svc", kind.__qualname__, None)
        reduced = super().reducer_override(kind)
        if reduced is NotImplemented or kind.__module__ == "builtins":
            return reduced
        definition = None
        with contextlib.suppress(Exception):
            definition = cloudpickle.dumps(kind)
        return rebuild, ("class", package(kind), kind.__qualname__, definition)

    def _reduce_view(self, view: np.ndarray) -> Any:
        root = view
        while isinstance(root.base, np.ndarray):
            root = root.base
        if not view.size or view.dtype.hasobject:
            return NotImplemented
        if type(root.base).__name__ == "PyCapsule" or package(type(root.base)) == "mujoco":
            for struct, name, array in self._struct_arrays:
                if np.may_share_memory(view, array):
                    return rebuild, ("field", struct, name, *_place(view, array))
            self._copied_foreign_array = True
        if root is view or type(root) is not np.ndarray or not root.flags.forc:
            return NotImplemented
        return rebuild, ("view", root, *_place(view, root))

    def _reduce_tensor(self, tensor: Any) -> Any:
        # A tensor pickles with all of its storage, so the first of each storage serves as the root.
        if tensor.requires_grad or str(tensor.layout) != "torch.strided" or not tensor.numel():
            return NotImplemented
        storage = tensor.untyped_storage()
        key = storage.data_ptr(), storage.nbytes(), tensor.device, tensor.dtype
        if (root := self._tensors.setdefault(key, tensor)) is tensor:
            return NotImplemented
        return rebuild, ("tensor", root, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())

    @functools.cached_property
    def _struct_arrays(self) -> list[tuple[Any, str, np.ndarray]]:
        return [(struct, *field) for struct in self._structs for field in _mujoco.arrays(struct)]


class _Fill:
    """Pickles as the function that sets an object's attributes without calling its `__setstate__`."""

    def __call__(self, blank: object, attributes: dict[str, Any]) -> None:
        vars(blank).update(attributes)

    def __reduce__(self) -> Any:
        return rebuild, ("fill",)


class Loader(pickle.Unpickler):
    """Loads what a Saver made. `own_classes` returns the classes in the env that is being restored."""

    def __init__(self, data: bytes, anchors: Sequence[Any], own_classes: Callable[[], list[type]]) -> None:
        super().__init__(io.BytesIO(data))
        self._anchors, self._own_classes = anchors, own_classes

    def find_class(self, module: str, name: str) -> Any:
        if name == "rebuild" and module.startswith(("envpool_svc.", "envpool_workers.")):
            return lambda kind, *arguments: getattr(self, f"_rebuild_{kind}")(*arguments)
        return super().find_class(module, name)

    def _rebuild_anchor(self, position: int) -> Any:
        return self._anchors[position]

    def _rebuild_view(self, root: np.ndarray, offset: int, shape: Any, strides: Any, dtype: Any) -> Any:
        return np.ndarray(shape, dtype, root, offset, strides)

    def _rebuild_tensor(self, root: Any, *place: Any) -> Any:
        return root.as_strided(*place)

    def _rebuild_field(self, struct: Any, name: str, *place: Any) -> Any:
        return self._rebuild_view(getattr(struct, name), *place)

    def _rebuild_blank(self, kind: type) -> Any:
        return object.__new__(kind)

    def _rebuild_fill(self) -> Any:
        return _Fill()

    def _rebuild_surface(self, pixels: bytes, size: tuple[int, int], flags: int, depth: int) -> Any:
        import pygame

        surface = pygame.Surface(size, flags & pygame.SRCALPHA, depth)
        # A new surface is all zeros, so the larger of two values is the saved one, and nothing is blended.
        surface.blit(pygame.image.frombytes(pixels, size, "RGBA"), (0, 0), None, pygame.BLEND_RGBA_MAX)
        return surface

    def _rebuild_class(self, origin: str, name: str, definition: bytes | None) -> Any:
        """Return the class of that name that the env's own code uses, so that `isinstance` and enums work."""
        found = [kind for kind in _all_classes() if kind.__qualname__ == name and package(kind) == origin]
        if len(found) > 1:
            found = [kind for kind in self._own_classes() if kind in found] or found
        if not found and definition is None:
            raise pickle.UnpicklingError(f"there is no class {name} here")
        return found[-1] if found else unpickle(definition or b"")


def _place(view: np.ndarray, root: np.ndarray) -> tuple[Any, ...]:
    return view.ctypes.data - root.ctypes.data, view.shape, view.strides, view.dtype


def _all_classes() -> Iterator[type]:
    seen, classes = set(), [object]
    for kind in classes:
        yield kind
        for child in type.__subclasses__(kind):
            if id(child) not in seen:
                seen.add(id(child))
                classes.append(child)
