"""Save each installed env, load that into a new one, and compare the next steps, as `envpool-run check` does.

python scripts/check_checkpoints.py                 # every id
python scripts/check_checkpoints.py ALE/ MiniGrid   # the ids that contain one of these

It prints each env that is not exact. The exit status is 1 if there is one whose saving was not refused.
"""

import argparse
import collections
import contextlib
import functools
import importlib
import pkgutil
import sys
import warnings

import gymnasium

from envpool_svc.cli._checkpoint_trial import CheckpointTrial
from envpool_svc.envs.internal import adapt, borrowed_generators
from envpool_svc.runner.factories import Factories
from envpool_svc.runner.saving import Builder


def factories():
    """Return, by name, a factory for each env of Gymnasium, ALE, MiniGrid and MPE that is installed."""
    found = {}
    for package in ("ale_py", "minigrid", "mpe2"):
        with contextlib.suppress(ImportError):
            importlib.import_module(package)
    for name in gymnasium.registry:
        # An older name of an Atari game differs from ALE/GAME-v5 only in its arguments.
        if name.startswith(("ALE/", "Pong")) or "ale_py" not in str(gymnasium.registry[name].entry_point):
            found[name] = functools.partial(gymnasium.make, name)
    for module in pkgutil.iter_modules(sys.modules["mpe2"].__path__ if "mpe2" in sys.modules else []):
        if "_v" in module.name:
            found[f"mpe2.{module.name}"] = functools.partial(_parallel_env, f"mpe2.{module.name}")
    return found


def _parallel_env(module):
    return importlib.import_module(module).parallel_env()


def verdict(make, steps):
    """Return the trial's verdict on an env, or "unavailable" if it cannot be built and reset here."""
    trial, builder = CheckpointTrial(lambda: None), Builder()

    def build():
        return builder.build_alone(0, Factories(lambda env: (make, {})).bind(0), lambda bound: adapt(bound()))

    with borrowed_generators(0), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            (env := build()).reset(seed=0)
        except Exception as error:
            return f"unavailable: {type(error).__name__}"
        with contextlib.closing(env):
            trial.run(env, steps, 0, None)
        return trial.verdict(build)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("parts", nargs="*", help="try only the ids that contain one of these")
    parser.add_argument("--steps", type=int, default=60, help="steps of each env, with a save every 20")
    options = parser.parse_args()
    counts = collections.Counter()
    for name, make in factories().items():
        if not options.parts or any(part in name for part in options.parts):
            said = verdict(make, options.steps)
            counts[said.partition(":")[0]] += 1
            if said != "exact":
                print(f"{name}: {said}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int(bool(counts.keys() - {"exact", "refused", "unavailable"}))


if __name__ == "__main__":
    sys.exit(main())
