"""Private: the code that runs inside the worker processes of envpool-svc."""
