"""Computes the points and axis ticks of the report's line charts, which the HTML template then draws."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 300, 130
_MAX_POINTS = 400


@dataclass(frozen=True)
class Curve:
    """One line of a chart, with its points in the drawing's pixel coordinates."""

    name: str
    points: list[tuple[float, float]]
    last: float  # the series' last value, in its own units


@dataclass(frozen=True)
class Chart:
    """A line chart of several curves on shared axes. Each tick and mark is a pixel position and its label."""

    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    marks: list[tuple[float, str]]  # vertical lines, such as alarms


def line_chart(
    title: str, series: dict[str, Sequence[tuple[float, float]]], marks: Sequence[tuple[int, str]] = ()
) -> Chart:
    """Lays out a line chart. `series` maps each curve's name to its (step, value) pairs, and `marks` label steps."""
    downsampled = {name: _downsampled(np.array(points, float)) for name, points in series.items()}
    steps, values = np.concatenate(list(downsampled.values())).T
    x_ticks = _ticks(min(steps.min(), 0), max([steps.max(), *(step for step, _ in marks)]), least=1)
    y_ticks = _ticks(min(values.min(), 0), values.max())

    def x(step: float) -> float:
        return round(float(np.interp(step, [x_ticks[0], x_ticks[-1]], [0, WIDTH])), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, [y_ticks[0], y_ticks[-1]], [HEIGHT, 0])), 1)

    curves = [
        Curve(name, [(x(a), y(b)) for a, b in points], series[name][-1][1]) for name, points in downsampled.items()
    ]
    across, up = [(x(at), f"{at:g}") for at in x_ticks], [(y(at), f"{at:.4g}") for at in y_ticks]
    return Chart(title, curves, across, up, [(x(step), label) for step, label in marks])


def _downsampled(points: np.ndarray) -> np.ndarray:
    """Reduces a long series to at most `_MAX_POINTS` points, by averaging equal runs of consecutive points."""
    return np.stack([part.mean(0) for part in np.array_split(points, min(len(points), _MAX_POINTS))])


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """Returns a few evenly spaced round numbers that enclose the range, at least `least` apart."""
    high = high if high > low else low + 1
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = max(least, next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= (high - low) * 0.999))
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap - 1e-9) + 1)]
