"""The code that runs inside the worker processes of envpool-svc. Nothing here is public."""
