"""The expressions of --where: a small part of Python that is parsed, and never run.

As in SQL, a comparison with a null neither holds nor fails, and nor does its negation.
"""

import ast
import operator
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import partial, reduce
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from mmbpe.errors import Error, UsageError

Values: TypeAlias = Mapping[str, NDArray[Any]]  # by column. A null is None, or NaN among numbers.

_COMPARISONS: dict[type[ast.cmpop], Callable[[Any, Any], Any]] = {
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_WORDS = {"true": True, "false": False, "null": None}  # as JSON and SQL spell them
_NULLS = ("", "na", "n/a", "#n/a", "null", "none", r"\n")  # as R, Excel and SQL export a number's
WORDS_FOR_NUMBERS = {"true": True, "false": False, **dict.fromkeys((*_NULLS, "nan"), float("nan"))}
# Whether `1,234` is about one, or a thousand, or two labels cannot be told.
_WITH_COMMA = re.compile(r"\s*[-+]?[\d.]*\d,[\d,.]*\d\s*")
_ORDERINGS = (operator.lt, operator.le, operator.gt, operator.ge)
_LONGEST, _DEEPEST = 100_000, 100


class Truth(NamedTuple):
    """For each record, whether a condition holds and whether it fails. With a null, neither."""

    holds: Any
    fails: Any

    def __and__(self, other: "Truth") -> "Truth":
        return Truth(self.holds & other.holds, self.fails | other.fails)

    def __or__(self, other: "Truth") -> "Truth":
        return ~(~self & ~other)

    def __invert__(self) -> "Truth":
        return Truth(self.fails, self.holds)


class TextValues(ABC):
    """A column of strings and nulls that needs no Python object for each record."""

    @abstractmethod
    def tested(self, operation: Callable[[Any, Any], Any], left: Any, right: Any) -> Truth | None:
        """One side is this column, and the other a literal. None if it has no quick way."""

    @abstractmethod
    def distinct(self) -> tuple[NDArray[Any], NDArray[Any]]:
        """Its different values, and for each record which of them it has."""


class _Column(NamedTuple):
    path: str


class _Test(NamedTuple):
    """A comparison. Each side is a `_Column`, or a literal."""

    operation: Callable[[Any, Any], Any]  # of `operator`
    left: Any
    right: Any


class _Logic(NamedTuple):
    operation: Callable[..., Truth]
    operands: "list[_Logic | _Test]"


class Expression:
    def __init__(self, text: str) -> None:
        self._given = text
        self.columns: dict[str, None] = {}
        if not isinstance(text, str) or len(text) > _LONGEST:
            raise UsageError(f"--where takes an expression of at most {_LONGEST:,} characters.")
        try:
            tree = ast.parse(text.strip().replace("\n", " "), mode="eval").body
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            raise self._refusal("cannot be parsed") from None
        self._root = self._condition(tree, _DEEPEST)
        if not self.columns:
            raise self._refusal("names no column")
        self.text = ast.unparse(tree)

    def holds(self, values: Mapping[str, NDArray[Any] | TextValues]) -> NDArray[np.bool_]:
        """For each record."""
        try:
            with np.errstate(invalid="ignore"):  # NaN is a null
                return np.asarray(_truth(self._root, lambda test: _tested(test, values)).holds)
        except _Incomparable as clash:
            left, right = (repr(value)[:60] for value in clash.args)
            problem = f"--where {self.text!r} cannot compare {left} with {right}."
            if any(map(_has_comma, clash.args)):
                problem += (
                    " A number with a comma is text, since the comma may mark decimals or "
                    "thousands. Save the input with numbers such as 1234.5."
                )
            raise Error(problem) from None

    def may_hold(self, bounds: Values) -> bool:
        """For any record, given the least and the greatest value of some of the columns."""
        return bool(_truth(self._root, lambda test: _bounded(test, bounds)).holds)

    def _condition(self, node: ast.expr, depth: int) -> _Logic | _Test:
        if not depth:
            raise self._refusal(f"is nested more than {_DEEPEST} levels deep")
        match node:
            case ast.BoolOp(kind, operands):
                joins = operator.and_ if isinstance(kind, ast.And) else operator.or_
                return _Logic(joins, [self._condition(each, depth - 1) for each in operands])
            case ast.UnaryOp(ast.Not(), operand):
                return _Logic(operator.invert, [self._condition(operand, depth - 1)])
            case ast.Compare(first, kinds, others):
                pairs = zip(kinds, pairwise(map(self._operand, [first, *others])), strict=True)
                return _Logic(operator.and_, [self._test(kind, *sides) for kind, sides in pairs])
        return _Test(operator.ne, self._operand(node), False)

    def _test(self, kind: ast.cmpop, left: Any, right: Any) -> _Logic | _Test:
        if isinstance(kind, ast.NotIn | ast.IsNot):
            positive = ast.In() if isinstance(kind, ast.NotIn) else ast.Is()
            return _Logic(operator.invert, [self._test(positive, left, right)])
        if isinstance(kind, ast.Is) and right is None and not isinstance(left, list):
            return _Test(operator.is_, left, None)
        if any(each is None for each in (left, *(right if isinstance(right, list) else [right]))):
            raise self._refusal("compares with None, which never holds. Write `is None`")
        if isinstance(left, list) or (isinstance(right, list) and not isinstance(kind, ast.In)):
            raise self._refusal("has a list that does not follow `in`")
        if isinstance(kind, ast.In):
            return _Test(operator.contains, right, left)
        if isinstance(kind, ast.Is) and not isinstance(right, bool):
            raise self._refusal("has an `is` that None, True or False does not follow")
        operation = _COMPARISONS.get(type(kind), operator.eq)
        if operation in _ORDERINGS and (_has_comma(left) or _has_comma(right)):
            raise self._refusal("would order numbers as text. Write one as 3.5, with no quotes")
        return _Test(operation, left, right)

    def _operand(self, node: ast.expr) -> Any:
        steps: list[str] = []
        while isinstance(node, ast.Attribute):
            steps.insert(0, node.attr)
            node = node.value
        match node:
            case ast.Name(name) if steps or name not in _WORDS:
                self.columns[path := ".".join([name, *steps])] = None
                return _Column(path)
            case ast.Tuple(items) | ast.List(items) | ast.Set(items) if not steps:
                return [self._literal(item) for item in items]
        if steps:
            raise self._refusal("has a dot that does not follow a column")
        return self._literal(node)

    def _literal(self, node: ast.expr) -> Any:
        match node:
            case ast.Constant(str() | int() | float() | None as value):
                return value
            case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
                return -number
            case ast.Name(name) if name in _WORDS:
                return _WORDS[name]
        part = self._given.strip().encode()[node.col_offset : node.end_col_offset].decode()
        raise self._refusal(f"has {part[:60]!r}, which is neither a column nor a value")

    def _refusal(self, problem: str) -> UsageError:
        return UsageError(
            f"--where {self._given[:200]!r} {problem}. It takes columns, values, comparisons, in, "
            """is None, and, or and not, as in 'score >= 3 and language in ("de", "fr")'."""
        )


class _Incomparable(Exception):
    """The arguments are two values."""


def _truth(node: _Logic | _Test, test: Callable[[_Test], Truth]) -> Truth:
    if isinstance(node, _Test):
        return test(node)
    operands = [_truth(each, test) for each in node.operands]
    return ~operands[0] if node.operation is operator.invert else reduce(node.operation, operands)


def _tested(test: _Test, values: Mapping[str, Any]) -> Truth:
    left, right = (values[each.path] if type(each) is _Column else each for each in test[1:])
    paths = [each.path for each in test[1:] if type(each) is _Column]
    if len(paths) == 1 and isinstance(text := values[paths[0]], TextValues):
        if (truth := text.tested(test.operation, left, right)) is not None:
            return truth
        distinct, which = text.distinct()
        return Truth(*(each[which] for each in _tested(test, {paths[0]: distinct})))
    left, right = (
        np.take(*x.distinct()) if isinstance(x, TextValues) else x for x in (left, right)
    )
    if test.operation is operator.is_:
        is_null = np.asarray((left == None) | (left != left), np.bool_)  # noqa: E711
        return Truth(is_null, ~is_null)
    if isinstance(left, list):  # of literals, for `in`
        if _is_numeric(right) and all(map(_is_numeric, left)):
            literals = np.array(left, right.dtype if np.asarray(right).dtype.kind == "f" else None)
            return Truth(found := np.isin(right, literals), ~found & (right == right))
        texts = frozenset(left) if all(type(each) is str for each in left) else None
        outcomes = np.frompyfunc(lambda value: _contains(left, value, texts), 1, 1)(right)
    elif _is_numeric(left) and _is_numeric(right) and test.operation is not operator.contains:
        is_known, holds = (left == left) & (right == right), np.asarray(test.operation(left, right))
        return Truth(is_known & holds, is_known & ~holds)
    elif test.operation is operator.contains:
        outcomes = np.frompyfunc(_contains, 2, 1)(left, right)
    else:
        compared = _compared_cells if type(test.left) is type(test.right) else _compared
        outcomes = np.frompyfunc(partial(compared, test.operation), 2, 1)(left, right)
    return Truth(np.equal(outcomes, True), np.equal(outcomes, False))


def _is_numeric(value: Any) -> bool:
    return np.asarray(value).dtype.kind in "biuf"


def _compared(operation: Callable[[Any, Any], bool], left: Any, right: Any) -> bool | None:
    """Text that meets a number is read as one, since a CSV has only text."""
    if type(left) is not str or type(right) is not str:
        if left is None or right is None:
            return None
        try:
            left, right = _number(left), _number(right)
        except (ValueError, TypeError):
            raise _Incomparable(left, right) from None
        if left != left or right != right:
            return None
    return operation(left, right)


def _compared_cells(operation: Callable[[Any, Any], bool], left: Any, right: Any) -> bool | None:
    """Of two columns, of which a CSV's may be numbers."""
    if operation in _ORDERINGS and _has_comma(left) and _has_comma(right):
        raise _Incomparable(left, right)  # as text, 10,0 is less than 3,5
    return _compared(operation, _number_or_text(left), _number_or_text(right))


def _has_comma(value: Any) -> bool:
    return type(value) is str and "," in value and bool(_WITH_COMMA.fullmatch(value))


def _number(value: Any) -> int | float:
    if not isinstance(value, str):
        return value if isinstance(value, int) else float(value)
    if (word := value.strip().lower()) in WORDS_FOR_NUMBERS:
        return WORDS_FOR_NUMBERS[word]
    return int(word) if word.lstrip("-").isdecimal() else float(word)


def _number_or_text(value: Any) -> Any:
    try:
        return _number(value) if isinstance(value, str) and not value.isalpha() else value
    except ValueError:
        return value


def _contains(whole: Any, part: Any, texts: frozenset[str] | None = None) -> bool | None:
    if texts is not None and type(part) is str:
        return part in texts
    if whole is None or part is None or whole != whole or part != part:
        return None
    if isinstance(whole, list | tuple):
        return any(_compared(operator.eq, item, part) for item in whole)
    if not isinstance(whole, str) or not isinstance(part, str):
        raise _Incomparable(part, whole)
    return part in whole


def _bounded(test: _Test, bounds: Values) -> Truth:
    """Whether it may hold for some value between the bounds, and whether it may fail."""
    operation, left, right = test
    if isinstance(left, list):
        each = (_bounded(_Test(operator.eq, right, item), bounds) for item in left)
        return reduce(operator.or_, each, Truth(False, True))
    columns = [side for side in (left, right) if type(side) is _Column]
    if len(columns) != 1 or operation in (operator.is_, operator.contains):
        return Truth(True, True)
    ends, literal = bounds.get(columns[0].path), right if left is columns[0] else left
    if ends is None or _is_numeric(ends) != _is_numeric(literal):
        return Truth(True, True)
    at_ends = _tested(test, bounds)
    if operation not in (operator.eq, operator.ne):
        return Truth(at_ends.holds.any(), at_ends.fails.any())
    is_between = (ends[:1] <= literal)[0] and (ends[1:] >= literal)[0]
    equality = Truth(bool(is_between), not (ends == literal).all())
    return equality if operation is operator.eq else ~equality
