"""Run in OpenEnv's environment, with a server's URL. It prints what OpenEnv's own code makes of it."""

import ast
import asyncio
import json
import sys
import sysconfig
from pathlib import Path

import httpx
from openenv import GenericEnvClient
from openenv.core.env_server import types
from websockets.sync.client import connect

url, seen = sys.argv[1], {}
http = httpx.Client(trust_env=False)


def error_of(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)


async def play(number):
    async with GenericEnvClient(base_url=url) as env:
        await env.reset(seed=number)
        return (await env.step({"action": f"client {number}"})).observation["observation"]


async def play_all():
    return await asyncio.gather(*map(play, range(12)))


class TypedAction(types.Action):
    action: str


seen["async"] = asyncio.run(play_all())
with GenericEnvClient(base_url=url).sync() as env:
    seen["early"] = error_of(lambda: env.step({"action": "a"}))
    first = env.reset(seed=7, length=3, episode_id="mine")
    seen["reset"] = [first.observation, first.reward, first.done]
    seen["steps"] = [vars(env.step(action)) for action in (TypedAction(action="typed"), {"tool": "whole"})]
    seen["state"] = types.State(**env.state()).model_dump()

    # verifiers needs much more than this environment has, so its reader of actions is run alone.
    source = Path(sysconfig.get_path("purelib"), "verifiers/v1/tasksets/openenv/taskset.py").read_text()
    (function,) = (node for node in ast.parse(source).body if getattr(node, "name", "") == "parse_action")
    names = {"json": json, "Any": object}
    exec(ast.unparse(function), names)
    schema = types.SchemaResponse(**http.get(f"{url}/schema").json())
    seen["title is taken for MCP"] = f'"{schema.action["title"]}"' in source
    last = env.step(names["parse_action"]("a model's reply", schema.action))
    seen["verifiers"] = [last.observation, last.done]
    env.reset()
    seen["death"] = error_of(lambda: env.step({"action": "exit"}))
    seen["after death"] = env.reset(seed=1).observation

seen["health"] = types.HealthResponse(**http.get(f"{url}/health").json()).status.value
# These models refuse any field that the protocol lacks.
with connect(url.replace("http", "ws") + "/ws", proxy=None) as socket:
    for message in (types.WSResetMessage(), types.WSStepMessage(data={"action": "a"})):
        socket.send(message.model_dump_json())
        types.StepResponse(**types.WSObservationResponse.model_validate_json(socket.recv(30)).data)
    socket.send(types.WSStateMessage().model_dump_json())
    types.WSStateResponse.model_validate_json(socket.recv(30))
    socket.send("{")
    types.WSErrorResponse.model_validate_json(socket.recv(30))
seen["codes"] = [code.value for code in types.WSErrorCode]
print(json.dumps(seen))
