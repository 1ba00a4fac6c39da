"""A transition's root is a copy of the input, whatever the caller has done to that."""

import numpy as np
import pytest
import torch
from gymnasium import spaces

from envpool_svc import AsyncEnvPool, SpecError
from envpool_svc.pool.tensors import _inputs
from tests.pool.test_data import same
from tests.toy_envs import CountingEnv, Echo


def share_then_write(td):
    td["observation"].share_memory_().numpy()[:] = 7


EDITS = {
    "in place": lambda td: td["observation"].mul_(2),
    "through NumPy": lambda td: td["step_count"].numpy().fill(9),
    "unsqueezed": lambda td: td["is_init"].unsqueeze_(-1),
    "transposed": lambda td: td["observation"].t_(),
    "new data": lambda td: setattr(td["observation"], "data", torch.ones(3, 3)),
    "moved to shared memory": share_then_write,
    "another tensor": lambda td: td.set("observation", td["observation"].double() + 1),
    "with grad": lambda td: td["observation"].requires_grad_(),
    "bfloat16": lambda td: td.set("observation", td["observation"].bfloat16()),
}


@pytest.fixture
def pool():
    with AsyncEnvPool(CountingEnv, 0, num_envs=3, env_kwargs={"episode_length": 2}) as pool:
        yield pool


def test_an_input_with_the_keys_of_the_last_is_read_by_compiled_code(monkeypatch):
    space = spaces.Dict(a=spaces.Discrete(3), b=spaces.Dict(c=spaces.Box(-1, 1, (2,))))
    with AsyncEnvPool(lambda: Echo(space), 0, num_envs=2) as pool:
        _, td = pool.step_and_maybe_reset(pool.rand_action(pool.reset()))
        monkeypatch.delattr(_inputs, "flatten")
        transition, following = pool.step_and_maybe_reset(pool.rand_action(td))
    assert same(transition["action"], following["observation"])


def test_keys_may_hold_any_text():
    key = "it's \\ a\n{key}\""
    with AsyncEnvPool(lambda: Echo(spaces.Dict({key: spaces.Discrete(3)})), 0, extra_keys="carry") as pool:
        td = pool.reset()
        for _ in range(2):
            transition, td = pool.step_and_maybe_reset(pool.rand_action(td).set(key, torch.ones(1)))
    assert transition[key] == 1 and transition["action", key] == td["observation", key]


@pytest.mark.parametrize("edit", EDITS)
def test_a_rollouts_root_is_what_the_policy_made_of_its_input(pool, edit):
    given = []

    def policy(td):
        EDITS[edit](td.set("action", torch.tensor([1, 2, 0])))
        given.append(td.detach().clone())

    assert same(pool.rollout(3, policy).exclude("next"), torch.stack(given, 1))


@pytest.mark.parametrize("edit", EDITS)
def test_the_root_holds_a_copy_of_whatever_the_caller_made_of_its_input(pool, edit):
    _, td = pool.step_and_maybe_reset(pool.reset().set("action", torch.tensor([2, 0, 1])))
    EDITS[edit](td.set("action", torch.tensor([1, 2, 0])))
    expected = td.detach().clone()
    transition, _ = pool.step_and_maybe_reset(td)
    td.detach().zero_()
    assert same(transition.exclude("next"), expected)
    assert not transition["observation"].requires_grad
    assert transition["next", "observation"].tolist() == [[2, 0, 1], [2, 1, 2], [2, 2, 0]]


@pytest.mark.parametrize("action", [[0, 1, 3], [0, -1, 2], [0.0, 0.5, 1.0], [[0, 1]] * 3])
def test_a_bad_choice_is_refused_before_anything_is_sent(pool, action):
    with pytest.raises(SpecError, match="Nothing was sent"):
        pool.step_and_maybe_reset(pool.reset().set("action", torch.tensor(action)))
    assert pool.get_attr("count") == [0, 0, 0]


def test_one_action_is_not_broadcast_to_all_envs(pool):
    td = pool.reset().set("action", torch.tensor([1, 1, 1]))
    td["action"].resize_(1)
    with pytest.raises(SpecError):
        pool.step_and_maybe_reset(td)


def test_large_observations_that_are_kept_never_change():
    with AsyncEnvPool(lambda: Echo(spaces.Box(0, 255, (1 << 16,), np.uint8)), 2) as pool:
        td, kept = pool.reset(), []
        for step in range(1, 12):
            transition, td = pool.step_and_maybe_reset(td.set("action", torch.full((2, 1 << 16), step)))
            if step % 3 == 0:
                kept.append(
                    (transition["observation"][1], transition["next", "observation"], td["observation"])
                )
    found = [[leaf.unique().tolist() for leaf in leaves] for leaves in kept]
    assert found == [[[step - 1], [step], [step]] for step in (3, 6, 9)]
