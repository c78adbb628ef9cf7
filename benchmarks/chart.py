"""A run's ratios as one picture."""

import math

from benchmarks.contestants import CPPRB, REVERB
from benchmarks.results import Results

_COLOURS = {REVERB: "#2f6fdb", CPPRB: "#d9820b"}
_LEFT, _TOP, _DECADE, _ROW = 130, 56, 112, 30
_DECADES = range(-2, 4)


def as_svg(results: Results) -> str:
    """Bars start at 1x, on a logarithmic axis. To the right, replaybank is faster or smaller."""
    rows = [
        (workload.name, bars)
        for workload in results.series
        if (
            bars := {
                peer: ratio**-1 if workload.lower_is_better else ratio
                for peer in _COLOURS
                if (ratio := results.ratio(workload, peer, workload))
            }
        )
    ]
    width, bottom = _x(10 ** _DECADES[-1]) + 30, _TOP + _ROW * len(rows)
    parts = [f'<rect width="{width}" height="{bottom + 30}" fill="white"/>']
    parts.append(_text(12, 22, "How many times faster, or smaller, replaybank is than", "start"))
    for place, (peer, colour) in enumerate(_COLOURS.items()):
        parts.append(f'<rect x="{380 + 90 * place}" y="12" width="12" height="12" fill="{colour}"/>')
        parts.append(_text(397 + 90 * place, 22, peer.title, "start"))
    for ratio in (10.0**decade for decade in _DECADES):
        stroke = "#333" if ratio == 1 else "#ddd"
        parts.append(f'<path d="M{_x(ratio)} {_TOP - 10}V{bottom}" stroke="{stroke}"/>')
        parts.append(_text(_x(ratio), bottom + 18, f"{ratio:g}x", "middle"))
    for row, (name, bars) in enumerate(rows):
        top = _TOP + row * _ROW
        parts.append(_text(_LEFT - 12, top + 14, name, "end"))
        for place, (peer, ratio) in enumerate(bars.items()):
            left, right = sorted((_x(1), _x(ratio)))
            y = top + 12 * place + 6 * (len(bars) == 1) - 2
            parts.append(f'<rect x="{left}" y="{y}" width="{right - left}" height="11" fill="{_COLOURS[peer]}"/>')
            parts.append(_text(right + 5, y + 10, f"{ratio:.3g}x", "start"))
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} {bottom + 30}" width="{width}"'
    return "\n".join([f'{opening} font-family="sans-serif" font-size="12">', *parts, "</svg>\n"])


def _x(ratio: float) -> int:
    return round(_LEFT + (math.log10(ratio) - _DECADES[0]) * _DECADE)


def _text(x: int, y: int, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="#222">{text}</text>'
