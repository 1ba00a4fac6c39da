import numpy as np
import pytest
from gymnasium import spaces

from envpool_svc.specs import Binary, Bounded, Categorical, Composite, NonTensor, Unbounded
from envpool_svc.specs.internal import Mismatch, check_values, conform, conform_flag, conform_reward, flatten

FLOATS, BYTES = Unbounded(2), Unbounded(2, "uint8")


@pytest.mark.parametrize(
    ("spec", "value", "narrowed"),
    [
        (FLOATS, np.ones(2), True),
        (FLOATS, [1.0, 1], False),
        (FLOATS, np.ones(2, "float16"), False),
        (FLOATS, np.ones(2, int), False),
        (Unbounded(), 1.0, False),
        (BYTES, np.ones(2, int), False),
        (Binary(2, bool), [1, 1], False),
        (Categorical(2), True, False),
    ],
)
def test_ordinary_variations_are_converted(spec, value, narrowed):
    array, flag = conform(spec, value)
    np.testing.assert_array_equal(array, np.ones(spec.shape, spec.dtype), strict=True)
    assert flag is narrowed


@pytest.mark.parametrize(
    ("spec", "value", "found"),
    [
        (FLOATS, np.ones(1, "float32"), "float32 [1]"),
        (FLOATS, 1.0, "float 1.0"),
        (FLOATS, None, "None"),
        (FLOATS, ["1", "2"], "a list of 2 that is ragged or not numeric"),
        (FLOATS, [[1], [1, 2]], "a list of 2 that is ragged or not numeric"),
        (FLOATS, np.ones(2, complex), "complex128 [2]"),
        (FLOATS, np.full(2, 1e300), "float64 [2] with a value too large for float32"),
        (BYTES, np.ones(2), "float64 [2]"),
        (BYTES, [1, 256], "int64 [2] holding 256"),
        (BYTES, np.array([-1, 0], "int8"), "int8 [2] holding -1"),
        (Binary(2, bool), [0, 2], "int64 [2] holding 2"),
    ],
)
def test_the_rest_is_a_mismatch(spec, value, found):
    with pytest.raises(Mismatch) as caught:
        conform(spec, value)
    assert (caught.value.expected, caught.value.found) == (f"{spec.dtype} [2]", found)


@pytest.mark.parametrize(
    ("spec", "value", "text"),
    [
        (Bounded(0, 1, 2), [0, np.nan], "expected a finite value, found NaN at [1]"),
        (Bounded(0, np.inf, 2), [np.inf, 0], "expected a finite value, found inf at [0]"),
        (Unbounded(), -np.inf, "expected a finite value, found -inf"),
        (Bounded(0, [9, 1]), [2, 2], "expected a value in [0.0, 1.0], found 2.0 at [1]"),
        (Categorical(3), 3, "expected a value in 0..2, found 3"),
        (NonTensor(spaces.Sequence(spaces.Discrete(2))), (0, 2), "found a tuple of 2"),
    ],
)
def test_bad_values_are_named(spec, value, text):
    with pytest.raises(Mismatch) as caught:
        check_values(spec, conform(spec, value)[0])
    assert str(caught.value).endswith(text)


def test_flatten_orders_values_and_names_odd_keys():
    spec = Composite({"b": FLOATS, 1: FLOATS})
    assert list(flatten(spec, {1: "one", "b": "bee"}).values()) == ["bee", "one"]
    for value, path in [({"b": 0}, ("1",)), ({"b": 0, 1: 0, "c": 0}, ("c",)), ((0, 0), ())]:
        with pytest.raises(Mismatch) as caught:
            flatten(spec, value)
        assert caught.value.path == path
    with pytest.raises(Mismatch, match="expected a tuple of 2, found a tuple of 1"):
        flatten(Composite((FLOATS, FLOATS)), (0,))


def test_rewards():
    one = Bounded(0.1, 2, 1)
    for reward in (2, 2.0, np.float32(2), np.array([[2]])):
        np.testing.assert_array_equal(conform_reward(one, reward), np.array([2.0]), strict=True)
    check_values(one, conform_reward(one, 0.1))
    for spec, reward in [(one, None), (one, "1"), (one, [1, 2]), (FLOATS, 1.0)]:
        with pytest.raises(Mismatch):
            conform_reward(spec, reward)


def test_flags():
    assert all(conform_flag(flag) is True for flag in (True, np.True_, 1, np.array([True])))
    assert conform_flag(0) is False
    for flag in (None, 2, 1.0, "yes", np.array([True, True]), {}):
        with pytest.raises(Mismatch):
            conform_flag(flag)
