"""The chain of thought for each arithmetic step, one column at a time. Values always have three digits.

A column is written as its carry (or borrow) and then its digit, from the right: `347+129 (16,07,04)` makes 476.
Division goes from the left, as each digit of the quotient and its remainder: `476//4 (1r0,1r3,9r0)` makes 119.
So each digit is a small lookup, at a position that is known in advance.
"""

from collections.abc import Iterable
from itertools import accumulate


def digits(value: int) -> list[int]:
    return [value // 100, value // 10 % 10, value % 10]


def bracketed(stages: Iterable[str]) -> str:
    return f" ({','.join(stages)})"


def columns(totals: list[int]) -> str:
    """From each column's total before carrying, the leftmost first."""
    stages = []
    carry = 0
    for total in reversed(totals):
        carry, digit = divmod(total + carry, 10)
        stages.append(f"{abs(carry)}{digit}")
    return bracketed(stages)


def long_division(x: int, y: int) -> str:
    stages = []
    left = 0
    for digit in digits(x):
        quotient, left = divmod(10 * left + digit, y)
        stages.append(f"{quotient}r{left}")
    return bracketed(stages)


def add(x: int, y: int) -> str:
    return f"{x:03}+{y:03}" + columns([a + b for a, b in zip(digits(x), digits(y), strict=True)])


def subtract(x: int, y: int) -> str:
    return f"{x:03}-{y:03}" + columns([a - b for a, b in zip(digits(x), digits(y), strict=True)])


def multiply(x: int, y: int) -> str:
    return f"{x:03}*{y}" + columns([digit * y for digit in digits(x)])


def divide(x: int, y: int) -> str:
    return f"{x:03}//{y}" + long_division(x, y)


def remainder(x: int, y: int) -> str:
    return f"{x:03}%{y}" + long_division(x, y)


def digit_sum(x: int, _: int) -> str:
    return f"{x:03} summed" + bracketed(f"{total:02}" for total in accumulate(digits(x)))


def reverse(x: int, _: int) -> str:
    return f"{x:03} reversed"


def gap(x: int, y: int) -> str:
    return f"{x:03} vs {y:03}:" + subtract(max(x, y), min(x, y))
