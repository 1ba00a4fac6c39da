import gc
from contextlib import closing
from functools import partial
from pathlib import Path

import gymnasium
import pytest
import torch
import torchrl.envs
from gymnasium import spaces
from tensordict import TensorDict
from tensordict.nn import TensorDictModule
from torchrl.collectors import Collector
from torchrl.envs import Compose, EnvBase, GymWrapper, InitTracker, RewardSum, SerialEnv, StepCounter
from torchrl.envs import TransformedEnv as Transformed
from torchrl.envs.utils import check_env_specs

from envpool_svc import AsyncEnvPool, EnvError, PoolStateError, SchemaKeyError, SpecError
from tests.interop.samples import Fragile, Gated, Sampler, uneven
from tests.toy_envs import CountingEnv


def face(make_env, num_envs=3, workers=0, **options):
    return closing(AsyncEnvPool(make_env, workers, num_envs=num_envs, **options).as_torchrl())


def wrapped(make_env):
    return GymWrapper(make_env(), categorical_action_encoding=True)


def makers(count=3):
    return [partial(wrapped, partial(uneven, index)) for index in range(count)]


def assert_same(ours, theirs):
    ours, theirs = (batch.exclude("env_index").flatten_keys().to_dict() for batch in (ours, theirs))
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def choose(observation):
    total = observation.sum(-1)
    return total.long() % 2, total + 0.5, total.unsqueeze(-1) + 1


policy = TensorDictModule(choose, ["observation"], ["action", "value", ("next", "memory")])


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-1, 1, (2,)),
        spaces.Discrete(3, start=-1),
        spaces.Dict(
            a=spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.MultiBinary(2)]), b=spaces.Discrete(2)
        ),
        spaces.Dict(image=spaces.Box(0, 255, (2, 2), "uint8"), order=spaces.Text(5)),
    ],
)
def test_passes_torchrls_checker(space):
    with face(partial(Sampler, space), info_keys=["x"]) as env:
        assert isinstance(env, EnvBase)
        env.set_seed(0)
        check_env_specs(env, break_when_any_done="both")


def test_each_env_has_its_own_bounds():
    with face(lambda env_index: Sampler(spaces.Box(0, env_index + 1, (1,)))) as env:
        assert env.action_spec.high.tolist() == [[1], [2], [3]]


@pytest.mark.parametrize("until", [{"break_when_any_done": False}, {"break_when_all_done": True}, {}])
@pytest.mark.parametrize("transformed", [False, True])
def test_rollouts_equal_serial_envs(transformed, until):
    def rollout(env):
        if transformed:
            env = Transformed(env, Compose(StepCounter(3), RewardSum(), InitTracker()))
        return env.rollout(9, policy, **until)

    with face(uneven) as env:
        assert_same(rollout(env), rollout(SerialEnv(3, makers())))


def test_collector_gives_what_it_gives_on_serial_env():
    def collected(env):
        env = Transformed(env, Compose(StepCounter(), RewardSum(), InitTracker()))
        collector = Collector(env, policy, frames_per_batch=18, total_frames=36)
        batches = [batch.clone() for batch in collector]
        collector.shutdown()
        return torch.cat(batches, 1)

    with face(uneven, workers=2) as env:
        ours = collected(env)
        assert env.is_closed
    assert ours["next", "step_count"][1, :, 0].tolist() == [1, 2, 3] * 4
    assert_same(ours, collected(SerialEnv(3, makers())))


@pytest.mark.parametrize("static_seed", [False, True])
@pytest.mark.parametrize("as_torchrl_env", [False, True])
def test_set_seed_equals_serial_envs(static_seed, as_torchrl_env):
    make = partial(gymnasium.make, "CartPole-v1")
    theirs = SerialEnv(3, partial(wrapped, make))
    with face(partial(wrapped, make) if as_torchrl_env else make) as ours:
        assert ours.set_seed(7, static_seed) == theirs.set_seed(7, static_seed)
        assert_same(*(env.rollout(40, policy, break_when_any_done=False) for env in (ours, theirs)))


def test_a_reset_mask_resets_only_those_envs():
    with face(CountingEnv) as env:
        td = env.step_mdp(env.step(env.reset().set("action", torch.ones(3, dtype=torch.int64))))
        td = env.reset(td.set("_reset", torch.tensor([[False], [True], [False]])), level=2)
        assert td["observation"][:, 0].tolist() == [1, 0, 1]
        assert [resets[1:] for resets in env.pool.get_attr("resets")] == [[], [(None, {"level": 2})], []]
        assert env.pool.stats().steps == 3


def test_bad_input_and_errors_leave_it_usable():
    with face(Fragile) as env:
        td = env.reset()
        with pytest.raises(SchemaKeyError, match="misspelt as 'actoin'"):
            env.step(td.copy().set("actoin", torch.zeros(3)))
        with pytest.raises(SpecError, match="0..2"):
            env.step(td.set("action", torch.tensor([0, 0, 9])))
        with pytest.raises(EnvError, match=r"(?s)fragile.*dropped. reset\(\) resumes.$"):
            env.step(td.set("action", torch.tensor([0, 2, 0])))
        with pytest.raises(PoolStateError, match=r"Call reset\(\) first"):
            env.step(td)
        with pytest.raises(PoolStateError, match="envs 0, 2: .* out of date"):
            env.reset(td.set("_reset", torch.tensor([[False], [True], [False]])))
        td = env.reset()
        assert env.step(td.set("action", torch.tensor([1, 1, 1])))["next", "reward"].sum() == 3


def test_a_step_that_is_lost_with_its_automatic_reset_needs_a_reset_of_all_envs():
    class Once(CountingEnv):
        def reset(self, **arguments):
            observation = super().reset(**arguments)
            assert self.index == 0 or len(self.resets) != 2
            return observation

    with face(lambda env_index: Once(9 - 8 * env_index, env_index=env_index), 2) as env:
        td = env.reset()
        with pytest.raises(EnvError):
            env.step_and_maybe_reset(env.rand_action(td.clone()))
        with pytest.raises(PoolStateError, match="env 0: .* out of date"):
            env.reset(td.set("_reset", torch.tensor([[False], [True]])))
        assert env.step(env.rand_action(env.reset()))["next", "observation"][:, 0].tolist() == [1, 1]


def test_a_restart_is_a_truncation_that_says_so():
    with face(Fragile, 2, workers=1, max_restarts=1) as env:
        transition, td = env.step_and_maybe_reset(env.reset().set("action", torch.tensor([0, 2])))
        assert (
            transition["next", "restarted"].tolist() == transition["next", "truncated"].tolist() == [[0], [1]]
        )
        assert td["observation"][:, 0].tolist() == [1, 0]
        assert not td["restarted"].any()


def test_list_of_kwargs_holds_each_envs_own_keywords():
    each = [{"seed": 5}, {"seed": 9, "level": 1}, {"options": {"level": 2}}]
    with face(CountingEnv) as env:
        td = env.reset(list_of_kwargs=each)
        env.reset(td.set("_reset", torch.tensor([[False], [True], [False]])), list_of_kwargs=each, dark=True)
        assert env.pool.get_attr("resets") == [
            [(5, None)],
            [(9, {"level": 1}), (9, {"level": 1, "dark": True})],
            [(None, {"level": 2})],
        ]
        with pytest.raises(ValueError, match="2 entries, but there are 3 envs"):
            env.reset(list_of_kwargs=each[:2])


def test_dropping_a_face_leaves_the_pool_open():
    with AsyncEnvPool(CountingEnv, 0) as pool:
        for make_face in (pool.as_gymnasium, pool.as_sb3, pool.as_torchrl):
            make_face()
        gc.collect()
        assert pool.get_attr("count") == [0]


def script_for_their_pool(env):
    """Uses every async method, and waits for all that it sent, so that its results are repeatable."""
    env.async_reset_send(env_index=[0, 1, 2])
    td = env.async_reset_recv(min_get=3)
    results = [td.clone()]
    for _ in range(5):
        td = policy(td)
        env.async_step_and_maybe_reset_send(td[2:])
        env.async_step_and_maybe_reset_send(td[:2])
        transition, td = env.async_step_and_maybe_reset_recv(min_get=3)
        results += [transition.clone(), td.clone()]
    env.async_reset_send(env_index=1)
    one = policy(env.async_reset_recv(env_index=1))
    env.async_step_send(one, env_index=1)
    env.async_step_send(policy(td[2:]))
    results += [env.async_step_recv(min_get=1), env.async_step_recv(env_index=1)]
    td = policy(env.reset())
    env.async_step_send(td[1:])
    return [*results, env.async_step_recv(2)]


def test_async_methods_equal_those_of_torchrls_pool():
    with (
        closing(torchrl.envs.AsyncEnvPool(makers(), backend="threading")) as theirs,
        face(uneven) as ours,
    ):
        for our, their in zip(script_for_their_pool(ours), script_for_their_pool(theirs), strict=True):
            assert our.batch_size == their.batch_size
            assert our["env_index"] == their["env_index"]
            assert_same(our, their)


def test_recv_gives_the_first_ready_and_a_timeout_loses_nothing(tmp_path):
    with face(partial(Gated, tmp_path / "gate"), workers=3) as env:
        td = policy(env.reset())
        td["env_index"] = range(3)
        env.async_step_send(td)
        with pytest.raises(PoolStateError, match="async_step_recv"):
            env.async_step_send(td[:1], [0])
        with pytest.raises(PoolStateError, match="for ever"):
            env.async_step_and_maybe_reset_recv()
        with pytest.raises(TimeoutError, match="Still stepping"):
            env.async_step_recv(3, timeout=0.05)
        first, second = (env.async_step_recv(max_get=1)["env_index"] for _ in range(2))
        assert sorted(first + second) == [1, 2]
        env.async_step_send(TensorDict(action=torch.tensor([2]), batch_size=[1]), [1])
        (tmp_path / "gate").touch()
        both = env.async_step_recv(2)
        assert (both["env_index"], both["value"].tolist()) == ([0, 1], [-0.5, 0])


def test_an_async_error_keeps_the_other_results():
    with face(Fragile) as env:
        env.async_step_send(env.reset().set("action", torch.tensor([1, 2, 0])))
        with pytest.raises(EnvError, match=r"(?s)fragile.*async_reset_send\(env_index="):
            env.async_step_recv(3)
        assert env.async_step_recv(2)["env_index"] == [0, 2]
        env.async_reset_send(env_index=[1])
        assert env.async_reset_recv()["env_index"] == [1]


def test_a_refused_async_reset_leaves_no_result_to_receive():
    with face(CountingEnv) as env:
        env.reset()
        with closing(env.pool.stream(1)) as stream:
            next(stream)
            with pytest.raises(PoolStateError, match="stream is open"):
                env.async_reset_send()
        with pytest.raises(PoolStateError, match="for ever"):
            env.async_reset_recv()


def test_results_dropped_by_a_failed_step_do_not_answer_a_later_send():
    with face(Fragile, 2) as env:
        td = env.reset()
        with pytest.raises(EnvError):
            env.step(td.set("action", torch.tensor([0, 2])))
        env.async_reset_send(env_index=1)
        env.async_reset_recv(env_index=1)
        with pytest.raises(PoolStateError, match="env 0: the last step's results were dropped"):
            env.async_step_send(TensorDict(action=torch.tensor([1]), batch_size=[1]), [0])
        env.async_reset_send(env_index=0)
        env.async_reset_recv(env_index=0)
        for index in (1, 0, 0):
            env.async_step_send(TensorDict(action=torch.tensor([1]), batch_size=[1]), [index])
            transition = env.async_step_recv()
        assert transition["next", "observation"].tolist() == [[2, 0, 1]]


def test_faces_of_a_closed_pool_do_not_keep_the_segment_mapped():
    def segments():
        return {
            line.split()[4]
            for line in Path("/proc/self/maps").read_text().splitlines()
            if "memfd:envpool" in line
        }

    before = segments()
    with AsyncEnvPool(CountingEnv, 1) as pool:
        makers = pool.as_gymnasium, pool.as_sb3, pool.as_torchrl
        faces = [make() for make in makers]
        for each in faces:
            each.reset()
        assert segments() - before
    assert not segments() - before
    for call in (*makers, *(each.reset for each in faces), lambda: faces[0].step([0])):
        with pytest.raises(PoolStateError, match="closed"):
            call()
