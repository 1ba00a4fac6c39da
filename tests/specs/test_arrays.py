import random

import numpy as np
import pytest

from envpool_svc import SpecError
from envpool_svc.specs import Binary, Bounded, Categorical, MultiCategorical, NonTensor, Unbounded


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Bounded(2, 1), "is above"),
        (lambda: Bounded(np.nan, 1), "no NaN"),
        (lambda: Bounded([0, 0], 1, (3,)), "does not fit"),
        (lambda: Bounded([0, 0], [1, 1, 1]), "differ in shape"),
        (lambda: Bounded(0, 256, (), "uint8"), "uint8 cannot hold"),
        (lambda: Bounded(0.5, 2, (), "int32"), "int32 cannot hold"),
        (lambda: Unbounded((-1,)), "negative size"),
        (lambda: Unbounded((1.5,)), "sequence of integers"),
        (lambda: Unbounded((), "complex64"), "complex64"),
        (lambda: Unbounded((), str), "NonTensor"),
        (lambda: Categorical(0), "1 or more"),
        (lambda: Categorical([2, 3]), "MultiCategorical"),
        (lambda: Categorical(200, 100, dtype="uint8"), "uint8 cannot hold"),
        (lambda: MultiCategorical([2, 3], [1, 1, 1]), "shape"),
        (lambda: Binary(2, "float32"), "bool or integer"),
        (lambda: NonTensor("hello"), "example="),
    ],
)
def test_a_bad_declaration_is_refused(make, words):
    with pytest.raises(SpecError, match=words):
        make()


def test_torch_dtypes_and_tensors_are_understood():
    import torch

    assert Unbounded(2, torch.float64) == Unbounded((2,), np.float64)
    assert Bounded(0, 1, 2).is_in(torch.ones(2))
    with pytest.raises(SpecError, match="bfloat16"):
        Unbounded(2, torch.bfloat16)


@pytest.mark.parametrize(
    ("spec", "low", "high", "text"),
    [
        (Bounded(-4.8, 4.8, 2), [-4.8] * 2, [4.8] * 2, "[-4.8, 4.8]"),
        (Bounded([0, -1], np.inf), [0, -1], [np.inf] * 2, "[-1, inf] (varies)"),
        (Categorical(3, -1), -1, 1, "-1..1"),
        (MultiCategorical([2, 5], [0, 1], dtype="uint8"), [0, 1], [1, 5], "0..5 (varies)"),
        (Binary(2, bool), [False] * 2, [True] * 2, "0..1"),
    ],
)
def test_bounds_are_inclusive_and_have_the_specs_shape_and_dtype(spec, low, high, text):
    np.testing.assert_array_equal(spec.low, np.array(low, spec.dtype), strict=True)
    np.testing.assert_array_equal(spec.high, np.array(high, spec.dtype), strict=True)
    assert spec._bounds_text() == text


def test_equality_is_by_value():
    assert Bounded(0, 1, (2, 3)) == Bounded(-np.zeros((2, 3)), np.ones(3))
    assert len({Bounded(0, 1, 3), Bounded([0, 0, 0], 1)}) == 1
    different = [
        Bounded(0, 1, 3),
        Bounded(0, 1.001, 3),
        Bounded(0, 1, 4),
        Bounded(0, 1, 3, "int8"),
        Binary(3),
    ]
    assert all((a == b) == (a is b) for a in different for b in different)


def test_rand_covers_the_range():
    rng = np.random.default_rng(0)
    assert set(Categorical(3, 5).rand(200, rng=rng)) == {5, 6, 7}
    assert MultiCategorical([2, 4]).rand(200, rng=rng).max(0).tolist() == [1, 3]
    values = Bounded([-np.inf, 2, 0], [-5, np.inf, 10]).rand(2000, rng=rng)
    assert values[:, 0].max() <= -5 and values[:, 1].min() >= 2 and values.std(0).min() > 0.5
    assert values[:, 2].mean() == pytest.approx(5, abs=0.3)


def test_rand_leaves_global_generators_alone():
    before = random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]
    assert Unbounded(3).rand().tolist() != Unbounded(3).rand().tolist()
    assert (random.getstate(), np.random.get_state()[1].tolist(), np.random.get_state()[2]) == before


def test_zero_is_the_nearest_value_in_bounds():
    assert Bounded([-1, 2, -9], [1, 3, -4]).zero().tolist() == [0, 2, -4]
    assert Categorical(3, 5).zero() == 5
