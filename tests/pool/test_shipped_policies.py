"""A policy in the workers acts as in the caller, changes nothing for the envs, and loses no state."""

import importlib
import itertools
import re
import textwrap
import threading

import numpy as np
import pytest
import torch
from tensordict.nn import TensorDictModule

from envpool_svc import AsyncEnvPool, EnvPoolError
from tests.templates import pool_with_torch
from tests.toy_envs import CountingEnv

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

# Each source holds the value INITIAL somewhere, and has `put` to replace it. `use` stands for the policy's
# statements, in which the first string stands for the value. The second string must be in its name.
HOLDERS = {
    "closure": ("held", "held", """
        def make():
            held = INITIAL
            def put(value):
                nonlocal held
                held = value
            def policy(td):
                nonlocal held
                use
            return policy, put
        policy, put = make()"""),
    "global": ("held", "held", """
        held = INITIAL
        def put(value): globals()["held"] = value
        def helper(td):
            global held
            use
        policy = lambda td: helper(td)"""),
    "global of a method": ("held", "held", """
        held = INITIAL
        def put(value): globals()["held"] = value
        class Agent:
            def __call__(self, td):
                global held
                use
        policy = Agent()"""),
    "instance": ("self.held", "policy.held", """
        class Agent(torch.nn.Module):
            def forward(self, td):
                use
        policy = Agent()
        def put(value): policy.held = value
        put(INITIAL)"""),
    "slot": ("self.held", "policy.held", """
        class Agent:
            __slots__ = ["held"]
            def act(self, td):
                use
        agent = Agent()
        policy = agent.act
        def put(value): agent.held = value
        put(INITIAL)"""),
    "base class": ("type(self).held", "held", """
        class Base:
            held = INITIAL
        class Agent(Base):
            def __call__(self, td):
                use
        policy = Agent()
        def put(value): Base.held = value"""),
    "config class": ("Config.held", "Config.held", """
        class Config:
            held = INITIAL
        def policy(td):
            use
        def put(value): Config.held = value"""),
    "default argument": ("box[0]", "default box", """
        def policy(td, box=[INITIAL]):
            use
        def put(value): policy.__defaults__[0][0] = value"""),
    "function attribute": ("policy.held", "policy.held", """
        def policy(td):
            use
        def put(value): policy.held = value
        put(INITIAL)"""),
    "own decorator": ("held", "held", """
        held = INITIAL
        def put(value): globals()["held"] = value
        def decorate(inner):
            @functools.wraps(inner)
            def outer(td):
                global held
                use
            return outer
        @decorate
        def policy(td): pass"""),
    "library's decorator": ("held", "held", """
        held = INITIAL
        def put(value): globals()["held"] = value
        @torch.no_grad()
        def policy(td):
            global held
            use"""),
    "partial": ("settings['held']", "['held']", """
        def act(td, settings):
            use
        policy = functools.partial(act, settings={"held": INITIAL})
        def put(value): policy.keywords["settings"]["held"] = value"""),
    "module": ("config.held", "config.held", """
        from user_package import config
        def put(value): config.held = value
        put(INITIAL)
        def policy(td):
            use"""),
    "local import": ("user_package.config.held", "config.held", """
        def put(value): importlib.import_module("user_package.config").held = value
        put(INITIAL)
        def policy(td):
            import user_package.config
            use"""),
}  # fmt: skip
PRELUDE = "import functools, importlib, itertools, random\nimport numpy as np, torch\n"
ANSWER = 'return td.set("action", td["env_index"] % 3).set("seen", torch.zeros(len(td)) + seen)'
ROWS = 'td["observation"][:, 0]'

READS = {
    "number": (lambda version: version + 0.5, "seen = V"),
    "tensor": (lambda version: torch.full((2,), version), "seen = V[1]"),
    "array": (lambda version: np.arange(version, version + 6)[::-2], "seen = V[1].item()"),
    "function": (lambda version: lambda: version, "seen = V()"),
}
STATES = {
    "counter": ("0", "V += 1; seen = 0"),
    "tensor counter": ("torch.zeros(())", "V += 1; seen = V > 1000"),
    "generator": ("np.random.default_rng(0)", "seen = V.random()"),
    "late generator": ("None", "V = V or random.Random(0); seen = V.random()"),
    "torch generator": ("torch.Generator()", "seen = torch.rand((), generator=V)"),
    "iterator": ("iter(range(99))", "seen = next(V)"),
    "buffer": ("torch.nn.BatchNorm1d(2)", "seen = V(torch.eye(2))[0, 0]"),
    "previous input": ("None", f"seen = 0 if V is None else V; V = {ROWS}.clone()"),
    "state by env": ("np.zeros(4)", f"i = td['env_index'].numpy(); seen = torch.tensor(V[i]); V[i] = {ROWS}"),
    "history": ("[]", "V.append(None); seen = len(V) > 2"),
    "flag": ("False", "seen = V; V = True"),
}
NO_STATES = {
    "scratch": ("torch.zeros(4)", f"V[: len(td)] = {ROWS}; seen = V[: len(td)]"),
    "new scratch": ("None", f"V = {ROWS} * 2; seen = V"),
    "cache": ("{}", f"seen = torch.tensor([V.setdefault(x, x * x) for x in {ROWS}.tolist()])"),
    "lazy constant": ("None", "V = torch.ones(()) if V is None else V; seen = V"),
    "log": ("[]", "V.append(len(td)); seen = 1"),
}
_serials = itertools.count()


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("user")
    for name in ("user_package", "site-packages"):
        (folder / name).mkdir()
    (folder / "user_package" / "config.py").write_text("held = None")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder), patch.syspath_prepend(folder / "site-packages")
        yield folder


@pytest.fixture(scope="module")
def workers(folder):
    with pool_with_torch(CountingEnv, 2, num_envs=4) as pool:
        yield pool


@pytest.fixture
def pool(workers):
    yield workers
    workers.reset()


def program(folder, place, source):
    """Run `source` as the script or as a module, and return its globals."""
    source = PRELUDE + textwrap.dedent(source)
    if place == "script":
        exec(source, names := {"__name__": "__main__"})
        return names
    name = f"user_{next(_serials)}"
    (folder / ("site-packages" if place == "installed" else "") / f"{name}.py").write_text(source)
    importlib.invalidate_caches()
    return vars(importlib.import_module(name))


def holding(folder, place, holder, initial, use):
    expression, _, source = HOLDERS[holder]
    statements = re.sub(r"\bV\b", expression, use) + "; " + ANSWER
    return program(
        folder, place, f"{source}\n".replace("INITIAL", initial).replace(" use\n", f" {statements}\n")
    )


def seen(pool, policy, in_workers=True, steps=4):
    pool.reset()
    return pool.rollout(steps, policy, in_workers=in_workers)["seen"].tolist()


every_holder = pytest.mark.parametrize(
    ("holder", "place"), list(itertools.product(HOLDERS, ["script", "module"]))
)


@every_holder
def test_a_policy_reads_what_the_caller_holds_at_the_call(pool, folder, holder, place):
    for make, use in READS.values():
        names, runs = holding(folder, place, holder, "None", use), []
        for version in (1, 2):
            names["put"](make(version))
            runs.append(seen(pool, names["policy"], steps=1))
            assert runs[-1] == seen(pool, names["policy"], in_workers=False, steps=1)
        assert runs[0] != runs[1]


@every_holder
def test_a_change_of_state_is_an_error_that_names_the_value(pool, folder, holder, place):
    for kind, (initial, use) in STATES.items():
        policy = holding(folder, place, holder, initial, use)["policy"]
        with pytest.raises(EnvPoolError, match="(?s)changed its own state.*carried keys.*groups") as caught:
            pytest.fail(f"{kind} gave {seen(pool, policy)}")
        assert HOLDERS[holder][1] in str(caught.value).splitlines()[0].partition("lost: ")[2], kind


@every_holder
def test_scratch_values_and_caches_are_not_state(pool, folder, holder, place):
    for kind, (initial, use) in NO_STATES.items():
        policy = holding(folder, place, holder, initial, use)["policy"]
        assert seen(pool, policy) == seen(pool, policy, in_workers=False) == seen(pool, policy), kind


@pytest.mark.parametrize("num_workers", [0, 1])
def test_the_envs_keep_their_own_values_of_what_the_policy_reads(folder, num_workers):
    source = """
        from tests.toy_envs import CountingEnv
        scale, scratch = 1, torch.zeros(1)
        class Rules:
            bonus = 10
            @staticmethod
            def reward():
                return scale + Rules.bonus + scratch.item()
        class Env(CountingEnv):
            def step(self, action):
                global scale
                scale += 100
                return self.observe(action), Rules.reward(), False, False, {}
        def policy(td):
            scratch.fill_(0.5)
            return td.set("action", td["env_index"]).set("seen", torch.full([2], Rules.reward()))
    """
    programs = [program(folder, place, source) for place in ("module", "script")]
    factories = [names["Env"] for names in programs]
    with pool_with_torch(factories, num_workers) as pool:
        for names in programs:
            names["scale"], names["Rules"].bonus = 2, 20
        batches = [pool.rollout(2, names["policy"], in_workers=True) for names in programs] + [
            pool.rollout(1)
        ]
    # Without workers, the envs' values are the caller's, and the first rollout has added 200 to both scales.
    base, moved = (11, 0) if num_workers else (22, 200)
    assert [batch["seen"].unique().item() for batch in batches[:2]] == [22.5, 22.5 + moved]
    rewards = torch.cat([batch["next", "reward"][..., 0] for batch in batches], 1)
    assert rewards.tolist() == [[base + 100 * step for step in range(1, 6)]] * 2
    assert [names["scratch"].item() for names in programs] == [0, 0]


def answering(compute):
    return lambda td: td.set("action", td["env_index"] % 3).set("seen", torch.zeros(len(td)) + compute(td))


def test_values_that_are_reached_in_unusual_ways_are_current(pool, folder, monkeypatch):
    installed = program(folder, "installed", """
        LEVEL, _is_ready = 0, False
        class Agent:
            level = 0
            def value(self): return inner() + self.level
        def inner(): return LEVEL
    """)  # fmt: skip
    user = program(folder, "module", f"""
        import os, threading, {installed["__name__"]} as installed
        LEVEL, lock = 0, threading.Lock()
        class Agent:
            guard = threading.Lock()
            @functools.cached_property
            def level(self): return LEVEL
            def value(self):
                with self.guard: return self.level
        @functools.cache
        def cached(): return dict()
        @functools.lru_cache(2)
        def bounded(name, size): return dict()
        @functools.singledispatch
        def dispatched(x): return LEVEL
        ways = [
            lambda td: Agent().value(),
            lambda td: cached()["level"],
            lambda td: bounded("a", size=(1, 2))["level"],
            lambda td: dispatched(1),
            lambda td: globals()["LEVEL"],
            lambda td: getattr(importlib.import_module("user_package.config"), "".join("held")),
            lambda td: int(os.environ["POLICY_LEVEL"]),
            lambda td: installed.Agent().value() / 2,
            lambda td: installed.LEVEL,
        ]
    """)  # fmt: skip
    config = importlib.import_module("user_package.config")
    for level in (1, 2):
        user["LEVEL"] = installed["LEVEL"] = installed["Agent"].level = config.held = level
        user["cached"]()["level"] = user["bounded"]("a", size=(1, 2))["level"] = level
        monkeypatch.setenv("POLICY_LEVEL", str(level))
        found = [seen(pool, answering(way), steps=1) for way in user["ways"]]
        assert found == [[[level]] * 4] * len(found)


def test_a_policy_may_use_a_named_tuple_and_a_submodule_that_the_script_has_imported(pool, folder):
    names = program(folder, "script", """
        import typing, xml.dom.minidom
        class Output(typing.NamedTuple):
            value: int
        compute = lambda td: Output(xml.dom.minidom.Node.TEXT_NODE).value
    """)  # fmt: skip
    assert seen(pool, answering(names["compute"]), steps=1) == [[3]] * 4


def test_functions_that_share_a_variable_still_share_it(pool):
    rows = None

    def write(td):
        nonlocal rows
        rows = td["observation"][:, 0]

    assert seen(pool, answering(lambda td: write(td) or rows)) == [[0, 1, 2, 3]] * 4


def test_views_share_their_memory_and_tensors_keep_their_properties(pool):
    scratch, large = torch.zeros(4, 3), torch.zeros(1 << 28, dtype=torch.uint8)
    column, array, one = scratch[:, 0], scratch.numpy()[::-1, 0], torch.ones(1, 3)[:, 0]
    latent, corner, empty = torch.ones(2, requires_grad=True), large[5:7], torch.empty(0, 2)
    grown = torch.zeros(1)
    spread, half = torch.ones(1).expand(4), torch.ones(2, dtype=torch.bfloat16)

    def compute(td):
        scratch[: len(td)] = td["observation"]
        grown.resize_(8).zero_()
        with torch.enable_grad():
            (gradient,) = torch.autograd.grad(latent.square().sum(), latent)
        assert (
            corner.untyped_storage().nbytes() == 2 and empty.shape == (0, 2) and half.dtype == torch.bfloat16
        )
        return column[: len(td)] * one * spread[0] + 10 * array[-1].item() + 100 * gradient[0]

    assert seen(pool, answering(compute)) == [[200, 211, 222, 233]] * 4


def test_only_the_state_is_named_and_a_random_policy_with_scratch_has_none(pool):
    class Agent:
        scratch = previous = None

        def __call__(self, td):
            self.scratch = td["observation"] * 2
            before, self.previous = self.previous, td["observation"][:, 0].clone()
            return 0 if before is None else before

    class Unseeded:
        def __call__(self, td):
            self.last = np.random.default_rng().integers(2, size=1)
            return self.last.item() + torch.rand(())

    agent, lazy = Agent(), torch.nn.LazyLinear(1)
    with pytest.raises(EnvPoolError, match=r"lost: compute\.previous\.\n"):
        seen(pool, answering(agent))
    with pytest.raises(EnvPoolError, match=r"lost: lazy\."):
        seen(pool, answering(lambda td: lazy(td["observation"])[:, 0]))
    for _ in range(10):
        assert len(seen(pool, answering(Unseeded()))) == 4


@pytest.mark.parametrize("num_workers", [0, 2])
def test_a_stream_and_an_evaluation_refuse_state_too(pool, num_workers):
    net = torch.nn.Sequential(torch.nn.Linear(3, 3))

    def learning(td):
        net[0].weight.data[0, 0] += 1
        return td["env_index"] % 3

    with AsyncEnvPool(CountingEnv, 0, num_envs=2) as in_process:
        own = pool if num_workers else in_process
        own.set_attr("episode_length", 3)
        for call in (
            lambda: next(own.stream(2, learning)),
            lambda: own.evaluate(learning, 4, in_workers=True),
        ):
            with pytest.raises(EnvPoolError, match=r"lost: net\.0\.weight\."):
                call()
        own.set_attr("episode_length", 10**6)


def test_a_global_that_cannot_be_pickled_is_named(pool, folder):
    names = program(folder, "module", "lock = None\ndef policy(td): return lock")
    names["lock"] = threading.Lock()
    with pytest.raises(TypeError, match="because of 'lock'"):
        seen(pool, names["policy"])


def sb3_policy(tmp_path):
    from stable_baselines3 import PPO

    policy = PPO("MlpPolicy", CountingEnv(), seed=0).policy

    def compute(td):
        actions, _ = policy.predict(td["observation"].numpy(), deterministic=True)
        return policy(td["observation"], deterministic=True)[1][:, 0] + torch.from_numpy(actions)

    return policy, answering(compute)


def torchrl_policy(tmp_path):
    from torch.distributions import Categorical
    from torchrl.modules import MLP, ProbabilisticActor

    logits = TensorDictModule(MLP(3, 3, num_cells=[8]), ["observation"], ["logits"])
    actor = ProbabilisticActor(logits, ["logits"], distribution_class=Categorical, return_log_prob=True)
    return actor, lambda td: actor(td).set("seen", td["logits"][:, 0])


def through(net):
    return net, answering(lambda td: net(td["observation"])[:, 0])


def compiled_function(tmp_path):
    net = torch.nn.Linear(3, 1)
    forward = torch.compile(lambda x: net(x), backend="eager")
    return net, answering(lambda td: forward(td["observation"])[:, 0])


def distributed_policy(tmp_path):
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", rank=0, world_size=1)
    return through(torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(3, 1)))


parametrizations = torch.nn.utils.parametrizations
LIBRARIES = {
    "SB3": sb3_policy,
    "TorchRL": torchrl_policy,
    "weight_norm": lambda _: through(parametrizations.weight_norm(torch.nn.Linear(3, 1))),
    "spectral_norm": lambda _: through(parametrizations.spectral_norm(torch.nn.Linear(3, 1)).eval()),
    "LSTM": lambda _: (
        lstm := torch.nn.LSTM(3, 1),
        answering(lambda td: lstm(td["observation"][None])[0][0, :, 0]),
    ),
    "compiled module": lambda _: through(torch.compile(torch.nn.Linear(3, 1), backend="eager")),
    "compiled function": compiled_function,
    "DDP": distributed_policy,
}


@pytest.mark.keeps_descriptors
@pytest.mark.parametrize("name", LIBRARIES)
def test_the_policies_of_libraries_follow_their_weights(pool, name, tmp_path):
    net, policy = LIBRARIES[name](tmp_path)
    try:
        runs = []
        for _ in range(2):
            for parameter in net.parameters():
                parameter.data += 0.1
            runs.append(torch.tensor(seen(pool, policy, steps=1)))
            with torch.no_grad():
                torch.testing.assert_close(runs[-1], torch.tensor(seen(pool, policy, False, steps=1)))
        assert not runs[0].equal(runs[1])
    finally:
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()
