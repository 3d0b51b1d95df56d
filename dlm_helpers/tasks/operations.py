"""The operations that `programs` chains. Each has its wordings, its line of code, and its meaning as a function.

The checker trusts `apply`, never `code`, so the two check each other. In the templates, {c} is the constant and {v} the
variable that is read.
"""

import string
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any


@dataclass(frozen=True)
class Operation:
    name: str
    takes: str  # "numbers", "words", "text", or "list" for either kind of list
    gives: str  # the same kinds, or "number", which ends a chain
    wordings: str  # separated by |
    code: str
    apply: Callable[[Any, Any], Any]
    constants: Sequence[int | str | None] = (None,)


LARGE = range(2, 100)
SMALL = range(2, 10)
LETTERS = tuple(string.ascii_lowercase)
AFFIXES = ("ing", "ed", "er", "ly", "re", "un", "pre", "sub", "tag", "key", "old", "new")

# fmt: off
OPERATIONS = (
    Operation("above", "numbers", "numbers",
              "keep the numbers above {c}|keep only those greater than {c}|drop everything that is {c} or less",
              "[x for x in {v} if x > {c}]", lambda v, c: [x for x in v if c < x], LARGE),
    Operation("below", "numbers", "numbers",
              "keep the numbers below {c}|keep only those less than {c}|drop everything that is {c} or more",
              "[x for x in {v} if x < {c}]", lambda v, c: [x for x in v if c > x], LARGE),
    Operation("even", "numbers", "numbers",
              "keep the even numbers|drop the odd ones|remove every odd number",
              "[x for x in {v} if x % 2 == 0]", lambda v, c: [x for x in v if not x & 1]),
    Operation("odd", "numbers", "numbers",
              "keep the odd numbers|drop the even ones|remove every even number",
              "[x for x in {v} if x % 2 == 1]", lambda v, c: [x for x in v if x & 1]),
    Operation("not_multiple", "numbers", "numbers",
              "drop the multiples of {c}|remove those divisible by {c}|keep those not divisible by {c}",
              "[x for x in {v} if x % {c} != 0]", lambda v, c: [x for x in v if x % c], SMALL),
    Operation("add", "numbers", "numbers",
              "add {c} to each number|increase each one by {c}|raise them all by {c}",
              "[x + {c} for x in {v}]", lambda v, c: [c + x for x in v], LARGE),
    Operation("subtract", "numbers", "numbers",
              "subtract {c} from each number|decrease each one by {c}|lower them all by {c}",
              "[x - {c} for x in {v}]", lambda v, c: [-c + x for x in v], LARGE),
    Operation("multiply", "numbers", "numbers",
              "multiply each number by {c}|scale them by {c}|make each one {c} times as large",
              "[x * {c} for x in {v}]", lambda v, c: [c * x for x in v], SMALL),
    Operation("divide", "numbers", "numbers",
              "divide each number by {c}, rounding down|floor-divide them by {c}",
              "[x // {c} for x in {v}]", lambda v, c: [divmod(x, c)[0] for x in v], SMALL),
    Operation("remainder", "numbers", "numbers",
              "take each number modulo {c}|replace each one with its remainder after division by {c}",
              "[x % {c} for x in {v}]", lambda v, c: [divmod(x, c)[1] for x in v], LARGE),
    Operation("square", "numbers", "numbers",
              "square each number|multiply each one by itself|replace them with their squares",
              "[x * x for x in {v}]", lambda v, c: [x**2 for x in v]),
    Operation("negate", "numbers", "numbers",
              "negate each number|flip the sign of each one|change every sign",
              "[-x for x in {v}]", lambda v, c: [0 - x for x in v]),
    Operation("absolute", "numbers", "numbers",
              "take the absolute value of each number|remove any minus signs",
              "[abs(x) for x in {v}]", lambda v, c: [max(x, -x) for x in v]),
    Operation("cap", "numbers", "numbers",
              "cap each number at {c}|limit them to at most {c}|replace anything above {c} with that limit",
              "[min(x, {c}) for x in {v}]", lambda v, c: [c if x > c else x for x in v], LARGE),
    Operation("running_total", "numbers", "numbers",
              "take the running totals|replace them with their cumulative sums",
              "[sum({v}[:i + 1]) for i in range(len({v}))]", lambda v, c: list(accumulate(v))),
    Operation("as_strings", "numbers", "words",
              "turn each number into a string|convert them to strings",
              "[str(x) for x in {v}]", lambda v, c: [f"{x}" for x in v]),
    Operation("sum", "numbers", "number",
              "add them up|take the sum|compute the total",
              "sum({v})", lambda v, c: sum(v)),
    Operation("largest", "numbers", "number",
              "take the largest, or 0 if there is none|find the maximum, or 0 if there is none",
              "max({v}, default=0)", lambda v, c: max(v) if v else 0),
    Operation("sort", "list", "list",
              "sort them|put them in ascending order|order them from lowest to highest",
              "sorted({v})", lambda v, c: sorted(v)),
    Operation("sort_down", "list", "list",
              "sort them in descending order|put them in descending order|order them from highest to lowest",
              "sorted({v}, reverse=True)", lambda v, c: sorted(v)[::-1]),
    Operation("reverse", "list", "list",
              "reverse the list|reverse their order|flip the order",
              "{v}[::-1]", lambda v, c: list(reversed(v))),
    Operation("distinct", "list", "list",
              "remove duplicates|drop any repeats|keep only the first copy of each",
              "list(dict.fromkeys({v}))", lambda v, c: [x for i, x in enumerate(v) if v.index(x) == i]),
    Operation("first", "list", "list",
              "keep the first {c}|take the first {c} items|cut the list to {c} items",
              "{v}[:{c}]", lambda v, c: v[:c], SMALL),
    Operation("last", "list", "list",
              "keep the last {c}|take the last {c} items",
              "{v}[-{c}:]", lambda v, c: v[max(len(v) - c, 0):], SMALL),
    Operation("skip", "list", "list",
              "skip the first {c}|drop the first {c} items|leave out the first {c}",
              "{v}[{c}:]", lambda v, c: v[c:], SMALL),
    Operation("rotate", "list", "list",
              "move the first {c} items to the end|send the first {c} to the back",
              "{v}[{c}:] + {v}[:{c}]", lambda v, c: [*v[c:], *v[:c]], SMALL),
    Operation("count", "list", "number",
              "count them|count how many are left|take the length of the list",
              "len({v})", lambda v, c: len(v)),
    Operation("upper", "words", "words",
              "uppercase each word|put the words in upper case|make them uppercase",
              "[w.upper() for w in {v}]", lambda v, c: list(map(str.upper, v))),
    Operation("lower", "words", "words",
              "lowercase each word|put the words in lower case|make them lowercase",
              "[w.lower() for w in {v}]", lambda v, c: list(map(str.lower, v))),
    Operation("longer", "words", "words",
              "keep the words longer than {c} characters|drop the words of {c} characters or fewer",
              "[w for w in {v} if len(w) > {c}]", lambda v, c: [w for w in v if w[c:]], SMALL),
    Operation("containing", "words", "words",
              'keep the words that contain "{c}"|drop the words without "{c}"',
              '[w for w in {v} if "{c}" in w]', lambda v, c: [w for w in v if w.count(c)], LETTERS),
    Operation("append", "words", "words",
              'append "{c}" to each word|add the suffix "{c}"|put "{c}" after each word',
              '[w + "{c}" for w in {v}]', lambda v, c: [f"{w}{c}" for w in v], AFFIXES),
    Operation("prepend", "words", "words",
              'prepend "{c}" to each word|add the prefix "{c}"|put "{c}" before each word',
              '["{c}" + w for w in {v}]', lambda v, c: [f"{c}{w}" for w in v], AFFIXES),
    Operation("mirror", "words", "words",
              "reverse each word|spell each word backwards",
              "[w[::-1] for w in {v}]", lambda v, c: ["".join(reversed(w)) for w in v]),
    Operation("shorten", "words", "words",
              "cut each word to {c} characters|keep the first {c} characters of each word",
              "[w[:{c}] for w in {v}]", lambda v, c: [f"{w:.{c}}" for w in v], SMALL),
    Operation("sort_by_length", "words", "words",
              "sort them by length|order the words from shortest to longest",
              "sorted({v}, key=len)", lambda v, c: sorted(v, key=len)),
    Operation("lengths", "words", "numbers",
              "replace each word with its length|take the length of each word",
              "[len(w) for w in {v}]", lambda v, c: list(map(len, v))),
    Operation("join", "words", "text",
              "join them with spaces|join the words into one string with spaces",
              '" ".join({v})', lambda v, c: " ".join(v)),
    Operation("split", "text", "words",
              "split it into words|break the string into words|split it on white space",
              "{v}.split()", lambda v, c: v.split()),
    Operation("delete", "text", "text",
              'delete every "{c}"|remove the letter "{c}" everywhere',
              '{v}.replace("{c}", "")', lambda v, c: "".join(v.split(c)), LETTERS),
    Operation("swap_case", "text", "text",
              "swap the case of every letter|invert its case",
              "{v}.swapcase()", lambda v, c: v.swapcase()),
    Operation("strip", "text", "text",
              "strip white space from both ends|trim it",
              "{v}.strip()", lambda v, c: v.lstrip().rstrip()),
)
# fmt: on
