import pytest
import torch

from envpool_svc import AsyncEnvPool, SpecError, check_env_specs
from envpool_svc.specs import NonTensor
from tests.agents.envs import Agent

MESSAGE = {"role": "user", "content": "hi"}
VALUES = [
    ["a", "b" * 200_000],
    [[MESSAGE], [MESSAGE, MESSAGE]],
    [[1, 2], [3]],
    [[1, 2], [3, 4]],
    [[], []],
    [7, 8],
    [MESSAGE, {"other": 1}],
    [None, (1, 2)],
]


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("is_in_place", [False, True])
def test_values_pass_unchanged_however_the_policy_gives_them(num_workers, is_in_place):
    if is_in_place:
        pytest.importorskip("tensordict", "0.10", reason="an older TensorDict refuses a ragged list")
    with AsyncEnvPool(Agent, num_workers, num_envs=2) as pool:
        assert pool.observation_spec == pool.action_spec == NonTensor()
        for values in VALUES:

            def in_place(td, values=values):
                td["action"] = values

            returning = (lambda td, v=values: v, lambda td, v=values: {"action": v})
            for policy in [in_place] if is_in_place else returning:
                first = pool.reset(options=[{"first": value} for value in values])
                batch = pool.rollout(1, policy)[:, 0]
                for found in (first["observation"], batch["action"], batch["next", "observation"]):
                    assert repr(list(found)) == repr(values)


@pytest.mark.filterwarnings("ignore:You are setting a list")
@pytest.mark.parametrize("values", [["a"], ["a", "bc"], [MESSAGE, None], [[MESSAGE], [{}]], [["a"], ["b"]]])
def test_a_list_has_one_value_per_env_with_any_tensordicts_defaults(values):
    def policy(td):
        td["action"] = td["next", "memory"] = values

    with AsyncEnvPool(Agent, 0, num_envs=len(values)) as pool:
        pool.reset(options={})
        batch = pool.rollout(2, policy)[:, 1]
    for found in (batch["action"], batch["next", "observation"], batch["memory"]):
        assert repr(list(found)) == repr(values)


def test_a_list_of_tensors_stays_tensors():
    with AsyncEnvPool(Agent, 0, num_envs=2) as pool:
        pool.reset(options={})
        _, td = pool.step_and_maybe_reset([torch.arange(2), torch.arange(3)])
    assert [type(each) for each in td["observation"]] == [torch.Tensor] * 2


def test_random_actions_need_an_action_space():
    with AsyncEnvPool(Agent, 0) as pool:
        td = pool.reset(options={})
        for call in (
            lambda: pool.rand_action(td),
            lambda: pool.rollout(1),
            lambda: next(pool.episodes(None, [{}])),
        ):
            with pytest.raises(SpecError, match="no `action_space`"):
                call()


def test_the_checker_notes_missing_spaces_and_steps_with_a_policy():
    class Short(Agent):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=seed, options={"length": 3})

    report = check_env_specs(Short(), steps=6, policy=lambda observation: "go")
    assert (report.steps, report.episodes) == (6, 2)
    assert ["observation_space" in report.notes[0], "action_space" in report.notes[1]] == [True, True]
