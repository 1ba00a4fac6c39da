import gc
import os
import re
import signal
import sys
import time
import weakref

import psutil
import pytest
from hypothesis import settings

from envpool_svc.common import _once
from envpool_svc.engine import _lifecycle
from envpool_svc.process import modules
from tests.processes import MARK, pool_descriptors, pool_processes, run_script
from tests.templates import TEMPLATES, torch_imported

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# Every process that a test starts inherits this, so it can be found even after it has lost its parent.
# Each of xdist's processes has its own, and answers for its own tests alone.
os.environ[MARK] = str(os.getpid())

# A shell's background job starts with SIGINT ignored, and the tests of Ctrl-C would wait for it in vain.
signal.signal(signal.SIGINT, signal.default_int_handler)

# No env reads its settings from these, even in a file that uses them. Ray imports the last four late.
TOOLS = {"hypothesis", "ray", "tests", "annotated_types", "pydantic", "pydantic_core", "typing_inspection"}

# These start first, so that no long file runs alone at the end. In a fresh environment,
# test_external.py, test_scripts.py and test_serve.py also install their peers.
SLOW_FILES = {
    "test_benchmarks.py",
    "test_docs.py",
    "test_examples.py",
    "test_external.py",
    "test_faults.py",
    "test_in_workers.py",
    "test_in_workers_faults.py",
    "test_job.py",
    "test_lifetime.py",
    "test_neighbours.py",
    "test_normalization.py",
    "test_programs.py",
    "test_ray.py",
    "test_restarts.py",
    "test_scripts.py",
    "test_serve.py",
    "test_shipped_policies.py",
    "test_soak.py",
    "test_start.py",
    "test_typing.py",
    "test_world.py",
}


def pytest_addoption(parser):
    parser.addoption("--fresh-interpreters", action="store_true", help="start no pool from a template")


@pytest.hookimpl(wrapper=True)
def pytest_runtestloop():
    with TEMPLATES.installed():
        return (yield)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    is_fresh = item.get_closest_marker("fresh_interpreters") or item.config.getoption("fresh_interpreters")
    TEMPLATES.is_enabled = not is_fresh


@pytest.hookimpl(wrapper=True)
def pytest_runtest_teardown():
    try:
        return (yield)
    finally:
        TEMPLATES.is_enabled = False  # The next test may be from another folder.


@pytest.hookimpl(optionalhook=True)
def pytest_xdist_auto_num_workers(config):
    """Run the whole suite in parallel, and named files in pytest's own process."""
    if config.args_source is not pytest.Config.ArgsSource.TESTPATHS:
        return 0
    # One more than the cores, since many tests wait for a timeout. Each imports torch and starts pools.
    return min(len(os.sched_getaffinity(0)) + 1, 4)


def pytest_collection_modifyitems(items):
    # The tests on Ray share a cluster, and take longest by far.
    items.sort(key=lambda item: (item.path.name != "test_ray.py", item.path.name not in SLOW_FILES))


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    # Every full collection would walk all that torch and the peers have imported, for tenths of a second.
    gc.disable()
    try:
        return (yield)
    finally:
        gc.collect()
        gc.freeze()
        gc.set_threshold(20_000)
        gc.enable()


# scripts/check_versions.py names the modules that do not install there. Otherwise a missing one is a failure.
MISSING = os.environ.get("ENVPOOL_TEST_MISSING", "").split()
if sys.version_info < (3, 11):
    MISSING += ["envpool", "minari", "mpe2"]  # The `dev` extra leaves these out.


def skip_if_missing(report, node, error):
    while error is not None and report.failed:
        if isinstance(error, ModuleNotFoundError) and (error.name or "").partition(".")[0] in MISSING:
            report.outcome = "skipped"
            report.longrepr = (str(node.path), 0, f"{node.name} needs {error.name}")
        error = error.__cause__


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    skip_if_missing(report, item, call.excinfo and call.excinfo.value)
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed:
        skip_if_missing(report, collector, report.call.excinfo.value)
    return report


@pytest.fixture(scope="session")
def run_forked():
    """Like `run_script`, but the script starts at once, with torch and the library already imported.

    A test of imports, of interpreter options or of unseeded global generators needs `run_script` itself.
    """
    return torch_imported()(run_script)


@pytest.fixture(scope="module", autouse=True)
def only_what_the_file_names(request):
    """Keep from this file's pools the packages and Gymnasium ids that only other files have brought in.

    A pool reads the script's modules and registrations when it starts, and for those of the whole suite that
    takes half a second. A package counts as the file's if the file, or a helper in its folder, names it or
    one of its ids. Of the others a pool reads only what a factory names, as it does of any large package.
    """
    helpers = [path for path in request.path.parent.glob("*.py") if not path.name.startswith("test_")]
    text = " ".join(path.read_text() for path in [request.path, *helpers])
    words = {"gymnasium", "tests", *re.findall(r"\w+", text)}
    # This does not import Gymnasium. A test that needs it has done so.
    registry = getattr(sys.modules.get("gymnasium"), "registry", {})
    homes = {env_id: package_of(spec.entry_point) for env_id, spec in registry.items()}
    words |= {home for env_id, home in homes.items() if re.match(r"\w*", env_id)[0] in words}
    hidden = {env_id: registry.pop(env_id) for env_id, home in homes.items() if home not in words}
    unread = {name.partition(".")[0] for name in list(sys.modules)} - words
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(modules, "_TOOLS", modules._TOOLS | unread | TOOLS)
        yield
    registry.update(hidden | registry)


def package_of(entry_point):
    module = entry_point if isinstance(entry_point, str) else str(getattr(entry_point, "__module__", ""))
    return re.match(r"\w*", module)[0]


@pytest.fixture
def prompt_freeing():
    """Skip a test of memory where a dropped TensorDict waits for the garbage collector."""
    pytest.importorskip("tensordict", "0.8.2")


@pytest.fixture(autouse=True)
def nothing_is_left(request):
    """Fail a test that leaves a process, a descriptor or a segment behind.

    A test with a fixture that outlives it and holds its own, such as a cluster, sets `keeps_descriptors`.
    """
    _once._shown.clear()
    processes, descriptors = pool_processes(), pool_descriptors()
    shared_pools = weakref.WeakSet(_lifecycle._lifecycles)
    yield

    def leftovers():
        left = [process.pid for process in pool_processes() - processes]
        extra = pool_descriptors() - descriptors
        # A pool that several tests share keeps the memory of its latest rollouts until it is closed.
        if any(not pool.unusable for pool in shared_pools):
            extra = {target for target in extra if "envpool-svc-block" not in target}
        if request.node.get_closest_marker("keeps_descriptors"):
            return left + [target for target in extra if "envpool" in target]
        return left + list(extra)

    deadline = time.monotonic() + 3
    while (left := leftovers()) and time.monotonic() < deadline:
        if not gc.collect():
            time.sleep(0.05)
    for pid in (item for item in left if isinstance(item, int)):
        psutil.Process(pid).kill()
    assert not left
