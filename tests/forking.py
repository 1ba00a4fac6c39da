"""Runs scripts in forks of one process that has imported torch, which saves each script four seconds.

The `run_forked` fixture starts this program. It reads one request a line, and answers with the exit status.
"""

import gc
import json
import os
import signal
import sys
import types


def run_as_main(folder, variables):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for descriptor, name in (1, "script.out"), (2, "script.err"):
        os.dup2(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_TRUNC), descriptor)
    signal.alarm(150)
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    main.__file__ = os.path.join(folder, "script.py")
    sys.argv[:], sys.path[0] = [main.__file__], folder
    with open(main.__file__) as file:
        code = compile(file.read(), main.__file__, "exec")
    exec(code, vars(main))


if __name__ == "__main__":
    gc.disable()
    from envpool_svc import AsyncEnvPool, ReplayBuffer  # noqa: F401

    # Otherwise each fork spends a second at its exit on collecting torch's objects.
    gc.freeze()
    gc.enable()
    while request := sys.stdin.readline():
        if not os.fork():
            run_as_main(*json.loads(request))
            break
        print(os.waitstatus_to_exitcode(os.wait()[1]), flush=True)
