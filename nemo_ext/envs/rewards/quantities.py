"""Parses and compares numeric answers that may have a unit, such as "48 cm²", "72%" or "3 red cubes"."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from decimal import Decimal

# Each string lists one unit's spellings, with its canonical name first. A single letter is a unit only after a space,
# and most letters are not listed, since 3h may mean three times h.
_UNITS = [
    "° ^\\circ ^{\\circ} \\degree \\textdegree º 度 deg degree degrees",
    "°c °celsius ℃ 摄氏度",
    "°f",
    "% percent pct",
    "mm millimeter millimeters millimetre millimetres 毫米",
    "cm centimeter centimeters centimetre centimetres 厘米",
    "dm 分米",
    "m meter meters metre metres 米",
    "km kilometer kilometers kilometre kilometres 千米 公里",
    "in inch inches",
    "ft foot feet",
    "yd yard yards",
    "mi mile miles",
    "unit units",
    "mg milligram milligrams 毫克",
    "g gram grams 克",
    "kg kilogram kilograms 千克 公斤",
    "lb lbs pound pounds",
    "ton tons tonne tonnes 吨",
    "ml milliliter milliliters 毫升",
    "liter liters litre litres 升",
    "sec second seconds 秒",
    "min minute minutes 分钟",
    "hr hrs hour hours 小时",
    "day days 天",
    "week weeks 周",
    "month months 个月",
    "year years 年",
    "m/s 米/秒",
    "km/h kph 千米/时 千米/小时 公里/小时",
    "mph",
    "usd dollar dollars 美元",
    "€ eur euro euros",
    "£ gbp",
    "¥ yen yuan 元",
    "cent cents",
    *(f"{name} {name}s" for name in ("newton", "volt", "watt", "ampere", "joule", "kelvin", "ohm", "radian")),
    *"kn kj kw kwh kpa pa mpa hz khz mol ms cal kcal m/s^2".split(),
    *"岁个只人名本张条件次种辆棵块支页台头匹朵颗根盒箱袋瓶",  # Chinese words for counting things
]
# Letters that are a unit only inside \text{}, which shows that they are not a variable.
_SYMBOLS = {"s": "second", "h": "hour", "N": "newton", "V": "volt", "W": "watt", "A": "ampere", "J": "joule"}
_SYMBOLS |= {"K": "kelvin", "L": "liter"}
_SYMBOL_AS_TEXT = re.compile(rf"(?<=[\d}}])(?:\\[,; ]|[ ~])?\\(?:text|mathrm) ?\{{[ ~]?([{''.join(_SYMBOLS)}])\}}")
_DOLLARS = re.compile(r"(-?)\\?\$ ?([\d.,]*\d(?: [a-z]+illion)?)\.?")
_TEMPERATURE = re.compile(r"(?:°|\^\\circ|\^\{\\circ\}) ?([CF])$")
# Counted things, such as "red cubes", act as a unit. Only plurals do, since most other words change a number's meaning.
_THINGS = re.compile(
    r"(?<=\d) ((?:[a-z]{3,} ){0,2}(?:[a-z]{2,}[^\W\dsui]s|people|children|men|women))"
    r"(?: (?:in|on) (?:the|this) [a-z]+| in total)?$"
)
_CHANGES_A_NUMBER = re.compile(
    r"\b(?:[a-z]*(?:illion|teen|th)s?|thousands?|hundreds?|dozens?|tens|halves|thirds|quarters|lakhs|crores|pairs"
    r"|and|not|more|less|fewer|than|over|times [a-z]+|maybe|perhaps|squared|cubed"
    r"|two|three|four|five|six|seven|eight|nine)\b"
)
_UNIT_NAMES = {spelling: line.split()[0] for line in _UNITS for spelling in line.split()}
_POWERS = {"square": "²", "sq": "²", "sq.": "²", "cubic": "³", "2": "²", "3": "³", "²": "²", "³": "³"}
_POWERS |= {"平方": "²", "立方": "³"}


def _unit_pattern(spelling: str) -> str:
    """Returns a regular expression for one spelling of a unit, which does not match at the end of a longer word."""
    if not (spelling[0].isalpha() and spelling.isascii()):
        return re.escape(spelling)
    return (r"(?<= )" if len(spelling) == 1 else r"(?<![a-z\\])") + re.escape(spelling)


_UNIT = re.compile(
    r"(?:(?P<before>(?:square|sq\.?|cubic)(?= )|平方|立方) ?)?"
    f"(?P<unit>{'|'.join(map(_unit_pattern, sorted(_UNIT_NAMES, key=len, reverse=True)))})"
    r" ?(?:\^\{?(?P<raised>[23])\}?|(?P<after>[²³]))?$",
    re.IGNORECASE,
)
_LONGEST_UNIT = 48  # characters
_NUMBER = re.compile(
    r"(?P<digits>[-+]?(?:(?:[1-9][0-9]{0,2}(?:(?:,[0-9]{3})+|(?: [0-9]{3})+)|[0-9]+)(?:\.[0-9]+)?|\.[0-9]+))"
    r"(?:[eE](?P<exponent>[-+]?[0-9]{1,3}))?(?: ?(?P<scale>(?<= )(?:thousand|[mb]illion|trillion)|万|亿))?"
)
_SCALES = {None: 0, "thousand": 3, "million": 6, "billion": 9, "trillion": 12, "万": 4, "亿": 8}
_LONGEST_NUMBER = 400  # characters


@dataclass(frozen=True)
class Quantity:
    """An answer split into its amount and its unit, such as "48" and "cm²"."""

    amount: str  # the text without the unit
    unit: str | None  # the unit's canonical name
    number: Decimal | None  # the amount's value, if the amount is a single number


def with_units_spelt_out(text: str) -> str:
    r"""Rewrites a dollar sign, or a unit's letter in \text{}, as a word: "$5" becomes "5 dollars".

    Call this before removing markup, which would drop the dollar sign and make the letter look like a variable.
    """
    if "$" in text and (dollars := _DOLLARS.fullmatch(text)):
        return f"{dollars[1]}{dollars[2]} dollars"
    return _SYMBOL_AS_TEXT.sub(lambda found: f" {_SYMBOLS[found[1]]}", text) if "\\" in text else text


def quantity(text: str) -> Quantity:
    """Splits an answer that is free of markup into its amount and its unit.

    Any text is accepted. The result's `unit` or `number` is None if the text does not have one.
    """
    if (number := _number(text)) is not None:
        return Quantity(text, None, number)
    amount, unit = _TEMPERATURE.sub(r"°\1", " ".join(text.split())), None
    if currency := re.fullmatch(r"(-?)([€£¥]) ?(.+)", amount):
        amount, unit = currency[1] + currency[3], currency[2]
    elif found := _UNIT.search(amount, max(len(amount) - _LONGEST_UNIT, 1)):
        before, name = amount[: found.start()].strip(), found["unit"]
        # A unit must follow a number, so "plug in" is not in inches. A capital M or G is a multiplier or a variable.
        if re.search(r"\d|\\pi|π", before) and name not in ("M", "G") and before[-1] not in "+-*/=^":
            power = found["before"] or found["raised"] or found["after"] or ""
            amount, unit = before, _UNIT_NAMES.get(name.lower(), name) + _POWERS.get(power.lower(), "")
    things = None if unit else _THINGS.search(amount, max(len(amount) - _LONGEST_UNIT, 1))
    if things and not _CHANGES_A_NUMBER.search(things[1]):
        amount, unit = amount[: things.start()], things[1]
    return Quantity(amount, unit, _number(amount))


def units_agree(given: Quantity, truth: Quantity) -> bool:
    """Whether two quantities have the same unit, or at least one of them has no unit."""
    return given.unit is None or truth.unit is None or given.unit == truth.unit


def same_number(given: Quantity, truth: Quantity, is_close: Callable[[Decimal, Decimal], bool]) -> bool:
    """Whether two quantities are numbers that match according to `is_close`, with units that do not conflict.

    If only one is a percentage, both readings are tried, so 72% matches both 72 and 0.72.
    """
    if given.number is None or truth.number is None or not units_agree(given, truth):
        return False
    if is_close(given.number, truth.number):
        return True
    if (given.unit, truth.unit) == ("%", None):
        return is_close(given.number / 100, truth.number)
    return (given.unit, truth.unit) == (None, "%") and is_close(given.number, truth.number / 100)


def _number(text: str) -> Decimal | None:
    """Parses text that is exactly one number, such as "1,200", "1e5" or "3 million". Returns None otherwise."""
    if len(text) > _LONGEST_NUMBER or not (found := _NUMBER.fullmatch(text)):
        return None
    exponent = int(found["exponent"] or 0) + _SCALES[found["scale"]]
    return Decimal(f"{re.sub('[, ]', '', found['digits'])}e{exponent}")
