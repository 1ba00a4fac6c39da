import itertools

import numpy as np
import pytest
import tensordict
import torch
from gymnasium import spaces
from tensordict import TensorDict

from envpool_svc import AsyncEnvPool, SchemaKeyError, SpecError
from envpool_svc.common import minor_version
from tests.toy_envs import CountingEnv, Echo


@pytest.fixture
def pool():
    with AsyncEnvPool(CountingEnv, 0, num_envs=3) as pool:
        pool.reset()
        yield pool


def with_action(pool, action):
    return pool.observe().set("action", action)


FORMS = {
    "list": lambda pool: [2, 0, 1],
    "column": lambda pool: np.array([[2], [0], [1]], np.int32),
    "tensor": lambda pool: torch.tensor([2, 0, 1], dtype=torch.uint8),
    "list of tensors": lambda pool: list(torch.tensor([2, 0, 1])),
    "whole floats with grad": lambda pool: with_action(pool, torch.tensor([2.0, 0, 1], requires_grad=True)),
    "bfloat16": lambda pool: with_action(pool, torch.tensor([2, 0, 1], dtype=torch.bfloat16)),
    "column in a batch": lambda pool: with_action(pool, torch.tensor([[2], [0], [1]])),
    "strided": lambda pool: with_action(pool, torch.tensor([2, 9, 0, 9, 1])[::2]),
    "no batch size": lambda pool: TensorDict(action=torch.tensor([2, 0, 1])),
    "dict": lambda pool: {"action": [2, 0, 1]},
    "lazy stack": lambda pool: TensorDict.lazy_stack(with_action(pool, torch.tensor([2, 0, 1])).unbind(0)),
}


@pytest.mark.parametrize("form", FORMS)
def test_ordinary_forms_of_actions_work_alike(pool, form):
    transition, _ = pool.step_and_maybe_reset(FORMS[form](pool))
    assert transition["action"].dtype == torch.int64
    assert transition["action"].tolist() == transition["next", "observation"][:, 2].tolist() == [2, 0, 1]
    assert transition["observation"][:, 0].tolist() == [0, 0, 0]


@pytest.mark.parametrize(
    ("space", "actions", "kind"),
    [
        (spaces.Discrete(3), np.array([[1], [2]]), np.int64),
        (spaces.Box(-1, 1, (2,)), np.zeros((2, 2)), np.ndarray),
        (spaces.Box(-1, 1, ()), [0.5, 0.5], np.ndarray),
        (spaces.MultiBinary(2), torch.ones(2, 2, dtype=torch.bool), np.ndarray),
        (spaces.Tuple([spaces.Discrete(2), spaces.MultiDiscrete([2, 3])]), ([0, 1], [[1, 2], [0, 0]]), tuple),
        (spaces.Dict({1: spaces.Discrete(2)}), {1: [0, 1]}, dict),
        (spaces.Dict(a=spaces.Discrete(2)), [{"a": 0}, {"a": 1}], dict),
    ],
)
def test_the_env_gets_a_member_of_its_space(space, actions, kind):
    with AsyncEnvPool(lambda: Echo(space), 0, num_envs=2) as pool:
        pool.reset()
        pool.step(actions)
        assert all(type(action) is kind and action in space for action in pool.get_attr("last_action"))


@pytest.mark.parametrize(
    ("make_input", "key", "found", "envs"),
    [
        (lambda pool: [0, 99, 0], "action", "99", [1]),
        (lambda pool: with_action(pool, torch.tensor([-1, 0, 3])), "action", "-1", [0, 2]),
        (lambda pool: [0, 0, 0.5], "action", "0.5", [2]),
        (lambda pool: [0, float("nan"), 0], "action", "NaN", [1]),
        (lambda pool: [0, float("inf"), 0], "action", "inf", [1]),
        (lambda pool: [0, 0], "action", "int64 [2]", []),
        (lambda pool: 1, "action", "int64 []", []),
        (lambda pool: [0, [1], 0], "action", "a list of 3 that is ragged or not numeric", []),
        (lambda pool: with_action(pool, torch.eye(3)), "action", "float32 [3, 3]", []),
        (lambda pool: with_action(pool, [0] * 3).set("env_index", [0, 1, 1]), "env_index", "1 repeated", [1]),
        (lambda pool: with_action(pool, [0] * 3).set("env_index", [0, 1, -1]), "env_index", "-1", []),
        (lambda pool: with_action(pool, [0] * 3).set("env_index", [0.5, 1, 2]), "env_index", "float 0.5", []),
        (lambda pool: with_action(pool, [0] * 3).unsqueeze(0), "batch_size", "[1, 3]", []),
    ],
)
@pytest.mark.parametrize("call", ["step_and_maybe_reset", "send"])
def test_a_bad_input_is_refused_before_anything_is_sent(pool, call, make_input, key, found, envs):
    with pytest.raises(SpecError) as caught:
        getattr(pool, call)(make_input(pool))
    assert [(problem.key, problem.found) for problem in caught.value.problems] == [(key, found)]
    assert caught.value.env_indices == envs
    assert pool.step([1, 1, 1])["next", "observation"][:, 0].tolist() == [1, 1, 1]


@pytest.mark.parametrize("width", [2, 200])
def test_a_box_action_may_leave_its_bounds_but_not_be_nan(width):
    with AsyncEnvPool(lambda: Echo(spaces.Box(-1, 1, (width,))), 0, num_envs=2) as pool:
        pool.reset()
        actions = np.full((2, width), 7.0, np.float32)
        actions[0, :2] = np.inf, -np.inf
        assert pool.step(actions)["next", "observation"].tolist() == actions.tolist()
        actions[1, 1] = np.nan
        with pytest.raises(SpecError, match="for env 1\n.*\n  found     NaN"):
            pool.step(actions)


def test_an_integer_action_never_wraps_around():
    with AsyncEnvPool(lambda: Echo(spaces.Box(0, 9, (1,), np.uint8)), 0) as pool:
        pool.reset()
        with pytest.raises(SpecError, match="uint8 holds\n  found     256"):
            pool.step([[256]])


def test_each_env_is_held_to_its_own_choices():
    with AsyncEnvPool(lambda env_index: Echo(spaces.Discrete(2 + env_index)), 0, num_envs=2) as pool:
        assert pool.rollout(50)["action"].amax(1).tolist() == [1, 2]
        assert pool.step([1, 2])["action"].tolist() == [1, 2]
        with pytest.raises(SpecError, match=r"for env 0\n  expected  a value in 0\.\.1"):
            pool.step([2, 2])


def test_a_misspelt_key_shows_the_schema_and_never_replays_an_action(pool):
    _, td = pool.step_and_maybe_reset([1, 1, 1])
    td["actoin"] = torch.ones(3, dtype=torch.int64)
    with pytest.raises(SchemaKeyError, match="'actoin'. Did you mean 'action'") as caught:
        pool.step(td)
    assert str(pool.schema) in str(caught.value)
    assert isinstance(caught.value, KeyError) and caught.value.schema is pool.schema
    with pytest.raises(SchemaKeyError, match="(?s)unknown key 'actoin'.*extra_keys='carry'"):
        pool.step(pool.rand_action(td))
    assert pool.get_attr("count") == [1, 1, 1]


@pytest.mark.parametrize("extra_keys", ["raise", "carry"])
def test_a_transition_is_no_input(extra_keys):
    with AsyncEnvPool(CountingEnv, 0, extra_keys=extra_keys) as pool:
        transition = pool.step(pool.rand_action(pool.reset()))
        for wrong in (transition, transition["next"], pool.rand_action(transition["next"].clone())):
            with pytest.raises(SchemaKeyError, match="observe"):
                pool.step(wrong)


@pytest.mark.parametrize("first_ready", [False, True])
def test_the_root_holds_the_callers_values_and_carried_keys_come_back(first_ready):
    with AsyncEnvPool(CountingEnv, 0, num_envs=3, extra_keys="carry") as pool:
        td = pool.rand_action(pool.reset())[[2, 0]]
        td["observation"] = td["observation"].double() + 0.5
        td["log_prob"] = torch.tensor([0.25, 0.75], requires_grad=True) * 2
        td["next", "memory", "h"] = torch.tensor([[1.0], [2.0]])
        if first_ready:
            pool.send(td)
            td.exclude("log_prob").zero_()
            transition, following = (
                batch[batch["env_index"].argsort(descending=True)] for batch in pool.recv(2)
            )
        else:
            transition, following = pool.step_and_maybe_reset(td)
    assert transition["observation"].tolist() == [[0.5, 2.5, -0.5], [0.5, 0.5, -0.5]]
    assert transition["log_prob"].tolist() == [0.5, 1.5] and not transition["log_prob"].requires_grad
    assert transition["next", "memory", "h"].tolist() == following["memory", "h"].tolist() == [[1], [2]]
    assert following["memory", "h"].data_ptr() != transition["next", "memory", "h"].data_ptr()
    assert "log_prob" not in following


def test_a_key_that_only_some_sends_had_is_zero_in_the_others_and_never_stale():
    with AsyncEnvPool(CountingEnv, 0, num_envs=2, extra_keys="carry") as pool:
        td = pool.rand_action(pool.reset())
        pool.send(td.clone().set("value", [5.0, 6.0]))
        pool.recv(2)
        pool.send(td[:1].set("value", [7.0]))
        with pytest.raises(SpecError, match="'value'"):
            pool.send(td[1:].set("value", [[1, 2]]))
        pool.send(td[1:])
        assert pool.recv(2)[0]["value"].tolist() == [7, 0]
        pool.send(td)
        assert "value" not in pool.recv(2)[0]
        pool.send(td.clone().set("value", [[1, 2], [3, 4]]))
        assert pool.recv(2)[0]["value"].tolist() == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"num_workers": -1}, ValueError, "num_workers must be at least 0"),
        ({"num_workers": 2.0}, TypeError, "num_workers must be an integer"),
        ({"num_workers": 3, "num_envs": 2}, ValueError, "3 workers need at least as many envs"),
        ({"num_envs": 2, "env_kwargs": [{}]}, ValueError, "env_kwargs has 1 entries"),
        ({"validate": "all"}, ValueError, "validate must be 'shape' or 'full'"),
        ({"start_method": "fork"}, ValueError, "start_method must be"),
        ({"step_timeout": 0}, ValueError, "step_timeout must be a positive"),
        ({"num_workers": 0, "max_restarts": 1}, ValueError, "need worker processes"),
        ({"num_workers": 0, "step_timeout": 1}, ValueError, "need worker processes"),
        ({"make_env": CountingEnv()}, TypeError, "Pass a function that builds the env"),
        ({"make_env": []}, ValueError, "num_envs must be at least 1"),
    ],
)
def test_bad_arguments_are_named(options, error, text):
    with pytest.raises(error, match=text):
        AsyncEnvPool(**{"make_env": CountingEnv, **options})


def test_nested_actions_and_strings_come_as_a_dict_or_a_tensordict():
    space = spaces.Dict(move=spaces.Discrete(9), say=spaces.Text(4))
    with AsyncEnvPool(lambda: Echo(space), 0, num_envs=2) as pool:
        td = pool.rand_action(pool.reset(seed=0))
        forms = [td, td["action"]]
        if minor_version(tensordict.__version__) >= (0, 9):  # Before that, `to_dict` raises on strings.
            forms += td.to_dict(), td["action"].to_dict()
        for form in forms:
            seen = pool.step(form)["next", "observation"]
            assert seen["move"].equal(td["action", "move"]) and list(seen["say"]) == list(td["action", "say"])


@pytest.mark.parametrize("endless", [lambda: range(10**15), itertools.count])
def test_endless_indices_and_seeds_are_refused_before_they_are_listed(pool, endless):
    with pytest.raises(SpecError, match=r"(?s)indices in 0\.\.2.*found +3"):
        pool.reset(env_indices=endless())
    with pytest.raises(ValueError, match="seed has (1000000000000000|more) entries, but 3 envs"):
        pool.reset(seed=endless())
