"""Steps counting envs in each mode of the pool while faults strike at random, and verifies every row.

python scripts/soak.py                       ten minutes
python scripts/soak.py --seconds 30 --json
python scripts/soak.py --policy              the workers run a torch policy, and not random actions

It exits with 1 after a bad row, an error or a hang. Ctrl-C ends it early, with the report so far.
"""

import argparse
import faulthandler
import itertools
import json
import logging
import sys
import time

import psutil

from envpool_svc import AsyncEnvPool, EnvPoolError
from soaking.env import CountingEnv, follow_observation
from soaking.modes import HANG_SECONDS, MODES, Modes
from soaking.saboteur import STEP_TIMEOUT, Saboteur
from soaking.verifier import Verifier

WORKERS, ENVS = 4, 12


class Soak:
    """One run."""

    def __init__(self, pool, seed, policy):
        self.verifier = Verifier()
        self.saboteur = Saboteur(pool, self.verifier, seed)
        self.holdings = []
        self.survived = 0
        self.transitions, self.marked, self.interrupts = (dict.fromkeys(MODES, 0) for _ in range(3))
        self._modes = Modes(pool, self.verifier, self.saboteur, seed, policy)
        self._turns = itertools.cycle(MODES)
        self._needs_reset = False
        self.verifier.reset(pool.reset(seed=seed))

    def run(self, seconds):
        """Step for `seconds`, and until each fault and mode has had a turn. Then see that every env lives."""
        began, saboteur = time.monotonic(), self.saboteur
        for share in (0.2, 1):
            with saboteur:
                while time.monotonic() - began < share * seconds or (
                    share == 1 and not all([*saboteur.dealt.values(), *self.transitions.values()])
                ):
                    self._take_turn(next(self._turns))
            # Memory is read from a whole pool at rest, the first time after a warm-up.
            self._settle()
            self.holdings.append(holdings())

    def _take_turn(self, mode):
        transitions, marked = self.verifier.transitions, self.verifier.marked
        # Only `recv` takes a timeout. A hang in any other call prints the stack, and exits with 1.
        faulthandler.dump_traceback_later(2 * HANG_SECONDS, exit=True, file=sys.__stderr__)
        try:
            self._recover()
            getattr(self._modes, mode)()
        except KeyboardInterrupt:
            if not self.saboteur.has_interrupted:
                raise
            self._needs_reset = True
            self.interrupts[mode] += 1
        finally:
            faulthandler.cancel_dump_traceback_later()
            self.transitions[mode] += self.verifier.transitions - transitions
            self.marked[mode] += self.verifier.marked - marked

    def _recover(self):
        if self._needs_reset:
            self._modes.reset()
            self._needs_reset = False

    def _settle(self):
        """Step all envs together until none is lost, and count the kills whose workers were replaced."""
        self._recover()
        self.saboteur.raises_due = 0
        marked = None
        while marked is None or (marked != self.verifier.marked and not self.verifier.bad_rows):
            marked = self.verifier.marked
            time.sleep(0.1)  # A killed server's workers outlive it by a moment.
            self._modes.lockstep(1)
        serving = {state.pid for state in self.verifier.current.values()}
        self.survived = sum(serving.isdisjoint(pids) for pids in self.saboteur.ended)


def holdings():
    """Return what this process and its pool hold."""
    me = psutil.Process()
    tree = me.children(recursive=True)
    return {
        "parent_memory_bytes": me.memory_info().rss,
        "pool_memory_bytes": sum(process.memory_full_info().pss for process in tree),
        "descriptors": me.num_fds(),
        "processes": len(tree),
    }


def soak(seconds, seed, policy):
    """Return the report of one run."""
    faults = {"max_restarts": 10**9, "step_timeout": STEP_TIMEOUT}
    imports = ["torch", "tensordict"] if policy else []
    with AsyncEnvPool(CountingEnv, WORKERS, num_envs=ENVS, worker_imports=imports, **faults) as pool:
        run, began, errors = Soak(pool, seed, policy), time.monotonic(), []
        try:
            run.run(seconds)
            if not policy and any(pool.call("has_torch")):
                errors.append("a worker imported torch")
            if run.survived < len(run.saboteur.ended):
                errors.append("an env still reports a worker that was ended")
        except EnvPoolError as error:
            errors.append(f"{type(error).__name__}: {error}")
        except KeyboardInterrupt:
            errors.append("ended early by Ctrl-C")
        verifier = run.verifier
        report = {
            "seed": seed,
            "seconds": round(time.monotonic() - began, 1),
            "transitions": verifier.transitions,
            "marked_transitions": verifier.marked,
            "bad_rows": verifier.bad_rows,
            "kills": len(run.saboteur.ended),
            "kills_survived": run.survived,
            "restarts": pool.stats().restarts,
            "faults": dict(run.saboteur.dealt),
            "transitions_by_mode": run.transitions,
            "marked_by_mode": run.marked,
            "interrupts_by_mode": run.interrupts,
        }
    if len(run.holdings) == 2:
        first, last = run.holdings
        report["growth"] = {name: last[name] - first[name] for name in first}
    return report | {"problems": errors + verifier.complaints}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600, help="how long to run (default 600)")
    parser.add_argument("--seed", type=int, default=0, help="fixes the order of the faults (default 0)")
    parser.add_argument("--policy", action="store_true", help="run a torch policy in the workers")
    parser.add_argument("--json", action="store_true", help="print the report as one JSON object")
    arguments = parser.parse_args()
    if not arguments.seconds > 0 or arguments.seed < 0:
        parser.error("--seconds must be positive, and --seed at least 0")

    logging.getLogger("envpool_svc").setLevel(logging.ERROR)  # Or every restart would be logged.
    report = soak(arguments.seconds, arguments.seed, follow_observation if arguments.policy else None)
    if arguments.json:
        print(json.dumps(report))
    else:
        for name, value in report.items():
            if isinstance(value, dict):
                value = ", ".join(f"{key} {count:,}" for key, count in value.items())
            elif isinstance(value, list):
                value = "\n".join(value) or "none"
            print(f"{name.replace('_', ' '):21}{value}")
    return 1 if report["problems"] else 0


if __name__ == "__main__":
    sys.exit(main())
