"""Text envs with no spaces, which do what their actions and options say. This imports no torch."""

import asyncio
import contextlib
import os
import threading
import time
from pathlib import Path
from signal import SIG_DFL, SIGALRM, SIGTERM, signal


def wait_for(path):
    deadline = time.monotonic() + 60
    while not Path(path).exists():
        assert time.monotonic() < deadline
        time.sleep(0.005)


class Agent:
    """It obeys each action, and the option `do`. Its observation is the action."""

    def __init__(self, env_index=0):
        self.index, self.resets, self.threads = env_index, 0, {threading.get_ident()}

    def reset(self, *, seed=None, options=None):
        self.obey(options.get("do"))
        self.resets += 1
        self.left = options.get("length", 100)
        return options.get("first", f"seed {seed}"), {"resets": self.resets}

    def step(self, action):
        self.obey(action)
        self.left -= 1
        return action, 1.0, self.left == 0, False, {"left": self.left}

    def obey(self, order):
        self.threads.add(threading.get_ident())
        match order:
            case "raise":
                raise ValueError("the tool broke")
            case "alarm" | "sigterm":
                with contextlib.suppress(ValueError):
                    signal(SIGALRM if order == "alarm" else SIGTERM, SIG_DFL)
            case "exit":
                os._exit(3)
            case "hang":
                time.sleep(60)
            case ("wait", path):
                wait_for(path)
            case ("touch", path):
                Path(path).touch()
            case ("once", path, order) if not Path(path).exists():
                Path(path).touch()
                self.obey(order)
        return order


class AsyncAgent(Agent):
    def __init__(self, env_index=0, closed=None):
        super().__init__(env_index)
        self.closed, self.tasks = closed, set()

    async def reset(self, *, seed=None, options=None):
        await self.pause(options.get("do"))
        return super().reset(seed=seed, options=options)

    async def step(self, action):
        await self.pause(action)
        return super().step(action)

    async def pause(self, order):
        self.tasks.add(id(asyncio.current_task()))
        match order:
            case "hang":
                await asyncio.sleep(60)
            case ("run", path):
                program = await asyncio.create_subprocess_exec("sleep", "60", start_new_session=True)
                Path(path).write_text(str(program.pid))
                await program.wait()
            case "resist":
                while True:
                    with contextlib.suppress(asyncio.CancelledError):
                        await asyncio.sleep(60)
            case ("wait", path):
                await asyncio.to_thread(wait_for, path)
        return order

    async def close(self):
        await asyncio.sleep(0)
        if self.closed:
            Path(self.closed, str(self.index)).touch()


class Served(Agent):
    """An Agent for clients, whose orders are lists, and which has no options unless they give some."""

    def reset(self, *, seed=None, options=None):
        observation, info = super().reset(seed=seed, options=options or {})
        return observation, info | {"pid": os.getpid(), "token": os.environ.get("ENVPOOL_TOKEN")}

    def obey(self, order):
        match order:
            case ["say", text]:
                print(f"printed {text}", flush=True)
            case ["fail", text]:
                raise ValueError(text)
        return super().obey(order)


class FirstIsBroken(Served):
    """Env 0 fails in every reset. With `marker`, the path of a file, it cannot be rebuilt either."""

    def __init__(self, env_index=0, marker=None):
        super().__init__(env_index)
        if marker and env_index == 0:
            Path(marker).touch(exist_ok=False)

    def reset(self, **arguments):
        self.obey(self.index or "raise")
        return super().reset(**arguments)
