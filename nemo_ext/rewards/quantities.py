"""Answers that are numbers, with or without a unit."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

# Each unit's spellings. A single letter counts only after a space, and most never do: 3h may be three times h.
_UNITS = [
    "° ^\\circ ^{\\circ} \\degree deg degree degrees",
    "°c °celsius",
    "°f",
    "% percent",
    "mm millimeter millimeters millimetre millimetres",
    "cm centimeter centimeters centimetre centimetres",
    "m meter meters metre metres",
    "km kilometer kilometers kilometre kilometres",
    "in inch inches",
    "ft foot feet",
    "yd yard yards",
    "mi mile miles",
    "unit units",
    "mg milligram milligrams",
    "g gram grams",
    "kg kilogram kilograms",
    "lb lbs pound pounds",
    "ton tons tonne tonnes",
    "ml milliliter milliliters",
    "liter liters litre litres",
    "sec second seconds",
    "min minute minutes",
    "hr hrs hour hours",
    "day days",
    "week weeks",
    "month months",
    "year years",
    "m/s",
    "km/h kph",
    "mph",
    "usd dollar dollars",
    "€ eur euro euros",
    "£ gbp",
    "¥ yen yuan",
    "cent cents",
]
_UNIT_NAMES = {spelling: line.split()[0] for line in _UNITS for spelling in line.split()}
_POWERS = {"square": "²", "sq": "²", "sq.": "²", "cubic": "³", "2": "²", "3": "³", "²": "²", "³": "³"}


def _unit_pattern(spelling: str) -> str:
    if not spelling[0].isalpha():
        return re.escape(spelling)
    return (r"(?<= )" if len(spelling) == 1 else r"(?<![a-z\\])") + re.escape(spelling)


_UNIT = re.compile(
    r"(?:(?P<before>square|sq\.?|cubic) )?"
    f"(?P<unit>{'|'.join(map(_unit_pattern, sorted(_UNIT_NAMES, key=len, reverse=True)))})"
    r" ?(?:\^\{?(?P<raised>[23])\}?|(?P<after>[²³]))?$",
    re.IGNORECASE,
)
_LONGEST_UNIT = 32  # characters
_NUMBER = re.compile(
    r"(?P<digits>[-+]?(?:(?:[1-9][0-9]{0,2}(?:,[0-9]{3})+|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+))"
    r"(?:[eE](?P<exponent>[-+]?[0-9]{1,3}))?(?: (?P<scale>thousand|million|billion|trillion))?"
)
_SCALES = {None: 0, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_LONGEST_NUMBER = 400  # characters


@dataclass(frozen=True)
class Quantity:
    """A plain answer, taken apart."""

    amount: str  # all but the unit
    unit: str | None
    number: Decimal | None  # where the amount is one


def quantity(text: str) -> Quantity:
    """Any plain text is one, though perhaps with neither unit nor number."""
    if (number := _number(text)) is not None:
        return Quantity(text, None, number)
    amount, unit = " ".join(text.split()), None
    if currency := re.fullmatch(r"(-?)([€£¥]) ?(.+)", amount):
        amount, unit = currency[1] + currency[3], currency[2]
    elif found := _UNIT.search(amount, max(len(amount) - _LONGEST_UNIT, 1)):
        before, name = amount[: found.start()].strip(), found["unit"]
        # A capital M or G is a million or a variable, and "plug in" has no inches.
        if re.search(r"\d|\\pi|π", before) and name not in ("M", "G") and before[-1] not in "+-*/=^":
            power = found["before"] or found["raised"] or found["after"] or ""
            amount, unit = before, _UNIT_NAMES.get(name.lower(), name) + _POWERS.get(power.lower(), "")
    return Quantity(amount, unit, _number(amount))


def units_agree(given: Quantity, truth: Quantity) -> bool:
    """A unit may be left out, but not changed."""
    return given.unit is None or truth.unit is None or given.unit == truth.unit


def same_number(given: Quantity, truth: Quantity, is_close: Callable[[Decimal, Decimal], bool]) -> bool:
    """Where only one is a percentage, 72% is both 72 and 0.72."""
    if given.number is None or truth.number is None or not units_agree(given, truth):
        return False
    if is_close(given.number, truth.number):
        return True
    if (given.unit, truth.unit) == ("%", None):
        return is_close(given.number / 100, truth.number)
    return (given.unit, truth.unit) == (None, "%") and is_close(given.number, truth.number / 100)


def _number(text: str) -> Decimal | None:
    if len(text) > _LONGEST_NUMBER or not (found := _NUMBER.fullmatch(text)):
        return None
    exponent = int(found["exponent"] or 0) + _SCALES[found["scale"]]
    return Decimal(f"{found['digits'].replace(',', '')}e{exponent}")
