"""Evaluates bash's integer arithmetic, as in `$((a * 2))`.

Python's parser reads the expression, but Python never executes it: only a fixed set of operators is applied.
"""

import ast
import operator
from collections.abc import Callable
from typing import Any

_LARGEST_EXPONENT = 63


def _divide(left: int, right: int) -> int:
    """Divides integers and rounds towards zero, as bash does."""
    quotient = abs(left) // abs(right)
    return quotient if (left < 0) == (right < 0) else -quotient


def _power(left: int, right: int) -> int:
    if not 0 <= right <= _LARGEST_EXPONENT:
        raise ValueError("the exponent is out of range")
    return left**right


_OPERATORS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda left, right: left - right * _divide(left, right),
    ast.Pow: _power,
    ast.LShift: lambda left, right: left * _power(2, right),
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}


def calculate(expression: str, variable: Callable[[str], str]) -> int | None:
    """Evaluates a bash arithmetic expression. `variable` returns the text of a variable, given its name.

    Returns None if the expression cannot be evaluated, as when a variable is not a known integer or an operator is not
    supported.
    """
    text = " ".join(expression.replace("&&", " and ").replace("||", " or ").split())
    try:
        return _value(ast.parse(text, mode="eval").body, variable)
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError):
        return None


def _value(node: ast.expr, variable: Callable[[str], str]) -> int:
    """Evaluates a node of a parsed arithmetic expression. Raises ValueError or KeyError if it is not supported."""
    match node:
        case ast.Constant(value=int(number)):
            return number
        case ast.Name(id=name):
            return int(variable(name))
        case ast.UnaryOp(op=sign, operand=operand):
            return _OPERATORS[type(sign)](_value(operand, variable))
        case ast.BinOp(left=left, op=sign, right=right):
            return _OPERATORS[type(sign)](_value(left, variable), _value(right, variable))
        case ast.Compare(left=left, ops=[sign], comparators=[right]):
            return int(_OPERATORS[type(sign)](_value(left, variable), _value(right, variable)))
        case ast.BoolOp(op=sign, values=values):
            combine = all if isinstance(sign, ast.And) else any
            return int(combine(_value(each, variable) for each in values))
    raise ValueError("not arithmetic that is understood")
