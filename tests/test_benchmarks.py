"""The benchmark runs, gives its contenders the same work, and reports what it measured."""

import importlib.util
import json
import os
import sys
from unittest import mock
from xml.etree import ElementTree

import pytest

from tests.processes import ROOT

SCRIPTS = ROOT / "scripts"


@pytest.fixture
def benchmark(monkeypatch, capsys):
    """Run the command in this process. Only its contenders get processes of their own."""
    monkeypatch.syspath_prepend(SCRIPTS)
    main, cores = importlib.import_module("benchmark").main, os.sched_getaffinity(0)

    def run(*arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    yield run
    os.sched_setaffinity(0, cores)


def saved_row(name, against="A & B"):
    ours, theirs, face = [300, 800, 2000], [100, 200, 400], [50, 100, 200]
    comparison = {"against": against, "settings": {"threads": 2}, "ours": ours, "theirs": theirs}
    comparison |= {"face": "`as_sb3()`", "face_speeds": face}
    return {"name": name, "workload": "toy, 2 envs, it waits", "speeds": ours, "comparisons": [comparison]}


def test_a_run_beside_a_baseline_adds_its_rows_to_the_saved_ones(benchmark, monkeypatch, tmp_path):
    saved, chart = tmp_path / "rows.json", tmp_path / "chart.svg"
    monkeypatch.setattr("benchmark.describe_machine", lambda *_: "here")
    rows = [saved_row("step-empty", "replaced"), saved_row("grouped-pong", "kept")]
    saved.write_text(json.dumps({"machine": "here", "results": rows}))
    options = "--cores=1", "--seconds=0", "--baseline", sys.executable, "--save", saved, "--chart", chart
    table = benchmark("step-empty", "--against", "AsyncVectorEnv", *options)

    kept, measured = json.loads(saved.read_text())["results"]
    assert (kept["comparisons"][0]["against"], measured["name"]) == ("kept", "step-empty")
    baseline, peer = measured["comparisons"]
    assert (baseline["against"], peer["against"]) == ("baseline", "Gymnasium AsyncVectorEnv")
    for speeds in peer["ours"], peer["theirs"], peer["face_speeds"], baseline["theirs"]:
        assert len(speeds) == 5 and min(speeds) > 0
    assert len(table.splitlines()) == 4 + 3
    assert benchmark("--load", saved, "--chart", tmp_path / "again.svg") == table
    assert (tmp_path / "again.svg").read_bytes() == chart.read_bytes()


def test_the_table_shows_the_ratios_within_rounds_and_the_chart_the_speeds(benchmark, tmp_path):
    saved, chart = tmp_path / "rows.json", tmp_path / "chart.svg"
    saved.write_text(json.dumps({"machine": "here", "results": [saved_row("grouped-toy")]}))

    assert benchmark("--load", saved, "--chart", chart).splitlines()[-1] == (
        "| grouped-toy | toy, 2 envs, it waits | A & B | 800 | 200 | 4.00 (3.50-4.50) "
        "| `threads=2`, `as_sb3()`: 0.50 (0.50-0.50) |"
    )
    picture = ElementTree.parse(chart)
    assert {"A & B", "toy, 2 envs", "800", "200", "here"} <= {
        text.text for text in picture.findall("{*}text")
    }
    ours, theirs = picture.findall("{*}rect")
    assert ours.get("x") == theirs.get("x")
    assert float(ours.get("width")) == pytest.approx(4 * float(theirs.get("width")), abs=0.3)


def test_a_file_of_another_kind_is_refused_and_kept(benchmark, capsys, tmp_path):
    other = tmp_path / "other.json"
    other.write_text('{"precious": 1}')
    with pytest.raises(SystemExit, match="2"):
        benchmark("--save", other)
    assert "is not a file that --save wrote" in capsys.readouterr().err
    assert other.read_text() == '{"precious": 1}'


def test_rows_are_selected_by_name_or_by_word(benchmark, capsys):
    def names(*words):
        return [line.split()[0] for line in benchmark("--list", *words).splitlines()]

    assert names("step-cartpole") == ["step-cartpole"]
    assert names("cost-dict", "gpu") == ["gpu-cheetah", "gpu-pong", "cost-dict"]
    with pytest.raises(SystemExit):
        names("group")
    assert "no row is called 'group'" in capsys.readouterr().err


@pytest.mark.parametrize("cores", [1, 2, 3, 7, 16, 64])
def test_the_rows_fit_any_number_of_cores(benchmark, cores):
    for row in importlib.import_module("benchmarks.rows").all_rows(cores, 2, "cuda"):
        for contender in row.ours, *row.others:
            assert contender.settings, (row.name, contender.name)
            for settings in contender.settings if contender.name == "PufferLib" else ():
                given = contender.arguments | settings
                share, rest = divmod(given["num_envs"], given["num_workers"])
                assert rest == 0 and given.get("batch_size", share) % share == 0, row.name


def test_a_contender_that_fails_is_reported_and_left_out(benchmark, capsys):
    from benchmarks import measuring, rows, workloads

    loops = rows.bare(workloads.EmptyEnv, 1, num_workers=1)
    broken = rows.Contender("broken", "bare.bare", loops.arguments, rows.each("no_such_argument", [1]))
    with measuring.Session(0) as session:
        result = session.measure(rows.Row("toy", "toy", loops, [broken], 0.01))
    assert len(result.speeds) == 5 and result.comparisons == []
    assert session.failures == ["broken in toy"] and "no_such_argument" in capsys.readouterr().err


def test_the_trial_keeps_the_fastest_settings_and_closes_the_others(benchmark):
    from benchmarks import measuring, rows

    choices = [({"speed": speed}, mock.Mock(return_value=speed)) for speed in (2, 3, 1)]
    assert measuring._fastest(choices, rows.Row("toy", "toy", None, [])) is choices[1]
    assert [host.close.called for _, host in choices] == [True, False, True]


AUDIT = """
    import json, multiprocessing, pathlib, sys, tempfile
    from functools import partial

    sys.path.insert(0, {scripts!r})
    from benchmarks import harness, workloads

    # Seven calls take the place of a slice, and give the count that a speed would be made of.
    harness.CORES = 2
    harness.timed = lambda step, lead_in=0: lambda seconds: sum(step() for _ in range(7))

    class LoggingEnv(workloads.EmptyEnv):
        def __init__(self, folder):
            super().__init__()
            self.log = pathlib.Path(tempfile.mkdtemp(dir=folder), "actions")

        def reset(self, *, seed=None, options=None):
            self.steps = 0
            return super().reset(seed=seed)

        def step(self, action):
            with self.log.open("a") as log:
                log.write(str(int(action)))
            self.steps += 1
            return self._observation, 0.0, self.steps == 3, False, dict()

    def log_of(start):
        folder = pathlib.Path(tempfile.mkdtemp(dir="."))
        with start(partial(LoggingEnv, folder), 2) as run:
            return run(0), sorted(log.read_text() for log in folder.glob("*/actions"))

    if __name__ == "__main__":
        from benchmarks import ours, peers, policies

        multiprocessing.set_start_method("fork", force=True)
        waiting = policies.Waiting(steps=4)
        numpy_pools = dict(sync=peers.sync_vector_env, forked=peers.async_vector_env)
        numpy_pools["sb3"] = peers.subproc_vec_env
        if {has_puffer}:
            numpy_pools["puffer"] = partial(peers.puffer, num_workers=1)
        contenders = dict(numpy_pools, parallel=peers.parallel_env, torchrl=peers.torchrl_pool)
        for name, start in numpy_pools.items():
            contenders[name + " collecting"] = partial(start, policy=waiting)
        for start in ours.as_gymnasium, ours.as_sb3, ours.as_torchrl, ours.lockstep:
            contenders[start.__name__] = partial(start, num_workers=0)
        contenders["rollouts"] = partial(ours.rollouts, num_workers=0, policy=policies.Waiting(steps=1))

        work = dict((name, log_of(start)) for name, start in contenders.items())
        print(json.dumps([workloads.action_batches(workloads.EmptyEnv, 2)[:7].T.tolist(), work]))
"""


def test_every_contender_takes_the_same_actions_and_counts_no_reset(run_forked, tmp_path):
    if not importlib.util.find_spec("torchrl"):
        pytest.skip("needs torchrl")
    has_puffer = importlib.util.find_spec("pufferlib") is not None
    out, _ = run_forked(tmp_path, AUDIT.format(scripts=str(SCRIPTS), has_puffer=has_puffer))
    actions, work = json.loads(out.splitlines()[-1])

    assert len(work) == 13 + 2 * has_puffer
    for name, (count, logs) in work.items():
        # In next-step mode, the call after an episode's third step resets the env and drops its action.
        is_next_step = name.split()[0] in ("sync", "forked", "puffer", "as_gymnasium")
        calls = [0, 1, 2, 4, 5, 6] if is_next_step else range(7)
        assert logs == sorted("".join(str(own[call]) for call in calls) for own in actions), name
        assert count == 2 * len(calls), name
