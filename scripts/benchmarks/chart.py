"""Draws our speed over each peer's as an SVG: a line for each peer, and a panel for each workload."""

import math
from html import escape

from benchmarks.report import Row

# Mid-tones, which read on a white page and on a dark one.
_INK = "#78818c"
_SERIES = {
    "pool": ("#2f81f7", "the pool's own calls, with TensorDicts"),
    "face": ("#d97a16", "the pool behind the peer's own kind of interface"),
}
_NAMES_WIDTH, _PANEL_WIDTH, _LABEL_WIDTH = 196, 146, 46
_TOP, _LINE_HEIGHT, _BAR_HEIGHT = 96, 36, 12


def svg(rows: list[Row]) -> str:
    """Return the chart of `rows`, of which there is at least one. Equal rows give equal text."""
    workloads = list(dict.fromkeys(row.workload for row in rows))
    peers = list(dict.fromkeys(row.against for row in rows))
    logs = [0.0, *(math.log10(ratio) for row in rows for ratio in _ratios(row).values())]
    decade = (_PANEL_WIDTH - _LABEL_WIDTH) / max(max(logs) - min(logs), 1)
    width, bottom = _NAMES_WIDTH + _PANEL_WIDTH * max(len(workloads), 4), _TOP + _LINE_HEIGHT * len(peers)

    parts = _heading()
    for index, peer in enumerate(peers):
        top = _TOP + _LINE_HEIGHT * index
        parts += [_rule(0, top, width, top, opacity=0.25), _text(0, top + 22, peer)]
    for index, workload in enumerate(workloads):
        left = _NAMES_WIDTH + _PANEL_WIDTH * index
        axis = left - decade * min(logs)
        env, shape = workload.replace("`", "").split(", ", 1)
        parts += [_text(left, _TOP - 24, env, bold=True), _text(left, _TOP - 9, shape, size=11)]
        parts.append(_rule(axis, _TOP, axis, bottom, opacity=1))
        for row in rows:
            if row.workload == workload:
                parts += _bars(row, axis, _TOP + _LINE_HEIGHT * peers.index(row.against), decade)
    note = "Log scale. Left of the line, the peer is faster. 16/2 is envs/our workers. Blank: not run."
    parts.append(_text(0, bottom + 20, note, size=11))
    size = f'width="{width}" height="{bottom + 28}" viewBox="0 0 {width} {bottom + 28}"'
    style = f'font-family="Helvetica, Arial, sans-serif" fill="{_INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {style}>', *parts, "</svg>\n"])


def _ratios(row):
    return {ours: row.median_ratio(ours) for ours in _SERIES if ours in row.speeds}


def _heading():
    parts = [_text(0, 16, "Env steps per second: envpool-svc over each peer", size=15, bold=True)]
    for index, (colour, meaning) in enumerate(_SERIES.values()):
        parts += [_box(280 * index, 29, _BAR_HEIGHT, colour), _text(280 * index + 18, 39, meaning)]
    return parts


def _bars(row, axis, top, decade):
    ratios = _ratios(row)
    top += (_LINE_HEIGHT - (_BAR_HEIGHT + 1) * len(ratios)) / 2
    for ours, ratio in ratios.items():
        left, right = sorted([axis, axis + decade * math.log10(ratio)])
        digits = 0 if ratio >= 10 else 1 if ratio >= 2 else 2
        yield _box(left, top, right - left, _SERIES[ours][0])
        yield _text(right + 4, top + 10, f"{ratio:.{digits}f}\N{MULTIPLICATION SIGN}", size=11)
        top += _BAR_HEIGHT + 1


def _box(x, y, width, colour):
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{_BAR_HEIGHT}" fill="{colour}"/>'


def _rule(x1, y1, x2, y2, opacity):
    return f'<path d="M{x1:.1f} {y1}L{x2:.1f} {y2}" stroke="{_INK}" opacity="{opacity}"/>'


def _text(x, y, text, size=12, bold=False):
    weight = ' font-weight="bold"' if bold else ""
    return f'<text x="{x:.1f}" y="{y:.1f}" font-size="{size}"{weight}>{escape(text)}</text>'
