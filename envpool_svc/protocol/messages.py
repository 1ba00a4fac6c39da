"""What the side channel carries.

Users' objects travel inside these as bytes from `pack`, so a value that cannot be pickled or
unpickled fails by itself, and never takes the message around it along.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from envpool_svc.errors import Problem
from envpool_svc.objects.pickler import Pickler
from envpool_svc.protocol import limits

if TYPE_CHECKING:
    from envpool_svc.protocol._layout import Key
    from envpool_svc.protocol.blocks import Address


def pack(value: object) -> bytes:
    """Pickle a user's value for the side channel."""
    # Lambdas and classes from `__main__` need cloudpickle, which costs more than a short string does.
    data = pickle.dumps(value) if type(value) is str else Pickler().dumps(value)
    limits.require("bytes in one side-channel message", len(data), limits.MESSAGE_BYTES)
    return data


class Timeouts(NamedTuple):
    """The seconds that one env's factory, and its other calls, may take."""

    start: float | None = None
    step: float | None = None


class Recipe(NamedTuple):
    """All that a worker needs before it can build its envs."""

    envs: range  # The envs whose rows the segment holds.
    factories: list[Any]  # These, `kwargs` and `worker_init` are each a `process.captures.Sealed`.
    kwargs: list[Any]
    choices: dict[int, tuple[int, int]]  # For each env or batch, its place in `factories` and in `kwargs`.
    worker_init: Any
    registrations: Any  # A `process.registry.Registrations`.
    script: Any  # A `process.script.Script`, the state of the caller's process that envs may read.
    imports: Sequence[str] = ()
    concurrent: Timeouts | None = None  # Given if envs wait side by side. The worker then times each.
    batched: bool = False


# Requests from the parent. A worker answers each of these with None.


class Build(NamedTuple):
    envs: range
    entropy: tuple[int, ...] | None  # Seeds the worker's global generators.
    records: Address | None = None  # The file for the records of `record_crashes`.


class Attach(NamedTuple):
    layout: bytes
    check_bounds: bool


class Collect(NamedTuple):
    """The rollout that steps in the mode ROLLOUT belong to.

    With a `job`, the first such step runs the whole rollout. Otherwise the parent gives the actions of each.
    """

    serial: int
    steps: int
    size: int  # The bytes of the rollout's block, which has a row for every env of the pool.
    block: Address | None = None  # On a cluster, each host fills this in.
    reusable: tuple[int, ...] = ()  # The inodes of the blocks that are worth keeping mapped.
    job: Address | bytes | None = None  # A Job, in a block or, for other machines, as the bytes of one.


class Settings(NamedTuple):
    """Answered with `Settled`, which marks the point where all earlier commands are over."""

    serial: int = 0
    whole_infos: bool = False
    spans: bool = False
    collect: Collect | None = None


class Reset(NamedTuple):
    """`seeds` and `options` have one entry per env, or one for a whole batch."""

    envs: Sequence[int]
    seeds: list[int | None]
    options: list[bytes]
    entropy: tuple[int, ...] | None


class NoOptions(dict[str, Any]):
    """In the place of reset options, has `reset` called without that keyword, as Stable-Baselines3 does."""


class LoanOptions(NamedTuple):
    """In the place of a lent env's reset options: those options, and what holds until its next reset."""

    options: Any
    whole_infos: bool = False
    max_steps: int | None = None  # The parent cuts the episode there, and the worker keeps its last info.


class Actions(NamedTuple):
    """The next step's actions, one per env of the worker, which it takes in the place of the table's."""

    actions: bytes


class Call(NamedTuple):
    """Runs `function(env, *arguments)` on each env, and answers with the results."""

    envs: Sequence[int]
    function: bytes | str  # A name is that of a method of the worker's Episodes, which gets the env's row.
    arguments: list[bytes]
    label: str
    attribute: str = ""  # What a `set_attr` sets. An env that has answered gets it again after a restart.
    watch: bool = False  # Whether this is the user's code, which may reset, step or close the env.


class Instead(NamedTuple):
    """Requests, each for one env, that are carried out in the place of that env's next step."""

    requests: list[Reset | Call]


class Abandon(NamedTuple):
    """Nobody wants the result of these envs' last steps. A concurrent worker cancels their `async` calls."""

    envs: Sequence[int]


class Revive(NamedTuple):
    """Makes envs usable after a fault. The next step of each is marked as lost."""

    envs: Sequence[int]
    rebuild: bool
    seeds: list[int | None]  # An env with None is not reset.
    attributes: list[list[bytes]]  # The arguments of each `set_attr` so far.
    rows: dict[Key, Any]  # Their last good rows, which replace any half-written ones.
    learned: list[dict[int, bytes]]  # The wrappers of each env's last `Learned`.


class Close(NamedTuple):
    pass


# In both directions.


class Objects(NamedTuple):
    """Values for columns outside the segment, as key, env and pickle.

    No bytes stand for None. A key of None copies the env's state to its final columns.
    """

    writes: list[tuple[Key | None, int, bytes]]


# From a worker.


class Started(NamedTuple):
    pid: int


class Stepped(NamedTuple):
    """These envs, or all of the worker's, have stepped. An env whose step failed is not among them."""

    envs: Sequence[int] | None
    when: float


class Settled(NamedTuple):
    serial: int


class Described(NamedTuple):
    env: int
    description: bytes


class Answer(NamedTuple):
    env: int
    value: bytes
    in_step: bool = False  # Whether the call took the place of a step.


class Moved(NamedTuple):
    """A remote call has reset, stepped or closed an env, or a batch, so that its row is out of date."""

    env: int


class Stuck(NamedTuple):
    """An env has outlasted `setting`, and only the end of its worker can stop it."""

    env: int
    phase: str
    setting: str
    stack: str


class InfoKeys(NamedTuple):
    names: list[str]


class Rebuilt(NamedTuple):
    """An env has been rebuilt. The worker copies its envs' meters itself, since it may step on at once."""

    env: int
    meters: Any


class Learned(NamedTuple):
    """The state of an env's wrappers that gather statistics, which the env's replacement is to start from."""

    env: int
    wrappers: dict[int, bytes]


class Span(NamedTuple):
    """When a worker was busy with one command, by its machine's `perf_counter`."""

    name: str
    start: float
    end: float
    envs: int


class Caught:
    """An exception with its frames. In another process it arrives as its pickle, or as no bytes at all."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        try:
            return bytes, (pack(self.error),)
        except Exception:
            return bytes, ()


class Collected(NamedTuple):
    """A worker's part of a rollout, as a pickled Result, or else why its policy has failed."""

    result: bytes
    error: Caught | bytes = b""
    cause: Caught | bytes = b""


class Raised(NamedTuple):
    """An env, its factory or a call on it raised."""

    env: int
    doing: str
    summary: str
    traceback: str
    exception: Caught | bytes
    hint: str
    in_step: bool = False  # Whether it belongs to a step, and not to a request.
    after_step: bool = False  # Whether that step is complete, and only its automatic reset has failed.
    moment: str = ""  # The step, the episode and the seed, which the parent fills in.
    origin: str = ""  # The exception's class, and the line that raised it.
    crash: Any = None  # What `record_crashes` has kept, which the parent fills in.


class Refused(NamedTuple):
    """An env returned a value that does not fit its spec."""

    env: int
    problems: list[Problem]
    hint: str
    in_step: bool = False  # These four are as in Raised.
    after_step: bool = False
    moment: str = ""
    crash: Any = None


class Warned(NamedTuple):
    """A warning, and how often it occurred since the last report."""

    categories: tuple[tuple[str, str], ...]  # Module and name of its class, then of each base.
    message: str
    filename: str
    lineno: int
    module: str
    group: tuple[str, ...]  # Equal for warnings that count as the same.
    times: int


class Logged(NamedTuple):
    """A log record, for the handlers of one of the caller's loggers."""

    logger: str
    record: dict[str, Any]
    handled_by: tuple[str, ...]  # The worker's own handlers on that logger.
    has_own_level: bool  # Whether the level that let it through was set in the worker.


# From the fork server.


class Exited(NamedTuple):
    status: int  # An exit code, or a negated signal number.
