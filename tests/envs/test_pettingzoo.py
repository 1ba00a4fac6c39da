import functools
import re
import runpy
import sys
import threading
from contextlib import closing

import numpy as np
import pytest
import torch
from gymnasium import spaces
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils.conversions import turn_based_aec_to_parallel

from envpool_svc import AsyncEnvPool, EnvError, ReplayBuffer, SpecError, TransformedEnv, check_env_specs
from envpool_svc.envs._adapt import adapt
from envpool_svc.specs import Binary
from envpool_svc.transforms import (
    ActionChunks,
    CatFrames,
    RewardClipping,
    RewardScaling,
    RewardSum,
    StepCounter,
)
from tests.envs.foreign import Knockout, Shifts, Talkers
from tests.processes import ROOT

# The dev extra has mpe2 from Python 3.11.
simple_spread_v4 = pytest.importorskip("mpe2.simple_spread_v4")
simple_tag_v4 = pytest.importorskip("mpe2.simple_tag_v4")


def ones(td):
    return td.set(("agents", "action"), torch.ones(len(td), 3, dtype=torch.int64))


def test_agents_that_leave_and_join_keep_their_slots():
    with AsyncEnvPool(Shifts, 1, num_envs=2, validate="full") as pool:
        batch = pool.rollout(5, ones)
        assert pool.get_attr("received")[0] == [{"early": 1, "steady": 1}]
        assert pool.stats().to_dict()["steps"] == 10
    now, after = batch[0], batch[0]["next"]
    assert now["agents", "acts"].int().tolist() == [[1, 1, 0], [0, 1, 0], [0, 1, 1], [0, 1, 1], [1, 1, 0]]
    assert after["agents", "mask"].int().tolist() == [[1, 1, 0], [0, 1, 1], [0, 1, 1], [0, 1, 1], [1, 1, 0]]
    assert after["agents", "observation", "observation"][1].tolist() == [[0, 0], [2, 2], [2, 3]]
    assert after["agents", "observation", "action_mask"][1].tolist() == [[0, 0, 0], [1, 0, 1], [1, 0, 1]]
    assert after["agents", "reward"][:3, :, 0].tolist() == [[11, 21, 0], [0, 21, 30], [0, 21, 31]]
    assert after["reward"][:3].tolist() == [[32], [51], [52]]
    assert after["agents", "terminated"][:, :, 0].nonzero().tolist() == [[0, 0], [4, 0]]
    assert after["agents", "truncated"][:, :, 0].nonzero().tolist() == [[3, 1], [3, 2]]
    assert after["truncated"][:, 0].tolist() == after["done"][:, 0].tolist() == [0, 0, 0, 1, 0]
    assert not after["terminated"].any()
    assert (now["state"][:, 0].tolist(), after["state"][:, 0].tolist()) == ([0, 1, 2, 3, 0], [1, 2, 3, 4, 1])


def test_every_way_to_step_gives_groups_their_agent_dimension():
    with AsyncEnvPool(Shifts, 0, num_envs=2, extra_keys="carry") as pool:
        td = pool.rand_action(pool.reset(seed=0))
        batches = [td, *pool.step_and_maybe_reset(td)]
        td = pool.rand_action(batches[-1]).set(("agents", "logits"), torch.ones(2, 3, 5))
        pool.send(td)
        batches += pool.recv(2)
        batches.append(pool.step({"agents": {"action": [[0, 1, 2]] * 2}})["next"])
    assert [batch["agents"].batch_size for batch in batches] == [(2, 3)] * 6
    assert batches[3]["agents", "logits"].shape == (2, 3, 5)


def test_a_rollout_gives_groups_their_agent_dimension():
    with AsyncEnvPool(Shifts, 0, num_envs=2) as pool:
        batch = pool.rollout(5)
    assert batch["agents"].batch_size == batch["next", "agents"].batch_size == (2, 5, 3)


def test_simple_tag_equals_the_env_run_alone():
    def make():
        return simple_tag_v4.parallel_env(max_cycles=4, continuous_actions=True)

    with AsyncEnvPool(make, 0) as pool:
        groups = pool.get_attr("group_map")[0]
        pool.reset(seed=3)
        with pytest.raises(SpecError, match="adversary/action"):
            pool.step(torch.zeros(1, 4, 5))
        batch = pool.rollout(7)
    assert groups == {"adversary": ["adversary_0", "adversary_1", "adversary_2"], "agent": ["agent_0"]}
    slots = {agent: (group, slot) for group, agents in groups.items() for slot, agent in enumerate(agents)}
    env = make()
    env.reset(seed=3)
    for step in batch[0]:
        actions = {agent: step[group, "action"][slot].numpy() for agent, (group, slot) in slots.items()}
        observations, rewards, *_ = env.step(actions)
        for agent, (group, slot) in slots.items():
            assert np.array_equal(step["next", group, "observation"][slot], observations[agent])
            assert step["next", group, "reward"][slot].item() == np.float32(rewards[agent])
        assert np.array_equal(step["next", "state"], env.state())
        assert step["next", "truncated"].item() == (not env.agents)
        if not env.agents:
            env.reset()
    buffer = ReplayBuffer(16)
    buffer.extend(batch)
    assert buffer.sample(5)["next", "adversary", "reward"].shape == (5, 3, 1)


def test_groups_that_share_a_stem_take_their_first_agents_name():
    class Mixed(Talkers):
        possible_agents = ["p_0", "p_1", "p_2", "judge"]

        def observation_space(self, agent):
            return spaces.Discrete({"p_1": 3, "judge": 4}.get(agent, 2))

    assert adapt(Mixed()).group_map == {"p_0": ["p_0", "p_2"], "p_1": ["p_1"], "judge": ["judge"]}


def test_text_takes_the_side_channel():
    with AsyncEnvPool(Talkers, 0) as pool:
        td = pool.reset(seed=0)
        assert "state" not in td
        assert [list(words) for words in td["agents", "observation"]] == [["a", "b"]]
        transition = pool.step([["hi", "ho"]])
        assert [list(words) for words in transition["next", "agents", "observation"]] == [["hi", "ho"]]
        assert pool.rollout(2).shape == (1, 2)


@pytest.mark.parametrize("make", [Shifts, Talkers, simple_spread_v4.parallel_env, simple_tag_v4.parallel_env])
def test_the_checker_passes(make):
    assert check_env_specs(make(), steps=30).steps == 30


@pytest.mark.parametrize(
    ("at", "spoil", "key", "found"),
    [
        (
            0,
            lambda given: given["steady"].update(observation=[1.0]),
            "agents/observation/observation",
            "a list of 1",
        ),
        (0, lambda given: given.update(stranger=given["steady"]), "observation", "stranger"),
        (1, lambda given: given.update(steady=None), "agents/reward", "None"),
        (1, lambda given: given.update(steady=np.nan), "reward/agents/reward", "NaN"),
        (2, lambda given: given.update(steady="no"), "agents/terminated", "'no'"),
    ],
)
def test_an_agents_bad_value_is_found(at, spoil, key, found):
    class Spoilt(Shifts):
        def step(self, actions):
            result = super().step(actions)
            spoil(result[at])
            return result

    with pytest.raises(SpecError) as raised:
        check_env_specs(Spoilt(), steps=9)
    assert any(problem.key == key and found in problem.found for problem in raised.value.problems)
    with AsyncEnvPool(Spoilt, 0, validate="full") as pool, pytest.raises(SpecError, match=found):
        pool.rollout(1)


def test_transforms_work_on_each_agent_and_the_total_follows():
    def make():
        frames = CatFrames(2, in_keys=[("agents", "observation", "observation")])
        rewards = [RewardScaling(scale=0.5), RewardClipping(0, 10), RewardSum()]
        return TransformedEnv(Shifts(), [frames, *rewards, StepCounter(2)])

    check_env_specs(make(), steps=9)
    assert TransformedEnv(Shifts(), CatFrames(2)).observation_spec["agents", "mask"].shape == (3,)
    with AsyncEnvPool(make, 0) as pool:
        after = pool.rollout(2, ones)[0]["next"]
    assert after["agents", "observation", "observation"][0, 1].tolist() == [0, 2, 1, 2]
    assert after["agents", "reward"][:, :, 0].tolist() == [[5.5, 10, 0], [0, 10, 10]]
    assert after["reward"][:, 0].tolist() == [15.5, 20]
    assert after["info", "episode_reward"].tolist() == [15.5, 35.5]
    assert after["truncated"][:, 0].tolist() == [False, True]


def test_through_the_torchrl_and_gymnasium_faces():
    from torchrl.envs.utils import check_env_specs as torchrl_check

    with closing(AsyncEnvPool(Shifts, 0, num_envs=2).as_torchrl()) as env:
        torchrl_check(env, break_when_any_done="both")
        assert (env.reward_key, env.action_key) == (("agents", "reward"), ("agents", "action"))
        batch = env.rollout(6, ones, break_when_any_done=False)
        assert batch["state"][0, :, 0].tolist() == [0, 1, 2, 3, 0, 1]
        envs = env.pool.as_gymnasium()
        assert envs.reset()[0]["agents"]["mask"].shape == (2, 3)
        assert envs.step({"agents": {"action": np.ones((2, 3))}})[1].tolist() == [32, 32]


@pytest.mark.parametrize("converted", [False, True])
def test_a_turn_based_game_equals_the_game_played_alone(converted):
    def make():
        return turn_based_aec_to_parallel(tictactoe_v3.env()) if converted else tictactoe_v3.env()

    with AsyncEnvPool(make, 0, validate="full") as pool:
        pool.reset(seed=0)
        pool.rollout(1)
        state, batch = pool.state_dict(), pool.rollout(60)
        pool.load_state_dict(state)
        assert (pool.rollout(60) == batch).all()
        pool.reset(seed=0)
        batch = pool.rollout(60)[0]
    game = tictactoe_v3.raw_env()  # It has no wrapper that forgives an illegal move.
    game.reset()
    for step in batch:
        slot = game.possible_agents.index(game.agent_selection)
        assert step["agents", "acts"].tolist() == [slot == 0, slot == 1]
        assert np.array_equal(
            step["agents", "observation", "observation"][slot], game.last()[0]["observation"]
        )
        game.step(step["agents", "action"][slot].item())
        assert step["next", "agents", "reward"][:, 0].tolist() == list(game.rewards.values())
        assert step["next", "terminated"].item() == all(game.terminations.values())
        if step["next", "done"]:
            assert not step["next", "agents", "acts"].any()
            game.reset()
    assert batch["next", "agents", "reward"].abs().sum() > 6
    assert check_env_specs(tictactoe_v3.raw_env(), steps=40).episodes >= 4


def test_a_player_who_is_out_is_reported_once_and_masks_may_be_in_the_infos():
    with AsyncEnvPool(Knockout, 0, info_keys={"action_mask": Binary((3, 4))}) as pool:
        batch = pool.rollout(5)[0]
        assert pool.get_attr("agent_selection") == ["b"]
    assert batch["agents", "acts"].int().argmax(-1).tolist() == [0, 1, 0, 1, 0]
    assert batch["agents", "action"][batch["agents", "acts"]].tolist() == [0, 1, 2, 3, 0]
    assert batch["next", "agents", "terminated"][..., 0].nonzero().tolist() == [
        [0, 2],
        [3, 0],
        [3, 1],
        [4, 2],
    ]
    assert batch["next", "agents", "reward"][:2, :, 0].tolist() == [[1, 0, -1], [0, 1, 0]]
    assert batch["next", "done"][:, 0].tolist() == [0, 0, 0, 1, 0]


def test_chunks_add_up_each_agents_rewards_and_flags():
    def policy(td):
        return td.set(("agents", "action"), torch.ones(1, 3, 3, dtype=torch.int64))

    with AsyncEnvPool(lambda: TransformedEnv(Shifts(), ActionChunks(3)), 0) as pool:
        after = pool.rollout(2, policy)[0]["next"]
    assert after["agents", "reward"][..., 0].tolist() == [[11, 63, 61], [0, 21, 31]]
    assert after["reward"][:, 0].tolist() == [135, 52]
    assert after["agents", "done"][..., 0].tolist() == [[1, 0, 0], [0, 1, 1]]


def test_the_example_learns_to_beat_a_random_player(request, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["self_play.py", "--rounds=25", "--num-envs=12", "--num-workers=0"])
    request.addfinalizer(functools.partial(torch.set_num_threads, torch.get_num_threads()))
    with torch.random.fork_rng():
        runpy.run_path(str(ROOT / "scripts" / "self_play.py"))
    # A random player who moves first wins 58% of games.
    assert int(re.search(r"first.*?(\d+)% won", capsys.readouterr().out)[1]) > 70


def test_set_attr_reaches_the_env_inside_pettingzoos_wrappers():
    with AsyncEnvPool(lambda: simple_spread_v4.parallel_env(max_cycles=9), 0) as pool:
        pool.set_attr("max_cycles", 2)
        assert pool.rollout(4)["next", "truncated"].flatten().tolist() == [False, True] * 2


def test_possible_agents_are_required():
    with pytest.raises(SpecError, match="possible_agents"):
        adapt(type("Open", (Talkers,), {"possible_agents": []})())


@pytest.mark.parametrize("state", [None, property(lambda env: 0)])
def test_an_attribute_named_state_is_not_the_state_method(state):
    env = adapt(type("Keeper", (Talkers,), {"state": state})())
    assert list(env.reset()[0]) == list(env.observation_spec) == ["agents"]


def stateless(error, copyable=True):
    class Stateless(Shifts):
        def state(self):
            raise error

    env = Stateless()
    env.lock = None if copyable else threading.Lock()
    return env


@pytest.mark.parametrize("copyable", [True, False])
def test_an_env_whose_state_raises_runs_without_it(copyable):
    error = AttributeError(f"no state here, {copyable}")
    with pytest.warns(UserWarning, match="no state here.*runs without the key 'state'"):
        with AsyncEnvPool(lambda: stateless(error, copyable), 0, num_envs=2) as pool:
            batch = pool.rollout(3, ones)
    assert "state" not in batch and batch["next", "reward"][0, :, 0].tolist() == [32, 51, 52]


@pytest.mark.filterwarnings("error")
def test_a_state_that_is_not_implemented_is_left_out_quietly():
    assert "state" not in adapt(stateless(NotImplementedError())).observation_spec


def test_a_state_that_raises_on_some_steps_is_an_error_whose_remedy_works():
    class Falling(Shifts):
        def state(self):
            return super().state() + 1 // (self.count != 4)

    with AsyncEnvPool(Falling, 0) as pool:
        assert pool.rollout(3, ones)["next", "state"][0, :, 0].tolist() == [2, 3, 4]
        with pytest.raises(EnvError, match=r"ZeroDivisionError.*`env.unwrapped.state = None`"):
            pool.rollout(1, ones)
    env = Falling()
    env.unwrapped.state = None
    assert "state" not in adapt(env).observation_spec


def test_looking_for_a_state_does_not_reset_the_env():
    env = Shifts()
    assert "state" in adapt(env).observation_spec and not hasattr(env, "count")


def test_a_group_may_not_take_the_name_of_the_state():
    class Countries(Shifts):
        possible_agents = ["state_0", "citizen_0"]

        def action_space(self, agent):
            return spaces.Discrete(len(agent))

        def state(self):
            return np.zeros(1, np.float32)

    with pytest.raises(SpecError, match="group 'state'.*Rename"):
        adapt(Countries())
