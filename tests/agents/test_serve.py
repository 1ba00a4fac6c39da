import base64
import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import gymnasium
import jsonschema
import numpy as np
import psutil
import pytest
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from envpool_svc.cli import _openenv, _serve
from envpool_svc.cli._main import main
from envpool_svc.cli._outcome import WrongCall
from envpool_svc.specs import NonTensor, from_gymnasium
from tests.agents.peers import openenv_python
from tests.processes import MARK, ROOT, eventually

TOKEN = "s3cret/+token"


class Server:
    def __init__(self, folder, *arguments, token=None):
        self._log = folder / "log"
        # A shared server outlives a test, so it must not count among the processes that a test has left.
        variables = os.environ | {"PYTHONPATH": str(ROOT), MARK: "server"}
        variables |= {"ENVPOOL_TOKEN": token} if token else {}
        command = [sys.executable, "-m", "envpool_svc", "serve", *arguments, "--port=0"]
        with open(self._log, "w") as log:
            self.process = subprocess.Popen(command, env=variables, stdout=log, stderr=log)
        assert eventually(lambda: "Serving on" in self.log or self.process.poll() is not None, 60)
        found = re.search(r"Serving on http://127.0.0.1:(\d+)\n", self.log)
        assert found, self.log
        self.port, self.headers = int(found[1]), {"Authorization": f"Bearer {token}"} if token else {}

    @property
    def log(self):
        return self._log.read_text()

    def connect(self, **options):
        options = {"additional_headers": self.headers, "proxy": None, "max_size": None} | options
        return connect(f"ws://127.0.0.1:{self.port}/ws", **options)

    def get(self, path, headers=None):
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)) as client:
            client.request("GET", path, headers=self.headers if headers is None else headers)
            response = client.getresponse()
            return json.load(response) if response.status == 200 else response.status

    def has_load(self, held, waiting):
        def load():
            stats = self.get("/stats")
            return stats["envs_held"], stats["clients_waiting"]

        return eventually(lambda: load() == (held, waiting))

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.terminate()
        try:
            self.process.wait(30)
        finally:
            self.process.kill()


def send(client, kind, **data):
    client.send(json.dumps({"type": kind, "data": data}))


def answer(client):
    return json.loads(client.recv(30))["data"]


def ask(client, kind, **data):
    send(client, kind, **data)
    return answer(client)


def step(client, action):
    data = ask(client, "step", action=action)
    return data.get("code") or data["observation"]["observation"]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    options = "--num-envs=2", "--step-timeout=2"
    with Server(tmp_path_factory.mktemp("serve"), "tests.agents.envs:Served", *options, token=TOKEN) as made:
        yield made


@pytest.mark.timeout(600)  # The first run installs the client.
def test_openenvs_own_client_works_in_both_its_forms(server):
    url = f"http://user:s3cret%2F+token@127.0.0.1:{server.port}"
    command = [openenv_python(), "-I", Path(__file__).with_name("stock_client.py"), url]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["async"] == [f"client {number}" for number in range(12)]
    assert "reset before a step" in seen["early"] and "EXECUTION_ERROR" in seen["early"]
    assert seen["reset"] == [{"observation": "seed 7"}, None, False]
    assert seen["steps"] == [
        {"observation": own, "reward": 1.0, "done": False, "metadata": {"left": left, "truncated": False}}
        for own, left in [({"observation": "typed"}, 2), ({"tool": "whole"}, 1)]
    ]
    assert seen["state"] == {"episode_id": "mine", "step_count": 2}
    assert not seen["title is taken for MCP"]
    assert seen["verifiers"] == [{"observation": "a model's reply"}, True]
    assert "exited with" in seen["death"] and seen["after death"] == {"observation": "seed 1"}
    assert seen["health"] == "healthy"
    source = Path(_serve.__file__).read_text() + Path(_openenv.__file__).read_text()
    used = set(re.findall(r'ProtocolError\(\s*"(\w+)"', source))
    assert used == set(seen["codes"]) - {"FACTORY_ERROR"}


def test_a_bad_message_gets_its_error_and_the_episode_goes_on(server):
    def nested(depth):
        return '{"type": "step", "data": {"action": %s}}' % ("[" * depth + "]" * depth)

    bad = {
        "INVALID_JSON": ["{", "", b"\xff\xfe", '{"type": "state"} 1'],
        "UNKNOWN_TYPE": ["{}", '{"type": "call", "data": {}}', '{"type": ["step"]}', '{"type": "mcp"}'],
        "VALIDATION_ERROR": [
            *("[]", '{"type": "step"}', '{"type": "step", "data": 1}', '{"type": "state", "more": 1}'),
            *(json.dumps({"type": "reset", "data": {"seed": seed}}) for seed in (-1, 1.5, "1", True, 2**64)),
            *(nested(63), nested(100_000), " " * (16 << 20) + "{}"),
        ],
    }
    with server.connect() as client:
        ask(client, "reset")
        for code, messages in bad.items():
            for message in messages:
                client.send(message)
                assert answer(client)["code"] == code, message[:80]
        client.send(nested(62))
        assert answer(client)["metadata"]["left"] == 99
        assert step(client, "\ud800 é") == "\ud800 é"
        with pytest.raises(ConnectionClosed):
            client.send("x" * (33 << 20))
            answer(client)


def test_a_fault_reaches_only_its_own_client(server):
    with server.connect() as bystander, server.connect() as client:
        ask(bystander, "reset")
        ask(client, "reset")
        step(client, ["say", "an answer"])
        error = ask(client, "step", action=["fail", "a \x1b]0;title\x07"])
        assert "ValueError: a " in error["message"] and "printed" not in error["message"]
        for order in ("exit", "hang"):
            assert step(client, "a") == "EXECUTION_ERROR"
            ask(client, "reset")
            assert step(client, order) == "EXECUTION_ERROR"
        # A worker that dies between episodes costs its client nothing.
        os.kill(ask(client, "reset")["metadata"]["pid"], signal.SIGKILL)
        assert ask(client, "reset", seed=3)["observation"] == {"observation": "seed 3"}
        assert ask(bystander, "step", action="a")["metadata"]["left"] == 99
    assert "\\x1b]0;title" in server.log and "\x1b" not in server.log
    assert server.log.count("Traceback from env") == 1
    assert "libtorch" not in Path(f"/proc/{server.process.pid}/maps").read_text()


def test_a_flood_that_is_never_read_holds_up_nobody(server):
    with server.connect() as client, server.connect(max_queue=1, close_timeout=0) as flooder:
        ask(client, "reset")
        for _ in range(2000):
            flooder.send("{")
        assert [step(client, number) for number in range(5)] == list(range(5))
        flooder.socket.shutdown(socket.SHUT_RDWR)
        assert server.has_load(1, 0)
        with contextlib.suppress(ConnectionClosed):
            for _ in range(2001):
                flooder.recv(30)


def test_the_token_is_demanded_and_shown_to_nobody(server):
    def basic(password):
        return {"Authorization": "Basic " + base64.b64encode(f"anyone:{password}".encode()).decode()}

    assert server.get("/health", {}) == {"status": "healthy"}
    for wrong in ({}, basic(""), basic(TOKEN[:-1]), basic(TOKEN + "x"), {"Authorization": "Basic é"}):
        assert server.get("/schema", wrong) == server.get("/stats", wrong) == 401
    with pytest.raises(InvalidStatus, match="401"):
        server.connect(additional_headers=basic("wrong"))
    with pytest.raises(InvalidStatus, match="403"):
        server.connect(origin="http://page.invalid")
    assert server.get("/ws", basic(TOKEN)) == 426 and server.get(f"/{TOKEN}") == 404
    with server.connect(additional_headers=basic(TOKEN)) as client:
        assert ask(client, "reset")["metadata"]["token"] is None
    assert "s3cret" not in server.log


def test_clients_wait_their_turn_and_the_end_closes_the_envs(tmp_path):
    closed = tmp_path / "closed"
    closed.mkdir()
    options = "--concurrent", "--num-envs=1", "--max-waiting=2", "--wait-timeout=0.2", "--idle-timeout=3"
    kwargs = f"--env-kwargs={json.dumps({'closed': str(closed)})}"
    with Server(tmp_path, "tests.agents.envs:AsyncAgent", *options, kwargs) as server:
        assert server.get("/health", {"Host": "page.invalid"}) == 403
        with server.connect() as first, server.connect() as second, server.connect() as third:
            ask(first, "reset", length=9)
            send(first, "step", action="hang")
            with server.connect() as fourth:
                assert answer(fourth)["code"] == "CAPACITY_REACHED"
            for waiter in (third, second):
                full = ask(waiter, "reset", length=9)
                assert (full["code"], full["active_sessions"]) == ("CAPACITY_REACHED", 1)
            assert server.has_load(1, 2)
            first.socket.shutdown(socket.SHUT_RDWR)
            assert server.has_load(1, 1)
            assert ask(second, "reset", length=9)["metadata"]["resets"] == 2
            assert "3 s of silence" in answer(second)["message"]
        with server.connect() as last:
            ask(last, "reset", length=9)
            children = psutil.Process(server.process.pid).children(recursive=True)
            send(last, "step", action="hang")
            server.process.terminate()
            assert answer(last)["code"] == "SESSION_ERROR"
        assert server.process.wait(30) == 143 and (closed / "0").exists()
        assert not any(child.is_running() and child.status() != "zombie" for child in children)
    assert "Restart" not in server.log and "Traceback" not in server.log


@pytest.mark.parametrize("can_be_rebuilt", [True, False])
def test_a_broken_env_fails_one_reset_while_a_sound_one_is_free(tmp_path, can_be_rebuilt):
    kwargs = json.dumps({"marker": None if can_be_rebuilt else str(tmp_path / "built")})
    with Server(
        tmp_path, "tests.agents.envs:FirstIsBroken", "--num-envs=2", "--env-kwargs", kwargs
    ) as server:
        for number in range(5):
            with server.connect() as client:
                if number == 0:
                    assert ask(client, "reset")["code"] == step(client, "a") == "EXECUTION_ERROR"
                assert "code" not in ask(client, "reset") and step(client, "a") == "a"
            assert server.has_load(0, 0)


def test_the_log_has_the_traceback_of_an_env_that_is_not_restarted(tmp_path):
    with Server(tmp_path, "tests.agents.envs:Served", "--num-envs=1", "--num-workers=0") as server:
        with server.connect() as client:
            ask(client, "reset")
            assert step(client, "raise") == step(client, "a") == "EXECUTION_ERROR"
        assert server.log.count('raise ValueError("the tool broke")') == server.log.count("A client's") == 1


def test_arrays_are_lists_and_a_wrong_action_costs_nothing(tmp_path):
    own = gymnasium.make("CartPole-v1")
    with Server(tmp_path, "CartPole-v1", "--num-envs=1", "--max-restarts=0") as server:
        with server.connect() as client:
            assert ask(client, "reset", seed=1)["observation"]["observation"] == own.reset(seed=1)[0].tolist()
            for wrong in (2, 0.5, "left", None, [0, 1], {"a": 1}, 10**30, float("nan")):
                assert step(client, wrong) == "VALIDATION_ERROR"
            assert step(client, 1) == own.step(1)[0].tolist()
            action = server.get("/schema")["action"]["properties"]["action"]
            assert action == {"type": "integer", "minimum": 0, "maximum": 1}
            # With no restart left, a death ends the server.
            psutil.Process(server.process.pid).children(recursive=True)[-1].kill()
            assert step(client, 1) == "SESSION_ERROR"
        assert server.process.wait(30) == 1 and "SIGKILL" in server.log


def test_a_wrong_call_is_refused_before_anything_starts(capsys):
    with pytest.raises(WrongCall, match="ENVPOOL_TOKEN"):
        _serve.checked_token(None, "another.invalid")
    with pytest.raises(WrongCall, match="is empty"):
        _serve.checked_token(" ", "127.0.0.1")
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = f"--port={taken.getsockname()[1]}"
        for option, text in [("--batched", "one by one"), ("--port=65536", "at most"), (port, "in use")]:
            assert main(["serve", "CartPole-v1", "--max-waiting=0", option]) == 2
            assert text in capsys.readouterr().err


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(-np.inf, 1, (2, 3)),
        spaces.MultiBinary(3),
        spaces.Text(5),
        spaces.Dict(action=spaces.Discrete(3)),
        spaces.Dict(
            {1: spaces.Discrete(2, start=4), 2: spaces.Tuple([spaces.Text(3), spaces.Box(0, 1, ())])}
        ),
    ],
    ids=str,
)
def test_values_fit_the_schemas_and_come_back_as_they_were(space):
    spec, value = from_gymnasium(space), (space.seed(0), space.sample())[1]
    schemas = _openenv.schemas(spec, spec)
    sent = json.loads(_openenv.observation_answer(value, 0.0, False, False, {}))["data"]["observation"]
    jsonschema.validate(sent, schemas["observation"])
    bare = sent.get("observation", sent)
    data = {"action": bare} if schemas["action"]["required"] == ["action"] else bare
    jsonschema.validate(data, schemas["action"])
    np.testing.assert_equal(_openenv.read_action(spec, data | {"metadata": {}}), value)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate({"action": [None]}, schemas["action"])


def test_odd_values_are_converted_or_named():
    text = from_gymnasium(spaces.Text(5))
    assert _openenv.read_action(text, {"action": 42}) == "42"
    with pytest.raises(_openenv.ProtocolError, match="must be a string"):
        _openenv.read_action(text, {"action": ["a"]})
    info = {np.int64(1): {np.float32(2)}, 2: [np.longdouble(3), np.ones(1, np.longdouble)], "kind": int}
    data = json.loads(_openenv.observation_answer(np.int64(3), np.float32(1), True, True, info))["data"]
    assert data["metadata"] == {"1": [2.0], "2": [3.0, [1.0]], "kind": "<class 'int'>", "truncated": True}
    with pytest.raises(_openenv.ProtocolError, match="holds a bytes"):
        _openenv.observation_answer({"image": b""}, 0.0, False, False, {})


WORDS = st.sampled_from(["type", "data", "reset", "step", "state", "close", "seed", "action", "metadata"])
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=6,
)
DATA = st.dictionaries(WORDS, VALUES, max_size=2)
SPECS = [
    NonTensor(),
    from_gymnasium(spaces.Dict(data=spaces.Tuple([spaces.Text(3)]), state=spaces.Discrete(2))),
]


@settings(max_examples=200)
@given(
    st.fixed_dictionaries({"type": WORDS, "data": DATA}) | VALUES, st.integers(0, 80), st.binary(max_size=2)
)
def test_the_reader_gives_what_was_sent_or_a_protocol_error(message, at, damage):
    raw = json.dumps(message).encode()
    for each in (raw, raw[:at], raw[:at] + damage + raw[at + 1 :]):
        try:
            kind, data = _openenv.read_message(each)
        except _openenv.ProtocolError as error:
            assert json.loads(error.answer())["data"]["code"] == error.code and len(str(error)) < 300
            is_whole = each == raw and isinstance(message, dict) and message.keys() == {"type", "data"}
            assert not (is_whole and message["type"] == "step" and isinstance(message["data"], dict))
            continue
        assert {"data": {}} | json.loads(each) == {"type": kind, "data": data}
        for spec in SPECS:
            with contextlib.suppress(_openenv.ProtocolError):
                _openenv.read_action(spec, dict(data))
