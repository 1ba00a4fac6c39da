import json
import pickle
import random
import threading

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces

from envpool_svc import SpecError, TransformedEnv, check_env_specs
from envpool_svc.envs.checking import inspect_env
from envpool_svc.specs import Bounded, Composite, NonTensor, Unbounded
from envpool_svc.transforms import ObservationNorm
from tests.envs.samples import Counter, Echo, TwoGoals

FIELDS = ("observation", "reward", "terminated", "truncated", "info")


class Broken(Counter):
    """Returns the given values in place of the right ones, from step 3 of each episode."""

    def __init__(self, **wrong):
        super().__init__()
        self.wrong = wrong

    def step(self, action):
        right = dict(zip(FIELDS, super().step(action), strict=True))
        return tuple({**right, **(self.wrong if self.t in (3, 4) else {})}.values())


def findings(env, **options):
    with pytest.raises(SpecError) as caught:
        check_env_specs(env, steps=20, **options)
    for problem in caught.value.problems:
        assert problem.key in str(caught.value) and problem.found in str(caught.value)
    return [(p.key, p.phase, p.step, p.expected, p.found) for p in caught.value.problems]


def test_a_sound_env_has_no_findings():
    report = Counter().check_env_specs(steps=20)
    assert str(report) == "No problems in 20 steps and 4 finished episodes."
    assert check_env_specs(TwoGoals()).notes == []


@pytest.mark.parametrize(
    ("key", "value", "expected", "found"),
    [
        ("observation", np.zeros(1, "float32"), "float32 [2]", "float32 [1]"),
        ("observation", None, "float32 [2]", "None"),
        ("observation", np.float32([0, 101]), "a value in [0.0, 100.0]", "101.0 at [1]"),
        ("observation", np.float32([np.nan, 0]), "a finite value", "NaN at [0]"),
        ("reward", float("nan"), "a finite value", "NaN"),
        ("reward", float("-inf"), "a finite value", "-inf"),
        ("reward", "1", "a number", "str '1'"),
        ("reward", np.zeros(3), "a number", "float64 [3]"),
        ("terminated", 0.0, "a bool", "float 0.0"),
        ("truncated", None, "a bool", "None"),
    ],
)
def test_one_mistake_is_one_finding(key, value, expected, found):
    assert findings(Broken(**{key: value})) == [(key, "step", 3, expected, found)]


def test_three_mistakes_are_one_report():
    env = Broken(observation=np.zeros(3), reward=np.nan, terminated="no")
    assert [row[0] for row in findings(env)] == ["observation", "reward", "terminated"]


def test_a_nan_does_not_hide_a_value_out_of_bounds():
    assert [row[4] for row in findings(Broken(observation=[np.nan, -1]))] == ["NaN at [0]", "-1.0 at [1]"]


def test_reset_and_step_that_disagree_on_keys():
    class Keys(Counter):
        observation_spec = Composite(image=Bounded(0, 255, 2, "uint8"), speed=Unbounded())

        def observe(self):
            return {"image": np.zeros(2), "sped": 0} if self.t else {"image": [0, 0], "speed": 0}

    assert findings(Keys()) == [
        ("observation/speed", "step", 1, "float32 []", "no such key"),
        ("observation/sped", "step", 1, "no such key", "int 0"),
        ("observation/image", "step", 1, "uint8 [2]", "float64 [2]"),
    ]


def test_declared_info_is_checked_where_present():
    env = Broken(info={"lives": 1.5, "free": object()})
    env.info_spec = {"lives": Unbounded((), int), "score": Unbounded()}
    assert findings(env) == [("info/lives", "step", 3, "int64 []", "float 1.5")]
    assert inspect_env(env).notes == ["The declared info key 'score' never appeared."]


class Old:
    observation_space, action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)

    def reset(self):
        return np.zeros(2, "float32")

    def step(self, action):
        return np.zeros(2, "float32"), None, False, {}


def test_the_old_gym_api_is_named_and_checked_past():
    assert [row[:3] for row in findings(Old())] == [
        ("reset", "reset", None),
        ("reset", "reset", None),
        ("step", "step", 1),
        ("reward", "step", 1),
    ]
    assert str(inspect_env(Old())).count("old Gym API") == 2


@pytest.mark.parametrize(
    "wrap", [lambda env: gymnasium.wrappers.TimeLimit(env, 9), lambda env: TransformedEnv(env, [])]
)
def test_the_old_api_is_named_under_a_wrapper(wrap):
    class Four(Counter):
        def step(self, action):
            return self.observe(), 0.0, False, {}

    assert "old Gym API" in str(inspect_env(wrap(Four())))


def test_an_exception_is_a_finding_with_its_place():
    class Raises(Counter):
        def step(self, action):
            return super().step(action) if self.t < 2 else 1 / 0

    assert findings(Raises()) == [("step", "step", 3, "no exception", "ZeroDivisionError: division by zero")]
    assert "else 1 / 0" in str(inspect_env(Raises()))


def test_a_transform_does_not_broadcast_a_mistake_away():
    env = TransformedEnv(Broken(observation=np.zeros(1)), ObservationNorm([0, 0]))
    assert findings(env) == [("observation", "step", 3, "float32 [2]", "float64 [1]")]


def test_a_string_outside_its_space():
    env = Echo(spaces.Text(3))
    env.step = lambda action: ("too long", 0, True, False, {})
    assert [(row[0], row[4]) for row in findings(env)] == [("observation", "str 'too long'")]


class Unseeded(Counter):
    def observe(self):
        return np.float32([random.random(), np.random.rand()])


class Reuses(Counter):
    buffer = np.zeros(4, "float32")

    def observe(self):
        self.buffer[:] = self.t
        return self.buffer[:2]


class Doubles(Counter):
    def observe(self):
        return np.zeros(2)


@pytest.mark.parametrize(
    ("env", "words"),
    [
        (Unseeded(), "seed seems to be ignored"),
        (Reuses(), "reuses one array"),
        (Counter(length=50), "No episode ended in 20 steps"),
        (Doubles(), "is float64 where float32 is declared"),
    ],
)
def test_doubts_are_notes(env, words):
    (note,) = check_env_specs(env, steps=20).notes
    assert words in note


def test_global_generators_are_left_alone():
    import torch

    class Draws(Unseeded):
        def observe(self):
            return super().observe() + torch.rand(2).numpy()

    def state():
        return pickle.dumps((random.getstate(), np.random.get_state(), torch.get_rng_state().numpy()))

    before = state()
    check_env_specs(Draws(), steps=5)
    Draws().auto_specs_()
    assert state() == before


def test_a_policy_replaces_random_actions():
    env = Echo(spaces.Discrete(9))
    env.step = lambda action: ([0][action], 0, True, False, {})
    assert findings(env)[0][4].startswith("IndexError")
    assert check_env_specs(env, policy=lambda _: 0).problems == []


def test_the_report_travels_and_tells_phases():
    phases = []
    report = inspect_env(Broken(reward=None), steps=3, on_phase=lambda *phase: phases.append(phase))
    assert phases[:4] == [("reset", None), ("step", 1), ("step", 2), ("step", 3)]
    assert pickle.loads(pickle.dumps(report)) == report
    assert json.loads(json.dumps(report.to_dict()))["problems"][0]["key"] == "reward"
    assert [problem.key for problem in inspect_env(None).problems] == ["env"]


def test_an_observation_that_cannot_be_pickled_is_a_problem():
    class Locked(Counter):
        observation_spec = NonTensor()

        def observe(self):
            return threading.Lock() if self.t == 2 else self.t

    report = inspect_env(Locked(), steps=6)
    assert [(p.key, p.step, p.expected) for p in report.problems] == [
        ("observation", 2, "a value that can be pickled")
    ]
    assert report.notes == []


def test_an_exception_from_a_space_is_a_problem():
    class Unready(Counter):
        observation_space = property(lambda self: 1 / 0)

    (problem,) = inspect_env(Unready()).problems
    assert problem.phase == "spec" and "ZeroDivisionError" in problem.found


def test_the_seed_is_any_integer():
    assert check_env_specs(Counter(), steps=5, seed=np.int64(3)).episodes == 1
    with pytest.raises(ValueError, match="`seed` an integer"):
        check_env_specs(Counter(), seed=None)


@pytest.mark.parametrize("name", ["random", "np.random", "torch"])
@pytest.mark.parametrize("draws", [True, False])
def test_a_seeded_global_generator_is_no_doubt(name, draws):
    import torch

    seeder, draw = {
        "random": (random.seed, random.random),
        "np.random": (np.random.seed, np.random.rand),
        "torch": (torch.manual_seed, lambda: torch.rand(()).item()),
    }[name]

    class Global(Counter):
        def reset(self, *, seed=None, options=None):
            if seed is not None:
                seeder(seed)
            return super().reset()

        def observe(self):
            return np.float32([draw() if draws else 0, 0])

    assert check_env_specs(Global(), steps=20).notes == []


def test_a_policys_draws_are_not_the_envs():
    assert check_env_specs(Counter(), steps=20, policy=lambda _: random.randrange(2)).notes == []


class Growing:
    """Calls `change` on itself in its second reset."""

    def __init__(self, change):
        self.observation_space, self.action_space = spaces.Box(0, 1, (2,)), spaces.Discrete(2)
        self.change, self.resets = change, 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        if self.resets == 2:
            self.change(self)
        return np.zeros(2, "float32"), {}

    def step(self, action):
        return np.zeros(2, "float32"), 0.0, True, False, {}


class GrowingEnv(Growing, gymnasium.Env):
    pass


@pytest.mark.parametrize(
    "make",
    [
        Growing,
        GrowingEnv,
        lambda change: TransformedEnv(GrowingEnv(change), []),
        lambda change: gymnasium.wrappers.FlattenObservation(GrowingEnv(change)),
    ],
)
@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda env: setattr(env, "action_space", spaces.Discrete(5)), "action space changed in reset"),
        (lambda env: env.observation_space.high.fill(7), "observation space changed in reset"),
        (lambda env: setattr(env, "action_space", spaces.Discrete(2)), None),
    ],
)
def test_a_space_that_changes_is_noted_once(make, change, words):
    notes = check_env_specs(make(change), steps=5).notes
    assert [words in note for note in notes] == ([True] if words else [])


def test_a_tensor_that_needs_grad_is_a_problem_with_its_remedy():
    import torch

    class Attached(Counter):
        def observe(self):
            return torch.ones(2, requires_grad=True) * 2

    assert "tensor.detach().cpu().numpy()" in str(inspect_env(Attached(), steps=3))


def test_a_rounded_integer_is_noted():
    class Large(Counter):
        observation_spec = Unbounded(2)

        def observe(self):
            return [2**24 + 1, 0.5]

    (note,) = check_env_specs(Large(), steps=6).notes
    assert "integer that float32 cannot hold exactly" in note
