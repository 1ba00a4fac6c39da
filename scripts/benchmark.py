"""Compares the pool with its peers on this machine's cores and GPU, and prints Markdown. Keep it idle.

python scripts/benchmark.py --save all.json --chart docs/performance.svg   the default rows
python scripts/benchmark.py --list                                         the names of the rows
python scripts/benchmark.py grouped cost-dict --no-peers                   some rows, without other libraries
python scripts/benchmark.py --alone --baseline ../release/.venv/bin/python against another checkout only
python scripts/benchmark.py --load all.json --chart docs/performance.svg   measure nothing
"""

import argparse
import os
import platform
import shutil
import sys
import time
from pathlib import Path

from benchmarks import chart, harness, measuring, report, rows
from benchmarks.hosts import ContenderError


def make_parser():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    add = parser.add_argument
    add(
        "rows",
        nargs="*",
        metavar="ROW",
        help="a row's name, or words of it such as 'grouped' or 'pong'. By default all rows run, except "
        "'ppo', and except 'gpu' where there is no GPU and no --device",
    )
    add("--list", action="store_true", help="print the rows, and measure nothing")
    others = parser.add_mutually_exclusive_group().add_argument
    others("--against", metavar="TEXT", action="append", help="only the contenders with TEXT in their name")
    others("--no-peers", action="store_true", help="only yardsticks such as bare loops, and no other library")
    others("--alone", action="store_true", help="only the pool, and the --baseline if there is one")
    add("--baseline", metavar="PYTHON", help="an interpreter with another version of the library, to compare")
    add("--cores", type=int, default=harness.CORES, help="how many to use (default: all %(default)s)")
    add("--device", help="where the networks of the 'gpu' rows run (default: cuda)")
    add("--groups", type=int, default=2, help="for the grouped rollouts (default %(default)s)")
    add(
        "--seconds",
        type=float,
        default=0.8,
        help=f"for each contender (default %(default)s), or {measuring.MIN_ROUNDS} slices if that is longer",
    )
    files = parser.add_mutually_exclusive_group().add_argument
    files("--save", type=Path, metavar="JSON", help="put the rows into this file, and report all that it has")
    files("--load", type=Path, metavar="JSON", help="report a saved file's rows, and measure nothing")
    add("--chart", type=Path, metavar="SVG", help="draw the grouped rollouts beside the peers")
    return parser


def parse(parser, words):
    arguments = parser.parse_args(words)
    for path in (arguments.save, arguments.chart):
        if path and not path.parent.is_dir():
            parser.error(f"cannot write {path}: there is no folder {path.parent}")
    if arguments.load and arguments.rows:
        parser.error("--load reports the whole file, and takes no ROW")
    if not 1 <= arguments.cores <= harness.CORES:
        parser.error(f"--cores must be from 1 to {harness.CORES}")
    if arguments.groups < 1:
        parser.error("--groups must be at least 1")
    if arguments.baseline:
        if not (python := shutil.which(arguments.baseline)):
            parser.error(f"--baseline takes a Python interpreter, and {arguments.baseline} is not a program")
        arguments.baseline = os.path.abspath(python)
    return arguments


def load(path, parser):
    try:
        return report.load(path)
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"{path} is not a file that --save wrote: {error}")


def select(every_row, names, parser):
    """Return the rows that `names` select. A row's full name selects that row alone."""
    known, chosen = [row.name for row in every_row], set()
    for name in names:
        matches = [name] if name in known else [other for other in known if f"-{name}-" in f"-{other}-"]
        if not matches:
            parser.error(f"no row is called {name!r}. The rows are {', '.join(known)}")
        chosen.update(matches)
    return [row for row in every_row if row.name in chosen or not names]


def is_wanted(row, arguments, has_gpu):
    kind = row.name.partition("-")[0]
    if kind == "ppo":
        return any(name.startswith("ppo") for name in arguments.rows)
    if kind == "gpu" and not (has_gpu or arguments.device):
        print(f"Skipped {row.name}, since torch finds no GPU. `--device cpu` runs it.", file=sys.stderr)
        return False
    return measuring.is_installed(row.name, row.needs)


def is_compared(contender, arguments):
    if arguments.against:
        return any(text.lower() in contender.name.lower() for text in arguments.against)
    return not (arguments.alone or (arguments.no_peers and contender.is_peer))


def describe_machine(cores, installation):
    models = [
        line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")
    ]
    cpu = models[0].partition(":")[2].strip() if models else platform.machine()
    versions = f"Python {platform.python_version()}, torch {installation['torch']}"
    return f"Measured on {cores} cores of {cpu}, with {installation['gpu'] or 'no GPU'}. {versions}."


def measure(every_row, chosen, arguments, parser):
    """Return a report of the chosen rows among those saved before, and the names of what failed."""
    saved = load(arguments.save, parser) if arguments.save and arguments.save.exists() else None
    order = {row.name: place for place, row in enumerate(every_row)}
    # Otherwise a peer with a process for each env would get more cores than our workers do.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: arguments.cores])
    with measuring.Session(arguments.seconds, arguments.baseline) as session:
        installation = session.installation()
        print(f"Measuring {installation['library']}", file=sys.stderr)
        if arguments.baseline:
            print(f"The baseline is {session.installation(measuring.BASELINE)['library']}", file=sys.stderr)
        found = report.Report(describe_machine(arguments.cores, installation), saved.results if saved else [])
        if saved and saved.machine != found.machine:
            parser.error(f"{arguments.save} has rows from another machine. {saved.machine}")
        for row in chosen:
            row.others = [other for other in row.others if is_compared(other, arguments)]
            began = time.perf_counter()
            if is_wanted(row, arguments, installation["gpu"]) and (result := session.measure(row)):
                print(
                    *report.lines(result), f"{time.perf_counter() - began:.0f} s", sep="\n", file=sys.stderr
                )
                found.results = [*(other for other in found.results if other.name != row.name), result]
                found.results.sort(key=lambda result: order.get(result.name, len(order)))
                if arguments.save:
                    report.save(found, arguments.save)
        return found, session.failures


def main(words=None):
    parser = make_parser()
    arguments = parse(parser, words)
    every_row = rows.all_rows(arguments.cores, arguments.groups, arguments.device or "cuda")
    chosen = select(every_row, arguments.rows, parser)
    if arguments.list:
        print("\n".join(f"{row.name:<23} {row.workload}" for row in chosen))
        return
    if arguments.load:
        found, failures = load(arguments.load, parser), []
    else:
        try:
            found, failures = measure(every_row, chosen, arguments, parser)
        except ContenderError as error:
            sys.exit(f"The benchmark cannot go on: {error}")
    print(report.table(found))
    if arguments.chart:
        if not chart.charted(found):
            sys.exit(f"{arguments.chart} was not written, since there is no 'grouped' or 'gpu' row")
        arguments.chart.write_text(chart.svg(found), encoding="utf-8")
    if failures:
        sys.exit(f"These failed, and are not in the table: {', '.join(failures)}")


if __name__ == "__main__":
    main()
