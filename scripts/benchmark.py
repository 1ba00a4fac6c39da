"""Compares the pool with its peers on two cores, and prints Markdown. Run it on an idle machine.

python scripts/benchmark.py --save all.json --chart docs/performance.svg   every row
python scripts/benchmark.py cartpole -k PufferLib --save all.json          measure some rows again
python scripts/benchmark.py --load all.json --chart docs/performance.svg   measure nothing
"""

import argparse
import dataclasses
import importlib.util
import itertools
import os
import sys
from pathlib import Path

from benchmarks import chart, harness, report

MIN_ROUNDS = 5


def make_parser():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add(
        "groups",
        nargs="*",
        metavar="GROUP",
        help="empty, cartpole, cheetah, pong, sleeping, policy, batched or settings",
    )
    add("-k", dest="texts", metavar="TEXT", action="append", help="only rows with TEXT in 'workload: peer'")
    add(
        "--seconds", type=float, default=10, help=f"for each row (default 10), or {MIN_ROUNDS} rounds if more"
    )
    files = parser.add_mutually_exclusive_group().add_argument
    files("--save", type=Path, metavar="JSON", help="add the rows to this file, and report all that it has")
    files("--load", type=Path, metavar="JSON", help="report a saved file's rows, and measure nothing")
    add("--chart", type=Path, metavar="SVG", help="draw the comparison with the peers")
    return parser


def load(path, parser):
    try:
        return report.load(path)
    except (OSError, ValueError, TypeError) as error:
        parser.error(f"{path} is not a file that --save wrote: {error}")


def measure(arguments, parser):
    """Return the chosen rows, measured, among those saved before, in the order of the table."""
    rows = load(arguments.save, parser) if arguments.save and arguments.save.exists() else []
    # Or a peer with a process for each env would get more cores than our workers do.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[: harness.CORES])
    # Imported here, so that the processes which import this script again do not load torch.
    from benchmarks.rows import GROUPS, INSTALL

    if unknown := [group for group in arguments.groups if group not in GROUPS]:
        parser.error(f"no such group: {', '.join(unknown)}. The groups are {', '.join(GROUPS)}")
    chosen = [
        comparison
        for group in dict.fromkeys(arguments.groups or GROUPS)
        for comparison in GROUPS[group]
        if any(text in comparison.row.name for text in arguments.texts or [""])
    ]
    if not chosen:
        parser.error(f"no row has {' or '.join(map(repr, arguments.texts))} in its workload or peer")

    order = {each.row.name: place for place, each in enumerate(itertools.chain(*GROUPS.values()))}
    for comparison in chosen:
        name = comparison.row.name
        if missing := [INSTALL[need] for need in comparison.needs if not importlib.util.find_spec(need)]:
            print(f"skipped {name}. To add it: {' && '.join(missing)}", file=sys.stderr)
            continue
        speeds = harness.alternate(
            comparison.contenders, comparison.slice_seconds, MIN_ROUNDS, arguments.seconds
        )
        verdict = report.ratio(speeds["pool"], speeds["theirs"])
        print(f"{name}: {verdict} in {len(speeds['pool'])} rounds", file=sys.stderr)
        rows = [row for row in rows if row.name != name] + [
            dataclasses.replace(comparison.row, speeds=speeds)
        ]
        rows.sort(key=lambda row: order.get(row.name, len(order)))
        if arguments.save:
            report.save(rows, arguments.save)
    return rows


def main():
    parser = make_parser()
    arguments = parser.parse_args()
    for path in (arguments.save, arguments.chart):
        if path and not path.parent.is_dir():
            parser.error(f"cannot write {path}: there is no folder {path.parent}")
    if arguments.load and (arguments.groups or arguments.texts):
        parser.error("--load reports the whole file, and takes no GROUP or -k")

    rows = load(arguments.load, parser) if arguments.load else measure(arguments, parser)
    print(report.tables(rows))
    if arguments.chart:
        if not (charted := [row for row in rows if row.charted]):
            sys.exit(f"{arguments.chart} was not written, since none of these rows is in the chart")
        arguments.chart.write_text(chart.svg(charted), encoding="utf-8")


if __name__ == "__main__":
    main()
