"""Run the tests on the oldest or the newest versions that the package admits.

Run `oldest` with Python 3.10, and `newest` with Python 3.13. Each optional package, simulators included, is
installed at its own oldest or newest version, if that fits beside the others. The tests that import one that
does not are skipped, and listed. Further arguments go to pytest.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The modules that tests import, for the optional packages whose names differ from them.
MODULES = {
    "gymnasium[atari]": "ale_py",
    "gymnasium[mujoco]": "mujoco",
    "pygame-ce": "pygame",
    "pillow": "PIL",
    "opencv-python-headless": "cv2",
}
PYTHONS = {"oldest": "3.10", "newest": "3.13"}
TEST_TOOLS = ("hypothesis", "pytest", "pytest-timeout", "pytest-xdist")
OTHER_TOOLS = ("envpool-svc", "furo", "import-linter", "myst-parser", "ruff", "sphinx", "types-psutil")


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("set", choices=["oldest", "newest"])
    parser.add_argument("--venv", type=Path, help="the environment's folder, by default .venv-SET")
    arguments, for_pytest = parser.parse_known_args()
    folder = (arguments.venv or ROOT / f".venv-{arguments.set}").resolve()
    python, record = folder / "bin" / "python", folder / "installed.json"
    if "{}.{}".format(*sys.version_info) != PYTHONS[arguments.set] and not python.exists():
        parser.error(f"run the {arguments.set} set with Python {PYTHONS[arguments.set]}")
    if not python.exists():
        venv.create(folder, with_pip=True)
    wanted = [arguments.set, str(ROOT), (ROOT / "pyproject.toml").read_text()]
    if not record.exists() or json.loads(record.read_text())["wanted"] != wanted:
        record.write_text(json.dumps({"wanted": wanted, **install(python, arguments.set == "oldest")}))
    installed = json.loads(record.read_text())

    variables = {
        **os.environ,
        "PATH": f"{python.parent}{os.pathsep}{os.environ['PATH']}",
        "ENVPOOL_TEST_MISSING": " ".join(map(module_of, installed["missing"])),
    }
    status = subprocess.run(
        [python, "-m", "pytest", "-rfEs", *for_pytest], cwd=ROOT, env=variables
    ).returncode
    print(f"Versions: {', '.join(installed['pins'])}")
    print(f"Not installable beside them: {', '.join(installed['missing']) or 'nothing'}")
    return status


def install(python, oldest):
    """Install the set and every optional package that fits it. Return the pins, and what does not fit."""

    def pip(*arguments, check=True):
        command = [python, "-m", "pip", "install", "--quiet", "--no-compile", "--prefer-binary", *arguments]
        return subprocess.run(command, check=check).returncode == 0

    def query(expression):
        code = f"import importlib.metadata as m, json; print(json.dumps({expression}))"
        return json.loads(subprocess.check_output([python, "-c", code]))

    pip("--upgrade", "pip")  # An old pip takes minutes to find that a package does not fit.
    pip("--no-deps", "--editable", ROOT)
    declared = query("m.requires('envpool-svc')")
    required = [line for line in declared if "extra ==" not in line]
    if oldest:
        pip(*map(at_floor, required))
    else:
        pip("--upgrade", *required)
    pins = query(f"[name + '==' + m.version(name) for name in {list(map(name_of, required))}]")
    pip(*pins, *TEST_TOOLS, "import-linter")

    optional = dict.fromkeys(line.partition(";")[0].strip() for line in declared if line not in required)
    optional = [line for line in optional if name_of(line).partition("[")[0] not in TEST_TOOLS + OTHER_TOOLS]
    missing = []
    # Those with a floor come first, and stay pinned, so that no later package upgrades them.
    for line in sorted(optional, key=lambda line: ">=" not in line):
        wanted = at_floor(line) if oldest else line
        if not pip(*pins, wanted, check=False):
            missing.append(line)
        elif wanted != line:
            pins.append(wanted)
    return {"pins": pins, "missing": missing}


def at_floor(requirement):
    """Return the requirement for the lowest version that it admits, if it names one."""
    floor = re.search(r">=([0-9.]+)", requirement)
    return f"{name_of(requirement)}=={floor[1]}" if floor else requirement


def name_of(requirement):
    return re.match(r"[\w.\[\],-]+", requirement)[0]


def module_of(requirement):
    name = name_of(requirement)
    return MODULES.get(name, name.partition("[")[0].replace("-", "_"))


if __name__ == "__main__":
    sys.exit(main())
