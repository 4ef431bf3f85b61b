"""Plots as inline SVG."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from xml.etree.ElementTree import Element

from lightning_mixedprec.diagnostics.report.page import element

_WIDTH = 1000
_LONGEST_LABEL = 44

Points = Sequence[tuple[float, float]]


@dataclass(frozen=True)
class _Axis:
    low: float
    high: float
    start: float
    end: float
    log: bool = False

    @classmethod
    def covering(cls, values: Sequence[float], start: float, end: float, log: bool = False) -> "_Axis":
        low, high = min(values, default=1.0), max(values, default=1.0)
        if log:
            first, last = math.floor(math.log10(low)), math.ceil(math.log10(high))
            return cls(first, max(last, first + 1), start, end, True)
        return cls(low, high if high > low else low + 1, start, end)

    def at(self, value: float) -> float:
        share = ((math.log10(value) if self.log else value) - self.low) / (self.high - self.low)
        return self.start + min(max(share, 0.0), 1.0) * (self.end - self.start)

    def ticks(self, most: int, whole: bool = False) -> list[float]:
        rough = (self.high - self.low) / most
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        step = max(step, 1.0) if whole or self.log else step
        ticks = [index * step for index in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]
        return [10.0**tick for tick in ticks] if self.log else ticks


def _figure(title: str, height: float, keys: Sequence[str], *parts: Element) -> Element:
    legend = [
        element("text", f"■ {key}", x=_WIDTH - 110 * (len(keys) - index), y=14, class_=f"key c{index}")
        for index, key in enumerate(keys)
    ]
    heading = element("text", title, x=0, y=14, class_="title")
    svg = element("svg", heading, *legend, *parts, viewBox=f"0 0 {_WIDTH} {height}", role="img", aria_label=title)
    return element("div", svg, class_="scroll")


def line_plot(
    title: str,
    curves: Mapping[str, Points],
    *,
    log: bool = False,
    marks: Sequence[float] = (),
    events: Sequence[tuple[float, str]] = (),
    steps: Sequence[float] = (),
) -> Element:
    """Curves over steps, with a vertical line at each of `marks`. Points that cannot be drawn are left out.

    The axis also covers `steps`, so that several plots can share one.
    """
    drawn = [[(x, y) for x, y in curve if math.isfinite(y) and (y > 0 or not log)] for curve in curves.values()]
    across = _Axis.covering([*(x for curve in curves.values() for x, _ in curve), *marks, *steps], 70.0, _WIDTH - 25.0)
    up = _Axis.covering([y for curve in drawn for _, y in curve], 190.0, 30.0, log)
    parts = [element("text", "step", x=_WIDTH / 2, y=226, text_anchor="middle")]
    for tick in up.ticks(5):
        parts.append(element("line", x1=across.start, x2=across.end, y1=up.at(tick), y2=up.at(tick), class_="grid"))
        parts.append(element("text", f"{tick:g}", x=62, y=up.at(tick) + 4, text_anchor="end"))
    parts += [element("text", f"{x:,.0f}", x=across.at(x), y=208, text_anchor="middle") for x in across.ticks(10, True)]
    for x in sorted({round(across.at(mark)) for mark in marks}):
        parts.append(element("line", x1=x, x2=x, y1=up.start, y2=up.end, class_="mark"))
    for step, text in events:
        tip = across.at(step)
        corners = f"{tip - 6:.1f},18 {tip + 6:.1f},18 {tip:.1f},29"
        parts.append(element("polygon", element("title", f"Step {step}: {text}"), points=corners, class_="event"))
    for index, curve in enumerate(drawn):
        points = " ".join(f"{across.at(x):.1f},{up.at(y):.1f}" for x, y in curve)
        parts.append(element("polyline", points=points, class_=f"curve c{index}"))
        parts += [element("circle", cx=across.at(x), cy=up.at(y), r=2.5, class_=f"dot c{index}") for x, y in curve[-1:]]
    return _figure(title, 236, list(curves) if len(curves) > 1 else [], *parts)


def bar_plot(
    title: str, keys: Sequence[str], rows: Mapping[str, Sequence[float | None]], limits: Mapping[str, float]
) -> Element:
    """For each row one bar per key, from the left end of a log axis."""
    values = [value for row in rows.values() for value in row if value] or [1.0]
    start = 10.0 ** math.ceil(math.log10(max(min(values), max(values) * 1e-9)) - 1)
    spans = {name: [(start, max(value, start)) if value else None for value in row] for name, row in rows.items()}
    return range_plot(title, keys, spans, limits, (start, max([*values, *limits.values()])), from_start=True)


def range_plot(
    title: str,
    keys: Sequence[str],
    rows: Mapping[str, Sequence[tuple[float, float] | None]],
    limits: Mapping[str, float],
    bounds: tuple[float, float],
    from_start: bool = False,
) -> Element:
    """For each row one bar per key, on a log axis that covers the data and `bounds`, with a line at each limit."""
    ends = [end for spans in rows.values() for span in spans if span for end in span]
    axis, top = _Axis.covering([*ends, *bounds], 310.0, _WIDTH - 40.0, log=True), 70
    bottom, parts = top + 18 * len(rows), []
    for tick in axis.ticks(10):
        parts.append(element("line", x1=axis.at(tick), x2=axis.at(tick), y1=top, y2=bottom, class_="grid"))
        parts += [
            element("text", f"{tick:g}", x=axis.at(tick), y=y, text_anchor="middle") for y in (top - 4, bottom + 14)
        ]
    shown = {name: limit for name, limit in limits.items() if axis.low <= math.log10(limit) <= axis.high}
    for index, (name, limit) in enumerate(shown.items()):
        parts.append(element("line", x1=axis.at(limit), x2=axis.at(limit), y1=top, y2=bottom, class_="limit"))
        parts.append(element("text", name, x=axis.at(limit), y=34 + 14 * (index % 2), text_anchor="middle"))
    for row, (name, spans) in enumerate(rows.items()):
        y, label = top + 18 * row, name if len(name) <= _LONGEST_LABEL else f"…{name[1 - _LONGEST_LABEL :]}"
        parts.append(element("text", label, element("title", name), x=300, y=y + 13, text_anchor="end"))
        for index, span in enumerate(spans):
            if span:
                extent = f"{span[1]:.3g}" if from_start else f"from {span[0]:.3g} to {span[1]:.3g}"
                tip = element("title", f"{name}: {keys[index]} {extent}")
                left, width = axis.at(span[0]), max(axis.at(span[1]) - axis.at(span[0]), 2.0)
                parts.append(
                    element("rect", tip, x=left, y=y + 3 + 6 * index, width=width, height=5, class_=f"bar c{index}")
                )
    return _figure(title, bottom + 22, keys, *parts)
