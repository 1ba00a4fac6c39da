"""Compares the pool with its peers, and prints a Markdown table. Run it on an idle machine.

python scripts/benchmark.py                   every row
python scripts/benchmark.py core -k CartPole  some rows of one group
"""

import argparse
import importlib

from benchmarks import harness

GROUPS = ("core", "faces")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("-k", dest="prefixes", action="append", help="only workloads that start with this")
    parser.add_argument("--rounds", type=int, default=15, help="slices for each contender (default 15)")
    arguments = parser.parse_args()
    if unknown := set(arguments.groups) - set(GROUPS):
        parser.error(f"no such group: {', '.join(unknown)}")

    print(harness.HEADER)
    # Imported here, so that the processes which import this script again do not load torch.
    for group in arguments.groups or GROUPS:
        for comparison in importlib.import_module(f"benchmarks.{group}").COMPARISONS:
            if comparison.name.startswith(tuple(arguments.prefixes or [""])):
                for result in harness.compare(comparison, arguments.rounds):
                    print(harness.row(result), flush=True)


if __name__ == "__main__":
    main()
