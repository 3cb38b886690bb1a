import contextlib

import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tomlm.compiler.expr import formulas
from tomlm.core.expressions import FUNCTIONS, Evaluator, ExpressionError, parse

NAMES = {"size": 64, "kinds": ["a", "b"], "nothing": None, "table": {"key": 2}}


def evaluate(text):
    return Evaluator()(parse(text), NAMES.__getitem__)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("size // 4 + 2 ** 3 - 7 % 4", 21),
        ("nothing or size", 64),
        ("nothing and nothing[0]", None),
        ("'x' if kinds[-1] == 'b' else 1 / 0", "x"),
        ("1 < 2 < 2", False),
        ("table.key + get(table, 'other', 3) + get(kinds, 9, 1)", 6),
        ("[i * i for i in range(5) if i % 2 == 0]", [0, 4, 16]),
        ("'c' not in kinds and not null == nothing", False),
        ("size +\n 1", 65),
        ("[i for i in range(9) if every(4, i)]", [3, 7]),
        ("cycle(3, 'a', 'b') * 2", ["a", "a", "b", "a", "a", "b"]),
        ("[n for n in range(12) + [61, 2047, 3215031751, 2**31 - 1] if is_prime(n)]", [2, 3, 5, 7, 11, 61, 2**31 - 1]),
        ("[round_up(size, 64), round_up(size + 1, 64)]", [64, 128]),
    ],
)
def test_meaning(text, expected):
    assert evaluate(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("__import__('os')", "no function '__import__'"),
        ("kinds.__class__", "has no key '__class__'"),
        ("kinds.append(1)", "not part of the expression language"),
        ("(lambda: 1)()", "not part of the expression language"),
        ("None", "not part of the expression language"),
        ("sqr(4)", "Did you mean 'sqrt'"),
        ("size +", "not a valid expression"),
        ("nothing + 1", "null"),
        ("9 ** 9 ** 9", "too large"),
        ("'%0999999999d' % 1", "takes numbers"),
        ("[0] * 10 ** 9", "more than 100,000 items"),
        ("range(10 ** 9)", "more than 100,000 items"),
        ("cycle(10 ** 9, 0, 1)", "more than 100,000 items"),
        ("[[0] * 90000] * 90000 == []", "steps"),
        ("-" * 100 + "1", "nested more than 40 deep"),
        ("1 + " * 1000 + "1", "longer than 2,000"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(ExpressionError, match=message):
        evaluate(text)


def test_reading_one_key_of_a_large_config_takes_few_steps():
    config = {"size": 2, "ignore": ["layer" * 100] * 10_000}
    assert Evaluator()(parse("get(outer, 'size')"), {"outer": config}.get) == 2


OPERATORS = st.sampled_from(["+", "-", "*", "/", "//", "%", "**", "<", "==", "in", "and", "or"])
EXPRESSIONS = st.recursive(
    st.sampled_from([*NAMES, "0", "-1", "3", "1e308", "0.5", "'a'", "true", "[]", "x"]),
    lambda inner: st.one_of(
        st.builds("({} {} {})".format, inner, OPERATORS, inner),
        st.builds("{}({})".format, st.sampled_from([*FUNCTIONS, *formulas.FUNCTIONS]), inner),
        st.builds("{}({}, {})".format, st.sampled_from([*FUNCTIONS, *formulas.FUNCTIONS]), inner, inner),
        st.builds("{}[{}]".format, inner, inner),
        st.builds("[{} for x in {}]".format, inner, inner),
        st.builds("({} if {} else {})".format, inner, inner, inner),
    ),
)


@settings(max_examples=400, derandomize=True, deadline=None)
@given(EXPRESSIONS | st.text(max_size=20))
def test_any_text_gives_a_value_or_an_expression_error(text):
    with contextlib.suppress(ExpressionError):
        assert isinstance(evaluate(text), int | float | str | list | dict | None)
    with contextlib.suppress(ExpressionError):
        assert isinstance(close(text), str)


def close(text):
    return formulas.close(text, ("x",), lambda node: Evaluator()(node, NAMES.__getitem__))


def test_a_formula_keeps_only_numbers_and_its_variables():
    closed = close("(-size) ** x * sigmoid(table.key * x) if kinds else x")
    assert closed == "(-64) ** x * sigmoid(2 * x)"
    np.testing.assert_allclose(formulas.apply(closed, x=jnp.array([2.0])), 4096 / (1 + np.exp(-4)), rtol=1e-6)


@pytest.mark.parametrize(
    ("text", "message"),
    [("sliu", "Did you mean 'silu'"), ("x if x > 0 else 0", "use where"), ("x * nothing", "finite number")],
)
def test_bad_formulas(text, message):
    with pytest.raises(ExpressionError, match=message):
        close(text)
