"""`python -m envpool_svc` is `envpool-run`."""

import sys

from envpool_svc.cli._main import main

if __name__ == "__main__":
    sys.exit(main())
