import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from envpool_svc import AsyncEnvPool
from envpool_svc.cli._arguments import parse
from envpool_svc.cli._outcome import Outcome
from envpool_svc.cli._tune import Search, Setting, Trial, _sum_up
from tests.cli.conftest import SAMPLES

MIB = 1 << 20


def search_model(rate, step_seconds, *, cpus=4, workers=64, envs=256, num_envs=None, memory=1 << 40, busy=1):
    """Run as many trials as a budget holds, where `rate(setting)` stands for the measurement."""
    search = Search(cpus, workers, envs, num_envs)
    while len(search.trials) < 25 and (setting := search.next("", 1e9, memory)):
        used = (setting.num_workers * 10 + setting.num_envs) * MIB
        share = busy * min(1, cpus / max(setting.num_workers, 1))
        search.trials.append(Trial(setting, rate(setting), used, 0.1, step_seconds, share))
    return search


def test_a_trivial_env_stays_in_process():
    search = search_model(
        lambda s: s.num_envs / (s.num_envs * 1e-6 + 1e-3 * bool(s.num_workers) + 1e-4), 1e-6
    )
    assert search.best().setting == Setting(0, 256)


def test_a_heavy_env_gets_one_worker_a_core_and_no_more_than_it_needs():
    search = search_model(lambda s: min(max(s.num_workers, 1), 4) / 0.01, 0.01)
    assert search.best().setting[::2] == (4, None)


def test_an_env_that_waits_gets_many_workers_and_min_get():
    search = search_model(lambda s: max(s.num_workers, 1) * (90 if s.min_get else 30), 0.01, busy=0.01)
    assert search.best().setting.num_workers == 64 and search.best().setting.min_get


def test_memory_bounds_the_search():
    search = search_model(lambda s: max(s.num_workers, 1) * 100, 0.01, busy=0.01, memory=200 * MIB)
    assert max(trial.memory_bytes for trial in search.trials) <= 200 * MIB
    assert "free memory" in "".join(search.skipped.values())


@settings(max_examples=50)
@given(
    st.integers(1, 96), st.integers(0, 70), st.integers(1, 300), st.none() | st.integers(1, 70), st.randoms()
)
def test_every_trial_is_new_and_within_the_limits(cpus, workers, envs, num_envs, random):
    search = search_model(
        lambda s: random.uniform(1, 2), 1e-6, cpus=cpus, workers=workers, envs=envs, num_envs=num_envs
    )
    tried = [trial.setting for trial in search.trials]
    assert len(set(tried)) == len(tried)
    for setting in tried:
        assert setting.num_workers <= min(workers, setting.num_envs)
        assert setting.num_envs == num_envs if num_envs else 1 <= setting.num_envs <= envs
        assert setting.min_get is None or 1 <= setting.min_get < setting.num_envs


def test_a_search_with_groups_tries_only_pools_that_can_form_them():
    for batched in (False, True):
        search = search_model(lambda s: 1 / s.num_envs, 1e-6)
        search.batched = batched
        while setting := search.next("groups", 1e9, 1 << 40):
            assert setting.num_envs >= 2 and setting.num_workers >= 1 + batched and not setting.min_get
            search.trials.append(Trial(setting, 1 / setting.num_envs, MIB, 0.1, 1e-6, 1))
        assert search.best("groups").setting.num_envs == 2


def test_a_search_in_workers_starts_from_the_best_pool_and_always_has_workers():
    search = search_model(lambda s: s.num_envs / (1 + s.num_workers), 1e-6)
    assert search.best().setting == Setting(0, 256)
    assert search.next("batched", 1e9, 1 << 40) == Setting(0, 256, mode="batched")
    assert search.next("in_workers", 1e9, 1 << 40) == Setting(4, 256, mode="in_workers")
    while setting := search.next("in_workers", 1e9, 1 << 40):
        assert setting.num_workers and setting.min_get is None
        search.trials.append(Trial(setting, 1000 / setting.num_workers, MIB, 0.1, 1e-6, 1))
    assert search.best("in_workers").setting.num_workers == 1

    # Only a mode that is clearly faster than the plain one gets a line to paste.
    search.trials.append(Trial(Setting(0, 256, mode="batched"), 260, MIB, 0.1, 1e-6, 1))
    _sum_up(parse(["tune", "CartPole-v1"]), search, outcome := Outcome())
    assert "# Or 3.9 times as fast" in outcome.text and "batched=True" not in outcome.text


@pytest.fixture
def short_trials(monkeypatch):
    """With a long budget, every mode gets its turn however loaded the machine is."""
    monkeypatch.setattr("envpool_svc.cli._tune._TRIALS_A_BUDGET", 10_000)
    return "--seconds", 500, "--max-workers", 1, "--num-envs", 4


def test_each_mode_gets_a_line_that_makes_its_pool(command, short_trials):
    data = command("tune", "CartPole-v1", *short_trials, "--json").json
    assert data["modes"].keys() == {"batched", "groups", "in_workers"} and "batched" not in data["code"]
    for name, found in data["modes"].items():
        assert (
            found["best"] in found["trials"] and f"{name}={2 if name == 'groups' else True}" in found["code"]
        )
        exec(found["code"], scope := {"AsyncEnvPool": AsyncEnvPool})
        with scope["pool"] as pool:
            assert pool.num_workers == found["best"]["num_workers"]
            batch = pool.rollout(2, in_workers=name == "in_workers")
            assert batch.shape == (4, 2) and ("skipped" in batch["next"]) == (name == "batched")


def test_an_id_without_a_vector_entry_point_is_tuned_in_the_other_modes(command, short_trials):
    table, notes, *_ = command("tune", "Pendulum-v1", *short_trials).out.split("\n\n")
    assert "lockstep" in table and "in_workers" in table and "batched" not in table
    assert "batched was left out" in notes and "vector entry point" in notes


def test_the_printed_line_makes_the_best_pool(command, monkeypatch):
    limits = ("--seconds", 0.8, "--max-workers", 2, "--max-envs", 4)
    data = command("tune", ":Counting", *limits, "--json", length=3).json
    assert all(trial["steps_per_second"] > 0 for trial in data["trials"]) and data["best"] in data["trials"]
    monkeypatch.syspath_prepend(SAMPLES.parent)
    exec(data["code"], scope := {"AsyncEnvPool": AsyncEnvPool})
    with scope["pool"] as pool:
        assert (pool.num_workers, pool.num_envs) == (data["best"]["num_workers"], data["best"]["num_envs"])
        assert pool.get_attr("length", 0) == [3]
