import sys
from contextlib import closing

import pytest
import torch
import torchrl.envs
from tensordict import TensorDict
from tensordict.nn import TensorDictModule, TensorDictSequential
from torchrl import data, modules
from torchrl.envs import GymEnv, InitTracker, PendulumEnv, SerialEnv, StepCounter
from torchrl.envs.utils import check_env_specs as torchrl_check

from envpool_svc import AsyncEnvPool, EnvError, SpecError, TransformedEnv, check_env_specs
from envpool_svc.transforms import RewardScaling

# TorchRL repeats these at the root of a transition, and a pool does not.
FLAGS = ["done", "terminated", ("team", "done"), ("team", "terminated")]


class Team(torchrl.envs.EnvBase):
    """Two agents add their actions to their totals, and the episode ends on step 3."""

    def __init__(self):
        super().__init__()
        flag = data.Categorical(2, (2, 1), dtype=torch.bool)
        self.observation_spec = data.Composite(
            team=data.Composite(total=data.Unbounded((2, 1)), shape=(2,)),
            extra=data.Composite(count=data.Bounded(0, 3, (1,), dtype=torch.int64)),
            note=data.NonTensor((), example_data=""),
        )
        self.action_spec = data.Composite(team=data.Composite(action=data.Categorical(3, (2,)), shape=(2,)))
        self.reward_spec = data.Composite(team=data.Composite(reward=data.Unbounded((2, 1)), shape=(2,)))
        self.done_spec = data.Composite(done=flag[0], team=data.Composite(done=flag, shape=(2,)))

    def _reset(self, tensordict):
        return self.batch(torch.zeros(2, 1), torch.tensor([0]))

    def _step(self, tensordict):
        action = tensordict["team", "action"].float().unsqueeze(-1)
        after = self.batch(tensordict["team", "total"] + action, tensordict["extra", "count"] + 1)
        return after.set(("team", "reward"), action)

    def _set_seed(self, seed):
        pass

    def batch(self, total, count):
        team = TensorDict(total=total, done=total > 3, terminated=total > 3, batch_size=[2])
        flags = dict.fromkeys(["done", "terminated"], count == 3)
        return TensorDict(team=team, extra={"count": count}, note=f"step {count.item()}", **flags)


def team_policy(td):
    return td.set(("team", "action"), torch.tensor([1, 2]).expand(*td.shape, 2))


def counted():
    return GymEnv("CartPole-v1").append_transform(StepCounter(5)).append_transform(InitTracker())


def assert_has_all_of(ours, theirs):
    for key in theirs.keys(True, True):
        torch.testing.assert_close(ours[key], theirs[key], rtol=0, atol=0, msg=str(key))


def test_nested_keys_keep_their_places():
    with AsyncEnvPool(Team, 0, num_envs=2, validate="full") as pool:
        batch = pool.rollout(5, team_policy)
        assert pool.step([[0, 0]] * 2)["next", "team"].batch_size == (2, 2)
    assert_has_all_of(batch[1], Team().rollout(5, team_policy, break_when_any_done=False).exclude(*FLAGS))
    assert batch["next", "note"][0] == ["step 1", "step 2", "step 3", "step 1", "step 2"]
    assert batch["next", "reward"][0, :, 0].tolist() == [3] * 5


def test_one_hot_actions_and_the_envs_own_counters():
    with AsyncEnvPool(counted, 0) as pool:
        pool.reset(seed=0)
        batch = pool.rollout(7)[0]
        assert pool.step(batch["action"][:1])["next", "env_step_count"].item() == 3
    assert batch["action"].sum(-1).tolist() == [1] * 7
    assert batch["env_step_count"].tolist() == batch["step_count"].tolist()
    assert batch["next", "truncated"][:, 0].nonzero().tolist() == [[4]]


def test_state_keys_go_from_step_to_step():
    def push(td):
        return td.set("action", torch.ones(*td.shape, 1))

    alone = PendulumEnv()
    alone.set_seed(2)
    expected = alone.rollout(4, push)
    with AsyncEnvPool(PendulumEnv, 0) as pool:
        pool.reset(seed=2)
        assert_has_all_of(pool.rollout(4, push)[0]["next"], expected["next"])


@pytest.mark.parametrize("make", [Team, counted])
def test_the_torchrl_face_gives_back_what_serial_env_does(make):
    def policy(td):
        return team_policy(td) if make is Team else td.set("action", torch.tensor([[0, 1], [1, 0]]))

    theirs = SerialEnv(2, make)
    with closing(AsyncEnvPool(make, 0, num_envs=2).as_torchrl()) as ours:
        torchrl_check(ours)
        assert (ours.action_key, ours.reward_key) == (theirs.action_key, theirs.reward_key)
        assert type(ours.full_action_spec[ours.action_key]) is type(theirs.full_action_spec[ours.action_key])
        for env in (ours, theirs):
            env.set_seed(1)
        assert_has_all_of(*(env.rollout(8, policy, break_when_any_done=False) for env in (ours, theirs)))


@pytest.mark.parametrize("make", [Team, counted])
def test_the_checker_and_transforms_take_it(make):
    assert check_env_specs(make(), steps=12).episodes >= 2
    assert TransformedEnv(make(), RewardScaling(scale=2)).check_env_specs(steps=12).episodes >= 2


@pytest.mark.parametrize("kind", ["lstm", "gru"])
def test_a_recurrent_state_goes_on_when_its_primer_is_in_the_factory(kind):
    sizes = {"input_size": 3, "hidden_size": 4}
    if kind == "lstm":
        module, key = (
            modules.LSTMModule(**sizes, in_key="observation", out_key="features"),
            "recurrent_state_h",
        )
    else:
        keys = {"in_keys": ["observation", "memory", "is_init"], "out_keys": ["features", ("next", "memory")]}
        module, key = modules.GRUModule(**sizes, **keys), "memory"
    policy = TensorDictSequential(module, TensorDictModule(lambda x: x[:, :1], ["features"], ["action"]))

    def make():
        env = GymEnv("Pendulum-v1").append_transform(StepCounter(3)).append_transform(InitTracker())
        return env.append_transform(module.make_tensordict_primer())

    theirs = SerialEnv(2, make)
    with closing(AsyncEnvPool(make, 0, num_envs=2).as_torchrl()) as ours, torch.no_grad():
        torchrl_check(ours)
        for env in (ours, theirs):
            env.set_seed(1)
        assert_has_all_of(*(env.rollout(7, policy, break_when_any_done=False) for env in (ours, theirs)))
        ours.pool.reset()
        batch = ours.pool.rollout(3, policy)
    assert batch[key].any() and torch.equal(batch[key][:, 1:, 0], batch["features"][:, :-1])


def test_a_declared_key_that_is_missing_is_named():
    env = Team()
    env.observation_spec = env.observation_spec.clone().set("ghost", data.Unbounded((1,)))
    with pytest.raises(SpecError, match="ghost"):
        check_env_specs(env, steps=3)


def test_a_new_pool_loads_the_state_of_a_serial_env_before_any_reset():
    def make():
        return AsyncEnvPool(lambda num_envs: SerialEnv(num_envs, PendulumEnv), 0, num_envs=2, batched=True)

    with make() as saved, make() as loaded:
        saved.rollout(2)
        loaded.load_state_dict(saved.state_dict())
        assert (loaded.rollout(3) == saved.rollout(3)).all()


def test_a_batched_env_is_refused():
    with pytest.raises(EnvError, match="already vectorised"):
        AsyncEnvPool(lambda: SerialEnv(2, Team), 0)
    with AsyncEnvPool(Team, 0) as pool, pytest.raises(TypeError, match="already vectorised"):
        check_env_specs(pool)


def test_only_what_needs_torchrl_refuses_an_older_one(tmp_path, monkeypatch):
    record = tmp_path / "torchrl-0.9.2.dist-info"
    record.mkdir()
    (record / "METADATA").write_text("Name: torchrl\nVersion: 0.9.2\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "envpool_svc.pool.interop.torchrl", raising=False)
    words = "needs TorchRL 0.15 or later, but 0.9.2 is installed"
    with pytest.raises(EnvError, match=f"A TorchRL env {words}"):
        AsyncEnvPool(Team, 0)
    with pytest.raises(EnvError, match=f"A TorchRL env {words}"):
        AsyncEnvPool(lambda num_envs: SerialEnv(num_envs, Team), 0, num_envs=2, batched=True)
    with AsyncEnvPool("CartPole-v1", 0) as pool:
        assert pool.rollout(2).shape == (1, 2)
        with pytest.raises(ImportError, match=rf"as_torchrl\(\) {words}"):
            pool.as_torchrl()
