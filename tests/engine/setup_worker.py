"""Starts a worker process of the tests' Ray cluster, with the variables of its runtime env.

Ray's own program for this imports all of Ray first, which is a third of the cost of an actor. Ray knows that
program by this file's name.
"""

import json
import os
import sys

if __name__ == "__main__":
    arguments = []
    for argument in sys.argv[1:]:
        option, _, value = argument.partition("=")
        if option == "--serialized-runtime-env-context":
            os.environ.update(json.loads(value)["env_vars"])
        elif option != "--language":
            arguments.append(argument)
    os.execv(sys.executable, [sys.executable, *arguments])
