"""Line charts over the time of a drill, as inline SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape
from itertools import cycle, groupby
from typing import Final, TypeAlias

from materializer.drill.record import Act

Series: TypeAlias = Sequence[tuple[int, float | None]]
"""Times and values. None leaves a gap."""

_LEFT, _RIGHT, _TOP, _BOTTOM, _WIDTH, _HEIGHT = 56, 890, 24, 164, 900, 186
_COLOURS: Final = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#555555")


def chart(
    title: str, lines: Mapping[str, Series], acts: Sequence[Act], down: Sequence[tuple[int, int]] = ()
) -> str:
    """Acts are numbered bands. `down` has spans of time to mark along the axis."""
    end_us = max(1, acts[-1].to_us)
    highest = max((value or 0 for series in lines.values() for _, value in series), default=0)
    step = _round_step(highest / 4)
    top = step * max(1, math.ceil(highest / step))

    def x(at_us: float) -> str:
        return f"{_LEFT + (_RIGHT - _LEFT) * at_us / end_us:.1f}"

    def y(value: float) -> str:
        return f"{_BOTTOM - (_BOTTOM - _TOP) * value / top:.1f}"

    def marks() -> Iterator[str]:
        for number, act in enumerate(acts, 1):
            span = f"M{x(act.from_us)} {_TOP}H{x(act.to_us)}V{_BOTTOM}H{x(act.from_us)}Z"
            yield f'<path class="band{number % 2}" d="{span}"><title>{escape(act.name)}</title></path>'
            if (act.to_us - act.from_us) * 70 > end_us:
                middle = x((act.from_us + act.to_us) / 2)
                yield f'<text x="{middle}" y="{_TOP - 7}" text-anchor="middle">{number}</text>'
        for value in range(0, top + 1, step):
            yield f'<path class="grid" d="M{_LEFT} {y(value)}H{_RIGHT}"/>'
            yield f'<text x="{_LEFT - 6}" y="{y(value)}" dy="4" text-anchor="end">{value:,}</text>'
        for second in range(0, end_us // 10**6 + 1, _round_step(end_us / 1e7)):
            yield f'<text x="{x(second * 1e6)}" y="{_HEIGHT - 4}" text-anchor="middle">{second}s</text>'
        for since, until in down:
            yield f'<path class="down" d="M{x(since)} {_BOTTOM + 3}H{x(until)}"/>'
        for series, colour in zip(lines.values(), cycle(_COLOURS)):
            runs = [
                list(run) for is_gap, run in groupby(series, lambda point: point[1] is None) if not is_gap
            ]
            path = "".join("M" + "L".join(f"{x(at)} {y(value or 0)}" for at, value in run) for run in runs)
            yield f'<path class="line" stroke="{colour}" d="{path}"/>'

    keys = [
        f'<i style="background:{colour}"></i>{escape(name)}' for name, colour in zip(lines, cycle(_COLOURS))
    ]
    keys += ['<i class="down"></i>not serving'] if down else []
    caption = f"<figcaption><b>{escape(title)}</b> <span>{'</span> <span>'.join(keys)}</span></figcaption>"
    opening = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="{escape(title)}">'
    return f"<figure>{caption}{opening}{''.join(marks())}</svg></figure>"


def _round_step(least: float) -> int:
    unit = 10 ** len(str(int(least))) // 10
    return int(next(step for step in (unit, 2 * unit, 5 * unit, 10 * unit) if step >= least))
