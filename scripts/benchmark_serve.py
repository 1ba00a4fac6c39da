"""Times `envpool-run serve` beside OpenEnv's own server, with the same envs and OpenEnv's own clients.

    python -m venv /tmp/openenv && /tmp/openenv/bin/pip install openenv
    python scripts/benchmark_serve.py /tmp/openenv/bin/python

`computing` has 16 envs whose step computes for 2 ms in Python. `sleeping` has 500 whose step sleeps 0.1 s.
Ours has 2 workers, and OpenEnv's server is one process, as it is by default. All clients are coroutines of
one more process. The servers take turns, and each figure is the median of the rounds.
"""

import argparse
import asyncio
import contextlib
import json
import socket
import statistics
import subprocess
import sys
import time

WORKLOADS = {"computing": 16, "sleeping": 500}


class Tool:
    def __init__(self, workload):
        self.workload = workload

    def reset(self, *, seed=None, options=None):
        return "Find the answer.", {}

    def step(self, action):
        if self.workload == "sleeping":
            time.sleep(0.1)
        else:
            end = time.thread_time() + 0.002
            while time.thread_time() < end:
                sum(range(2000))
        return f"The tool ran {action}.", 0.0, False, False, {}


def serve_with_openenv(workload, envs):
    import uvicorn
    from openenv.core.env_server import Action, Environment, Observation, State, create_fastapi_app

    class ToolAction(Action):
        action: str

    class ToolObservation(Observation):
        observation: str

    class ToolEnvironment(Environment):
        SUPPORTS_CONCURRENT_SESSIONS = True

        def __init__(self):
            super().__init__()
            self.tool = Tool(workload)

        def reset(self, seed=None, episode_id=None, **options):
            return ToolObservation(observation=self.tool.reset()[0])

        def step(self, action, timeout_s=None, **options):
            observation, reward, done, _, _ = self.tool.step(action.action)
            return ToolObservation(observation=observation, reward=reward, done=done)

        @property
        def state(self):
            return State()

    # The sessions of one round may still be closing when those of the next connect.
    app = create_fastapi_app(ToolEnvironment, ToolAction, ToolObservation, max_concurrent_envs=2 * envs)
    listener = socket.create_server(("127.0.0.1", 0), backlog=2048)
    print(f"Serving on http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
    uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])


async def steps_per_second(url, envs, seconds):
    from openenv import GenericEnvClient

    steps, is_over = 0, False

    async def play(number, env):
        nonlocal steps
        while not is_over:
            result = await env.step({"action": str(number)})
            assert result.observation["observation"] == f"The tool ran {number}."
            steps += 1

    clients = [GenericEnvClient(base_url=url) for _ in range(envs)]
    await asyncio.gather(*(env.reset() for env in clients))
    playing = asyncio.gather(*map(play, range(envs), clients))
    await asyncio.sleep(seconds / 5)
    before, start = steps, time.perf_counter()
    await asyncio.sleep(seconds)
    rate, is_over = (steps - before) / (time.perf_counter() - start), True
    await playing
    await asyncio.gather(*(env.close() for env in clients))
    return rate


def time_clients(urls, envs, seconds, rounds):
    rates = [[asyncio.run(steps_per_second(url, envs, seconds)) for url in urls] for _ in range(rounds)]
    print(json.dumps([statistics.median(own) for own in zip(*rates, strict=True)]))


@contextlib.contextmanager
def server(*command):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().split()[-1]
        finally:
            process.terminate()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("python", help="an interpreter that has openenv")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--envs", type=int, help="in the place of each workload's own number")
    parser.add_argument("--seconds", type=float, default=3)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()

    def in_openenv(function, *values):
        return arguments.python, __file__, "--call", function.__name__, json.dumps(values)

    for workload in arguments.workloads:
        envs = arguments.envs or WORKLOADS[workload]
        options = [
            f"--num-envs={envs}",
            "--num-workers=2",
            f"--env-kwargs={json.dumps({'workload': workload})}",
        ]
        options += ["--concurrent"] if workload == "sleeping" else []
        with (
            server(
                sys.executable, "-m", "envpool_svc", "serve", f"{__file__}:Tool", "--port=0", *options
            ) as a,
            server(*in_openenv(serve_with_openenv, workload, envs)) as b,
        ):
            clients = in_openenv(time_clients, [a, b], envs, arguments.seconds, arguments.rounds)
            ours, theirs = json.loads(subprocess.check_output(clients, timeout=600))
        print(f"{workload}: ours {ours:,.0f} steps/s, OpenEnv's {theirs:,.0f}, ratio {ours / theirs:.2f}")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--call"]:
        globals()[sys.argv[2]](*json.loads(sys.argv[3]))
    else:
        main()
