"""Draws the grouped rollout beside the peers as an SVG, with a panel of bars for each workload."""

import statistics
from html import escape

from benchmarks.report import Report, Result
from benchmarks.rows import BARE, OURS

# Mid-tones, which read on a white page and on a dark one.
_INK, _OUR_COLOUR, _PEER_COLOUR = "#78818c", "#2f81f7", "#a3abb5"
_NAMES_WIDTH, _PANEL_WIDTH, _LABEL_WIDTH = 200, 226, 76
_TOP, _LINE_HEIGHT, _BAR_HEIGHT = 76, 24, 15
_CPP = "C++ envpool"
_NOTES = [
    f"{_CPP} steps its own C++ versions of the envs. Bare loops only step the Python envs, with no policy.",
    "Each peer has its best settings. PufferLib is the fork pufferlib-core. A blank was not run.",
]


def charted(report: Report) -> list[Result]:
    """Return the rows with a network on a device if there are any, and else those whose policy waits."""
    on_device = [result for result in report.results if result.name.startswith("gpu-")]
    return on_device or [result for result in report.results if result.name.startswith("grouped-")]


def svg(report: Report) -> str:
    """Return the chart of a report that has charted rows. Equal reports give equal text."""
    results = charted(report)
    panels = [_speeds(result) for result in results]
    names = sorted({name for speeds in panels for name in speeds}, key=lambda name: _place(name, panels))
    width, bottom = _NAMES_WIDTH + _PANEL_WIDTH * max(len(panels), 3), _TOP + _LINE_HEIGHT * len(names)

    parts = [_text(0, 17, "Env steps per second while collecting a rollout", size=16, bold=True)]
    for index, name in enumerate(names):
        parts.append(_text(0, _TOP + _LINE_HEIGHT * index + 12, name, size=13, bold=name == OURS))
    for index, (result, speeds) in enumerate(zip(results, panels, strict=True)):
        left, scale = (
            _NAMES_WIDTH + _PANEL_WIDTH * index,
            (_PANEL_WIDTH - _LABEL_WIDTH) / max(speeds.values()),
        )
        env, count, *_, policy = result.workload.split(", ")
        parts += [
            _text(left, _TOP - 28, f"{env}, {count}", size=13, bold=True),
            _text(left, _TOP - 12, policy),
        ]
        for name, speed in speeds.items():
            top = _TOP + _LINE_HEIGHT * names.index(name)
            label = f"{float(f'{speed:.3g}'):,.0f}"
            parts.append(_bar(left, top, speed * scale, name))
            parts.append(_text(left + speed * scale + 5, top + 12, label, bold=name == OURS))
    notes = [*_NOTES, report.machine]
    if results[0].name.startswith("grouped-"):
        notes.insert(0, "The policy sleeps in each call, which stands in for the wait for a GPU.")
    parts += [_text(0, bottom + 16 + 15 * index, note, size=11) for index, note in enumerate(notes)]
    height = bottom + 10 + 15 * len(notes)
    size = f'width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
    style = f'font-family="Helvetica, Arial, sans-serif" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"])


def _speeds(result):
    others = {one.against: one.theirs for one in result.comparisons if one.against != "baseline"}
    return {name: statistics.median(speeds) for name, speeds in {OURS: result.speeds, **others}.items()}


def _place(name, panels):
    """Sort ours first, then the Python pools from the fastest down, then the two that do another job."""
    shares = [speeds[name] / speeds[OURS] for speeds in panels if name in speeds]
    return name != OURS, not name.startswith(OURS), name == BARE, name == _CPP, -statistics.mean(shares), name


def _bar(x, y, width, name):
    if name == BARE:
        paint = f'fill="none" stroke="{_INK}" stroke-dasharray="3 2"'
    elif name.startswith(OURS):
        paint = f'fill="{_OUR_COLOUR}" opacity="{1 if name == OURS else 0.45}"'
    else:
        paint = f'fill="{_PEER_COLOUR}"'
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{_BAR_HEIGHT}" {paint}/>'


def _text(x, y, text, size=12, bold=False):
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}"{weight}>{escape(text)}</text>'
