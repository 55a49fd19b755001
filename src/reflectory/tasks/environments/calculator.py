"""An arithmetic tool. It parses what the model wrote, and never runs it."""

import ast
import operator
import re
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction

MOST_CHARACTERS = 200
MOST_BITS = 1000  # of any numerator or denominator along the way

_OPERATORS: dict[type, Callable[..., Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.Pow: operator.pow,
}
_SPELLINGS = str.maketrans({"×": "*", "÷": "/", "−": "-", "^": "**", "$": ""})
_CALCULATION = re.compile(r"(?<![\w.)])(\(*\d[\d.]*(?: ?[-+*/] ?\(*\d[\d.]*\)*)+) ?=")


def calculator(expression: str) -> str:
    """Works out arithmetic, such as 12 * (3 + 4)."""
    text = re.sub(r"(?<=\d),(?=\d{3}\b)", "", str(expression).translate(_SPELLINGS)).strip(" =")
    if len(text) > MOST_CHARACTERS or not re.fullmatch(r"[\d\s.()+*/-]+", text, re.ASCII):
        raise ValueError(
            f"use only numbers, brackets and + - * / ^, in {MOST_CHARACTERS} characters"
        )
    try:
        value = _value(ast.parse(text := " ".join(text.split()), mode="eval").body, text)
    except (SyntaxError, MemoryError, RecursionError):
        raise ValueError("that is not a whole expression") from None
    except ZeroDivisionError:
        raise ValueError("it divides by zero") from None
    if value.denominator == 1:
        return str(value)
    return f"{Decimal(f'{Decimal(value.numerator) / value.denominator:.12g}').normalize():f}"


def _value(node: ast.expr, text: str) -> Fraction:
    match node:
        case ast.Constant(value=int() | float()):
            return Fraction(text[node.col_offset : node.end_col_offset])
        case ast.UnaryOp(op=ast.USub() | ast.UAdd() as sign, operand=operand):
            return _value(operand, text) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.BinOp(left=left, op=sign, right=right) if type(sign) in _OPERATORS:
            first, second = _value(left, text), _value(right, text)
            if isinstance(sign, ast.Pow) and second.denominator != 1:
                raise ValueError("a power must be a whole number")
            if isinstance(sign, ast.Pow) and abs(second) > MOST_BITS:
                raise ValueError("the numbers grow too large")
            result = _OPERATORS[type(sign)](first, second)
            if max(abs(result.numerator), result.denominator).bit_length() > MOST_BITS:
                raise ValueError("the numbers grow too large")
            return result
    raise ValueError("that is not arithmetic")


def demonstration(solution: str, answer: str) -> tuple[str, ...]:
    """A worked solution as a dialogue, with a call for each calculation that it shows."""
    dialogue: list[str] = []
    for expression in _CALCULATION.findall(solution):
        try:
            exchange = [f"calculator({expression})", calculator(expression)]
        except ValueError:
            continue
        if exchange[1:] != dialogue[-1:]:  # GSM8K writes each one twice
            dialogue += exchange
    return (*dialogue, f"The answer is {answer}.", "")
