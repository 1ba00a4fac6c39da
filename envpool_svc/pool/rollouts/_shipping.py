"""Takes a policy to the workers as it is at this moment, with all that its code reads.

Functions travel by value. Modules and classes exist in the worker already, where the envs use them too. So
the values that the policy reads in them travel beside it, and are put in place only while it runs.
"""

from __future__ import annotations

import functools
import importlib
import traceback
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from tensordict import TensorDictBase
from tensordict.nn import composite_lp_aggregate, set_composite_lp_aggregate
from tensordict.nn.probabilistic import interaction_type, set_interaction_type

from envpool_svc.common import numbered, plain, unpickle
from envpool_svc.errors import EnvPoolError
from envpool_svc.objects import arrays
from envpool_svc.objects.code import function_in, is_users, name_of, names_in
from envpool_svc.objects.parts import MISSING, SCALARS, defaults_of, set_part
from envpool_svc.objects.pickler import global_generators
from envpool_svc.pool.rollouts._policy_pickler import PolicyPickler, is_users_class
from envpool_svc.pool.rollouts._policy_state import PolicyState
from envpool_svc.process.captures import unpicklable

_KEPT_CALLS = (0, 1, 16)  # The inputs of these calls are kept for the trials of PolicyState.
_MAX_NAMES_SHOWN = 4


class ShippedPolicy:
    """A policy on its way to the workers. Until it has been written out, it still shares the live weights.

    Raises:
        TypeError: the policy cannot be pickled. The message names it, and what it holds that cannot.
    """

    def __init__(self, policy: Any) -> None:
        for is_lenient in (False, True):
            try:
                self._data = (pickler := PolicyPickler(is_lenient)).dump_policy(policy)
                break
            except Exception as error:
                if is_lenient:
                    remedy = "Keep that object out of the policy, or leave in_workers off."
                    raise unpicklable(f"The policy {name_of(policy)}", policy, error, remedy) from error
        self._imports = sorted(pickler.imports)
        self._regions, self._spans = arrays.merge(pickler.buffers)
        self._modes = _Modes.current()

    def load(self, envs: range) -> LoadedPolicy:
        """Return the policy in the worker of `envs`, or raise EnvPoolError."""
        try:
            for name in self._imports:
                importlib.import_module(name)
            spans = arrays.split(self._regions.__getitem__, self._spans)
            policy, values, more_values = unpickle(self._data, spans)
        except Exception as error:
            raise _failure("cannot be unpickled", error, envs) from error
        return LoadedPolicy(policy, values + more_values, self._modes, envs)


class LoadedPolicy:
    """A policy in a worker, for one rollout. It runs with autograd off, and its errors are EnvPoolErrors."""

    def __init__(self, policy: Any, values: list[tuple[Any, str, Any]], modes: _Modes, envs: range) -> None:
        self._envs, self._calls = envs, 0
        self._inputs: list[TensorDictBase] = []
        self._policy = modes.wrap(policy)
        # Making this context costs several times as much as entering it again.
        with (no_grad := torch.set_grad_enabled(False)):
            self._no_grad = no_grad
        places = {(id(owner), name): (_Place(owner, name), value) for owner, name, value in values}
        self._values: dict[Any, Any] = {"policy": policy, **dict(places.values())}
        self._places = [place for place, value in places.values() if not place.can_stay(value)]
        self._state = PolicyState(self._values, global_generators())

    def __call__(self, batch: TensorDictBase) -> Any:
        if self._calls in _KEPT_CALLS:
            self._inputs.append(batch.clone())
        self._calls += 1
        try:
            with self._no_grad:
                return self._call_with_own_values(batch) if self._places else self._policy(batch)
        except (Exception, SystemExit) as error:
            raise _failure("raised", error, self._envs) from error

    def check_state(self, before_call: Callable[[], object]) -> None:
        """Raise EnvPoolError if the policy has changed its own state. Do not call the policy afterwards.

        This may call the policy a few more times. `before_call` lets the worker show that it makes progress.
        """
        trials: list[Any] = [functools.partial(self._output, batch, before_call) for batch in self._inputs]
        if names := trials and self._state.changed_names(trials):
            more = " and more" * (len(names) > _MAX_NAMES_SHOWN)
            message = (
                f"The policy changed its own state in the worker of {numbered('env', self._envs)}, where "
                f"that change would be lost: {', '.join(names[:_MAX_NAMES_SHOWN])}{more}.\n"
                "Keep each env's state in carried keys, as in td['next', 'memory']. Draw from torch's or "
                "NumPy's global generator, put modules in eval mode, and advance schedules between rollouts. "
                "Or run the policy in this process, with rollout(..., groups=2).\nThe pool is still usable."
            )
            raise EnvPoolError(plain(message), self._envs)

    def _call_with_own_values(self, batch: TensorDictBase) -> Any:
        places, own = self._places, self._values
        theirs = {place: place.get() for place in places}
        try:
            _put(places, own)
            answer = self._policy(batch)
            for place in places:
                own[place] = place.get()
            return answer
        finally:
            try:
                _put(places, theirs)
            except KeyboardInterrupt:
                _put(places, theirs)  # Without workers, these are the caller's own values.
                raise

    def _output(self, kept: TensorDictBase, before_call: Callable[[], object]) -> Any:
        from envpool_svc.envs.internal import borrowed_generators  # The caller need not import Gymnasium.

        before_call()
        batch = kept.clone()
        try:
            with borrowed_generators(), self._no_grad:
                answer = self._call_with_own_values(batch)
        except (Exception, SystemExit) as error:
            return type(error).__name__
        answer = batch if answer is None else answer
        return answer.to_dict() if isinstance(answer, TensorDictBase) else answer


class _Place:
    """One name in a class, or among the globals of a module."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name = owner, name
        self.get = functools.partial((owner if type(owner) is dict else vars(owner)).get, name, MISSING)
        self.set = functools.partial(set_part, owner, name)

    def can_stay(self, value: Any) -> bool:
        """Whether the worker's own value can stand in for `value`."""
        owner, theirs = self._owner, self.get()
        if type(value) in SCALARS and type(theirs) is type(value) and theirs == value:
            # The policy or an env may go on to change a value of the user's, but hardly a package's constant.
            return not (is_users(owner["__name__"]) if type(owner) is dict else is_users_class(owner))
        return _is_same_code(theirs, value)

    def __str__(self) -> str:
        owner = self._owner
        return f"{owner['__name__'] if type(owner) is dict else owner.__name__}.{self._name}"


def _put(places: list[_Place], values: dict[Any, Any]) -> None:
    for place in places:
        if place.get() is not (value := values[place]):
            place.set(value)


def _is_same_code(theirs: Any, own: Any) -> bool:
    """Whether two values are the same module, class or method, and hold nothing that could change.

    Such a value need not be put in place, which for a class would empty Python's caches at every call.
    """
    if theirs is own:
        return isinstance(own, types.ModuleType | type | property | classmethod) or callable(own)
    if type(theirs) is not type(own) or (type(own) is property and (own.fset or theirs.fset)):
        return False
    theirs, own = function_in(theirs), function_in(own)
    if type(own) is not types.FunctionType or getattr(theirs, "__code__", None) != own.__code__:
        return False
    is_method = "." in own.__qualname__ and own.__code__.co_freevars in ((), ("__class__",))
    defaults, names = [defaults_of(each) for each in (theirs, own)], names_in(own.__code__)
    are_scalars = all(type(value) in SCALARS for each in defaults for value in each.values())
    if not is_method or vars(own) or vars(theirs) or not are_scalars or defaults[0] != defaults[1]:
        return False
    read = {name: own.__globals__[name] for name in names.globals & own.__globals__.keys()}
    reads_same = all(
        theirs.__globals__.get(name) is value and type(value) not in SCALARS for name, value in read.items()
    )
    return theirs.__globals__ is own.__globals__ or (reads_same and not names.stored)


def _failure(what: str, error: BaseException, envs: range) -> EnvPoolError:
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals is globals():
        frames = frames.tb_next
    text = "".join(traceback.format_exception(type(error), error, frames))
    where = f"in the worker of {numbered('env', envs)}"
    return EnvPoolError(plain(f"The policy {what} {where}:\n{text}The pool is still usable."), envs)


class _Modes(NamedTuple):
    """The global settings that change what a policy computes, as they are at one moment."""

    interaction: Any  # Whether TorchRL's policies sample their actions or take the mode.
    sums_log_probs: bool
    default_dtype: torch.dtype
    autocast: torch.dtype | None

    @classmethod
    def current(cls) -> _Modes:
        autocast = torch.get_autocast_dtype("cpu") if torch.is_autocast_enabled("cpu") else None
        return cls(interaction_type(), composite_lp_aggregate(True), torch.get_default_dtype(), autocast)

    def wrap(self, policy: Callable[[Any], Any]) -> Callable[[Any], Any]:
        """Return `policy`, made to run in these modes. The envs beside it keep the worker's own."""
        if self == (own := self.current()):
            return policy

        def in_modes(batch: Any) -> Any:
            torch.set_default_dtype(self.default_dtype)
            try:
                with (
                    set_interaction_type(self.interaction),
                    set_composite_lp_aggregate(self.sums_log_probs),
                    torch.autocast("cpu", self.autocast, enabled=self.autocast is not None),
                ):
                    return policy(batch)
            finally:
                torch.set_default_dtype(own.default_dtype)

        return in_modes
