"""The geometry of the report's charts. The template draws them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

WIDTH, HEIGHT = 300, 130
_MOST_POINTS = 400


@dataclass(frozen=True)
class Curve:
    """One series, with its points in the drawing's coordinates."""

    name: str
    points: list[tuple[float, float]]
    last: float


@dataclass(frozen=True)
class Chart:
    """Curves on shared axes. Each tick is a position and its label."""

    title: str
    curves: list[Curve]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def line_chart(title: str, series: dict[str, Sequence[tuple[float, float]]]) -> Chart:
    """Each series is its steps and values."""
    thinned = {name: _thinned(np.array(points, float)) for name, points in series.items()}
    steps, values = np.concatenate(list(thinned.values())).T
    x_ticks, y_ticks = _ticks(min(steps.min(), 0), steps.max(), least=1), _ticks(min(values.min(), 0), values.max())

    def x(step: float) -> float:
        return round(float(np.interp(step, [x_ticks[0], x_ticks[-1]], [0, WIDTH])), 1)

    def y(value: float) -> float:
        return round(float(np.interp(value, [y_ticks[0], y_ticks[-1]], [HEIGHT, 0])), 1)

    curves = [Curve(name, [(x(a), y(b)) for a, b in points], series[name][-1][1]) for name, points in thinned.items()]
    return Chart(title, curves, [(x(at), f"{at:g}") for at in x_ticks], [(y(at), f"{at:.4g}") for at in y_ticks])


def _thinned(points: np.ndarray) -> np.ndarray:
    """A long run is drawn as the means of equal stretches."""
    return np.stack([part.mean(0) for part in np.array_split(points, min(len(points), _MOST_POINTS))])


def _ticks(low: float, high: float, least: float = 0) -> list[float]:
    """A few round numbers that enclose the range."""
    high = high if high > low else low + 1
    power = 10 ** math.floor(math.log10((high - low) / 5))
    gap = max(least, next(power * factor for factor in (1, 2, 5, 10) if 5 * power * factor >= (high - low) * 0.999))
    return [index * gap for index in range(math.floor(low / gap), math.ceil(high / gap - 1e-9) + 1)]
