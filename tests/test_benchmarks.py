"""The benchmark runs, gives its contenders the same work, and reports what it measured."""

import importlib.util
import json
import subprocess
import sys
from xml.etree import ElementTree

import pytest

from tests.processes import ROOT, run_script

SCRIPTS = ROOT / "scripts"


def benchmark(*arguments, status=0):
    command = [sys.executable, SCRIPTS / "benchmark.py", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=90)
    assert result.returncode == status, result.stderr
    return result.stdout, result.stderr


def saved_row(against, **fields):
    speeds = {"theirs": [100, 200, 400], "pool": [300, 800, 2000], "face": [50, 100, 200]}
    row = {"workload": "toy, 2/2", "against": against, "face": "as_sb3", "charted": True, "speeds": speeds}
    return row | fields


def test_a_run_adds_its_rows_to_the_saved_ones(tmp_path):
    saved, chart = tmp_path / "rows.json", tmp_path / "chart.svg"
    again = saved_row("Gymnasium AsyncVectorEnv", workload="empty env, 2/2")
    saved.write_text(json.dumps([saved_row("kept"), again]))
    table, _ = benchmark("empty", "-k", "AsyncVectorEnv", "--seconds=0", "--save", saved, "--chart", chart)

    measured, kept = json.loads(saved.read_text())
    assert (measured["against"], kept["against"]) == ("Gymnasium AsyncVectorEnv", "kept")
    assert {name: len(speeds) for name, speeds in measured["speeds"].items()} == {
        "theirs": 5,
        "pool": 5,
        "face": 5,
    }
    assert len(table.splitlines()) == 4
    assert benchmark("--load", saved, "--chart", tmp_path / "again.svg")[0] == table
    assert (tmp_path / "again.svg").read_bytes() == chart.read_bytes()


def test_the_table_and_chart_show_the_ratios_within_rounds(tmp_path):
    saved, chart = tmp_path / "rows.json", tmp_path / "chart.svg"
    saved.write_text(json.dumps([saved_row("A & B", targets={"pool": 4, "face": 1})]))
    table, _ = benchmark("--load", saved, "--chart", chart)

    assert table.splitlines()[2] == (
        "| toy, 2/2 | A & B | 200 | 800 | 4.00 (3.50-4.50) | `as_sb3()` | 0.50 (0.50-0.50) |"
    )
    picture = ElementTree.parse(chart)
    texts = {text.text.rstrip("\N{MULTIPLICATION SIGN}") for text in picture.findall("{*}text")}
    assert {"A & B", "toy", "4.0", "0.50"} <= texts
    ahead, behind = (
        {key: float(bar.get(key)) for key in ("x", "width")} for bar in picture.findall("{*}rect")[-2:]
    )
    assert abs(behind["x"] + behind["width"] - ahead["x"]) < 0.2
    assert abs(ahead["width"] - 2 * behind["width"]) < 0.2


def test_a_file_of_another_kind_is_refused_and_kept(tmp_path):
    other = tmp_path / "other.json"
    other.write_text('{"precious": 1}')
    assert "is not a file that --save wrote" in benchmark("--save", other, status=2)[1]
    assert other.read_text() == '{"precious": 1}'


AUDIT = """
    import json, pathlib, sys, tempfile
    from functools import partial

    sys.path.insert(0, {scripts!r})
    from benchmarks import harness, workloads

    # Seven calls take the place of a slice, and give the count that a speed would be made of.
    harness.timed = lambda step, lead_in: lambda seconds: sum(step() for _ in range(7))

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

    if __name__ == "__main__":
        from benchmarks import rows

        contenders = dict()
        for peer in rows.SYNC, rows.ASYNC, rows.SUBPROC, rows.PARALLEL, rows.TORCHRL_POOL, rows.PUFFER:
            if {has_puffer} or peer is not rows.PUFFER:
                contenders[peer.name] = peer.start
            contenders[peer.face.__name__] = partial(peer.face, num_workers=0)
        contenders["pool"] = partial(rows.ours.lockstep, num_workers=0)

        work = dict()
        for name, start in contenders.items():
            folder = pathlib.Path(tempfile.mkdtemp(dir="."))
            with start(partial(LoggingEnv, folder), 2) as run:
                work[name] = run(0), sorted(log.read_text() for log in folder.glob("*/actions"))
        print(json.dumps([workloads.action_batches(workloads.EmptyEnv, 2)[:7].T.tolist(), work]))
"""


def test_every_contender_takes_the_same_actions_and_counts_no_reset(tmp_path):
    pytest.importorskip("torchrl")
    has_puffer = importlib.util.find_spec("pufferlib") is not None
    out, _ = run_script(tmp_path, AUDIT.format(scripts=str(SCRIPTS), has_puffer=has_puffer))
    actions, work = json.loads(out.splitlines()[-1])

    assert len(work) == 9 + has_puffer
    for name, (count, logs) in work.items():
        # In next-step mode, the call after an episode's third step resets the env and drops its action.
        calls = [0, 1, 2, 4, 5, 6] if "gymnasium" in name.lower() or "Puffer" in name else range(7)
        assert logs == sorted("".join(str(own[call]) for call in calls) for own in actions), name
        assert count == 2 * len(calls), name
