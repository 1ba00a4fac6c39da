"""What is public stays for good: every public name is documented, and every promised one exists."""

import importlib
import inspect
import pkgutil
import re
import subprocess
import sys
import warnings

import pytest

import envpool_svc
import envpool_workers
from envpool_svc import AsyncEnvPool, EnvBase, ReplayBuffer, TransformedEnv, errors, specs, timeit, transforms
from envpool_svc.gymnasium import PoolVectorEnv
from envpool_svc.normalization import RunningNorm
from envpool_svc.sb3 import PoolVecEnv
from tests.processes import ROOT
from tests.toy_envs import CountingEnv, Hooked

PROMISED = {
    "envpool_svc": "AsyncEnvPool EnvBase TransformedEnv check_env_specs ReplayBuffer timeit EnvPoolError "
    "replay_crash Stats Policy ExternalEnv "
    "SchemaKeyError SpecError EnvError WorkerDiedError PoolTimeoutError WorkerTimeoutError PoolStateError",
    "envpool_svc.specs": "Unbounded Bounded Categorical MultiCategorical Binary NonTensor Composite "
    "from_gymnasium to_gymnasium",
    "envpool_svc.transforms": "Transform Compose",
}
SPEC = "shape rand zero is_in"
PROMISED_MEMBERS = {
    "AsyncEnvPool": "reset step_and_maybe_reset step observe send recv rand_action rollout evaluate call "
    "get_attr set_attr infos render stats as_gymnasium as_sb3 as_torchrl close num_envs num_workers "
    "worker_pids observation_spec action_spec schema warnings state_dict load_state_dict clone "
    "episodes lease",
    "Schema": "to_dict",
    "Stats": "steps steps_per_second restarts to_dict",
    "WarningRecord": "category message count workers",
    "EnvPoolError": "reproduce save",
    "SchemaKeyError": "schema",
    "SpecError": "problems env_indices",
    **dict.fromkeys(["EnvError", "WorkerDiedError", "PoolTimeoutError", "WorkerTimeoutError"], "env_indices"),
    **dict.fromkeys(["Unbounded", "Bounded", "Categorical", "MultiCategorical", "Binary", "NonTensor"], SPEC),
    "Composite": f"{SPEC} batch_size pop separates is_empty",
    "EnvBase": "reset step observation_spec action_spec reward_spec info_spec check_env_specs auto_specs_",
    "TransformedEnv": "base_env transform",
    "timeit": "start elapsed todict print erase",
    "ReplayBuffer": "extend sample sample_slices episodes update_priority save load beta",
}
PROMISED_ARGUMENTS = {
    AsyncEnvPool: "make_env num_workers * num_envs env_kwargs device info_keys extra_keys validate "
    "start_timeout step_timeout close_timeout max_restarts start_method worker_init threads_per_worker "
    "worker_output sync_timing concurrent record_crashes cluster cluster_resources",
    AsyncEnvPool.episodes: "self policy tasks * repeats seed min_get max_steps",
    AsyncEnvPool.reset: "self seed options * env_indices",
    AsyncEnvPool.recv: "self min_get * max_get timeout",
    AsyncEnvPool.rollout: "self steps policy * min_get",
    AsyncEnvPool.evaluate: "self policy episodes * seed",
    AsyncEnvPool.infos: "self env_indices * final",
    ReplayBuffer: "capacity batch_size * device path seed n_step gamma prioritized alpha beta",
    TransformedEnv: "env transform * auto_unwrap",
    envpool_svc.check_env_specs: "env * steps seed",
    timeit: "name sync device *",
}


def public(names):
    return {name for name in names if not name.startswith("_")}


# Only what the reference names is public. Other packages export names for each other.
REFERENCE = (ROOT / "docs" / "api.md").read_text()
LISTED = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", REFERENCE))))
MODULES = list(map(importlib.import_module, sorted(set(re.findall(r"`(envpool_svc[.\w]*)`", REFERENCE)))))


def names_of(module):
    def is_submodule(name):
        return getattr(getattr(module, name), "__name__", None) == f"{module.__name__}.{name}"

    def is_standard(name):
        return getattr(getattr(module, name), "__module__", "").partition(".")[0] in sys.stdlib_module_names

    names = public([*dir(module), *vars(module)])
    exported = names & set(getattr(module, "__all__", ()))
    return exported | {name for name in names if not (is_submodule(name) or is_standard(name))}


def own_members(thing):
    """Return the public names of an object, less those that another library's base class gives it."""
    names = public(dir(thing))
    for base in type(thing).__mro__:
        if not base.__module__.startswith("envpool_"):
            set_by_init = getattr(getattr(base.__init__, "__code__", None), "co_names", ())
            names -= {*dir(base), *inspect.get_annotations(base), *set_by_init}
    return names


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    """One of everything that users get. They have been used, since some attributes appear only then."""

    def warn(env, result):
        warnings.warn("low on fuel", stacklevel=1)

    with warnings.catch_warnings(), AsyncEnvPool(lambda: Hooked(warn), 1) as pool:
        warnings.simplefilter("ignore")
        buffer = ReplayBuffer(8, prioritized=True)
        buffer.extend(pool.rollout(2))
        stats = pool.stats()
        with pool.lease() as leased:
            leased.reset()
        faces = [
            pool.as_gymnasium(),
            pool.as_sb3(),
            pool.as_torchrl(),
            PoolVecEnv(CountingEnv, num_workers=0),
            PoolVectorEnv([CountingEnv], num_workers=0),
        ]
        for face in faces:
            face.reset()
    faces[-2].close()
    faces[-1].close()
    stock = [
        transforms.Transform(),
        transforms.StepCounter(),
        transforms.RewardSum(),
        transforms.RewardScaling(),
        transforms.RewardClipping(),
        transforms.DoubleToFloat(),
        transforms.ObservationNorm(),
        transforms.CatFrames(2),
    ]
    env = TransformedEnv(CountingEnv(), transforms.Compose(*stock))
    env.reset()
    env.step(0)
    with envpool_svc.ExternalEnv(sys.executable, "CartPole-v1") as external:
        external.reset()
    return [
        *(pool, pool.schema, *pool.warnings, leased, *faces, buffer, RunningNorm(), timeit("name").start()),
        *(stats, stats.phases["waiting"], stats.batch_sizes, *stats.envs, *stats.workers),
        *stats.nodes.values(),
        *(specs.Unbounded(2), specs.Bounded(0, 1), specs.Categorical(2)),
        *(specs.MultiCategorical([2]), specs.Binary(2), specs.NonTensor(), specs.Composite({})),
        *(EnvBase(), external, env, env.transform, *stock),
        *(transforms.CatTensors(), transforms.RescaleAction(), transforms.ActionChunks(2)),
        envpool_svc.check_env_specs(CountingEnv(2), steps=4),
        errors.Problem("key", "expected", "found"),
        *(getattr(errors, name)() for name in errors.__all__ if name.endswith("Error")),
    ]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__)
def test_a_module_has_only_the_names_that_the_reference_lists(module):
    names = names_of(module)
    assert names == set(getattr(module, "__all__", ()))
    assert names - LISTED == set()
    assert not names or module.__name__.rpartition(".")[2] in LISTED


def test_every_other_package_says_that_it_is_not_public():
    found = [f"envpool_svc.{each.name}" for each in pkgutil.iter_modules(envpool_svc.__path__)]
    others = {importlib.import_module(name) for name in found if "._" not in name} - set(MODULES)
    assert len(MODULES) >= 10
    assert [each for each in (*others, envpool_workers) if "Nothing here is public" not in each.__doc__] == []


def unexplained(function, text):
    """Return what a docstring leaves out: the function's named arguments, or everything."""
    if not text:
        return ["the docstring"]
    parameters = inspect.signature(function).parameters.values()
    named = {each.name for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
    return sorted(public(named) - {"self", *re.findall(r"\w+", text)})


def undocumented(thing):
    """Return, by member, what an editor could not show of an object that users get."""
    ours = [base for base in type(thing).__mro__ if base.__module__.startswith("envpool_")]
    described = set(re.findall(r"\w+", " ".join(base.__doc__ or "" for base in ours)))
    gaps = {}
    for name in own_members(thing):
        member = inspect.getattr_static(type(thing), name, None)
        if inspect.isroutine(member) and callable(getattr(thing, name)):
            gaps[name] = unexplained(getattr(thing, name), inspect.getdoc(getattr(thing, name)))
        elif name not in described and not (isinstance(member, property) and member.__doc__):
            gaps[name] = ["the docstring"]
    return {f"{type(thing).__name__}.{name}": gap for name, gap in gaps.items() if gap}


def test_every_public_member_has_a_docstring_with_its_arguments(objects):
    gaps = {name: gap for thing in objects for name, gap in undocumented(thing).items()}
    assert not gaps, f"Document these, or start them with an underscore: {gaps}"


def test_every_exported_name_has_a_docstring_with_its_arguments():
    exported = {getattr(module, name) for module in MODULES for name in getattr(module, "__all__", ())}
    # Users catch errors and get Stats, and make neither. Policy is a type.
    made = exported - {envpool_svc.Stats, envpool_svc.Policy, *(getattr(errors, x) for x in errors.__all__)}
    gaps = {each.__name__: gap for each in made if (gap := unexplained(each, each.__doc__))}
    assert not gaps, gaps
    assert all(each.__doc__ for each in exported - {envpool_svc.Policy})


def test_the_version_is_the_same_everywhere():
    assert f'\nversion = "{envpool_svc.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
    assert re.search(r"^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.M)[1] == envpool_svc.__version__


def test_every_exported_class_is_among_those_objects(objects):
    exported = {getattr(module, name) for module in MODULES for name in getattr(module, "__all__", ())}
    walked = {base for thing in objects for base in type(thing).__mro__}
    assert set(filter(inspect.isclass, exported)) - walked == set()


def test_every_promised_name_exists(objects):
    found = {module.__name__: names_of(module) for module in MODULES}
    found |= {type(thing).__name__: dir(thing) for thing in objects}
    promised = [
        (home, name) for home, names in (PROMISED | PROMISED_MEMBERS).items() for name in names.split()
    ]
    assert [(home, name) for home, name in promised if name not in found[home]] == []


@pytest.mark.parametrize("function", PROMISED_ARGUMENTS, ids=lambda function: function.__name__)
def test_promised_arguments_keep_their_names_and_places(function):
    positional, keywords = map(str.split, PROMISED_ARGUMENTS[function].split("*"))
    parameters = inspect.signature(function).parameters
    assert list(parameters)[: len(positional)] == positional
    assert set(keywords) <= set(parameters)


def test_a_new_member_is_seen_and_an_inherited_one_is_not():
    class Leaky(RunningNorm):
        __module__ = "envpool_svc.leaky"

        def helper(self):
            self.cache = self._kept = None

    leaky = Leaky()
    leaky.helper()
    assert own_members(leaky) - own_members(RunningNorm()) == {"helper", "cache"}
    assert "state_dict" not in own_members(leaky)
    assert set(undocumented(leaky)) == {"Leaky.helper", "Leaky.cache"}
    assert unexplained(lambda steps, seed: None, "Take `steps` steps.") == ["seed"]


def test_importing_the_pool_imports_neither_gymnasium_nor_torch():
    code = "import sys, envpool_svc.pool; assert not {'gymnasium', 'torch'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
