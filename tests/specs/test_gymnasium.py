import pickle
import subprocess
import sys

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import data_equivalence
from hypothesis import given, settings

from envpool_svc import SpecError
from envpool_svc.specs import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    NonTensor,
    Unbounded,
    from_gymnasium,
    to_gymnasium,
)
from envpool_svc.specs.internal import children, is_tuple, leaves
from tests.specs.spaces import Words, fixed, nested, unsized

quick = settings(derandomize=True, deadline=None, database=None, max_examples=80)


def assert_identical(left, right):
    """Stricter than Gymnasium's equality, which ignores key order, open bounds and small differences."""
    assert type(left) is type(right)
    assert left == right
    if isinstance(left, spaces.Box):
        for name in ("low", "high", "bounded_below", "bounded_above"):
            assert np.array_equal(getattr(left, name), getattr(right, name))
    elif isinstance(left, spaces.Dict):
        assert list(left) == list(right)
        for key in left:
            assert_identical(left[key], right[key])
    elif isinstance(left, spaces.Tuple):
        for pair in zip(left, right, strict=True):
            assert_identical(*pair)


@quick
@given(nested(fixed | unsized))
def test_a_space_survives_conversion_and_pickling(space):
    spec = from_gymnasium(space)
    loaded = pickle.loads(pickle.dumps(spec))
    assert loaded == spec
    assert repr(loaded) == repr(spec)
    assert_identical(to_gymnasium(loaded), space)
    assert from_gymnasium(to_gymnasium(spec)) == spec


@quick
@given(nested(fixed | unsized))
def test_rand_and_zero_are_in_the_spec_and_the_space(space):
    spec = from_gymnasium(space)
    for value in (spec.rand(rng=np.random.default_rng(1)), spec.zero()):
        assert spec.is_in(value)
        assert space.contains(value)
    assert data_equivalence(*(spec.rand(rng=np.random.default_rng(2)) for _ in range(2)), exact=True)
    assert spec.expand(2, 3).is_in(spec.rand((2, 3), rng=np.random.default_rng(3)))
    assert spec.expand(2).is_in(spec.zero(2))


@pytest.mark.parametrize(
    ("space", "spec"),
    [
        (spaces.Box(-np.inf, np.inf, (3,)), Unbounded((3,))),
        (spaces.Box(-np.inf, np.inf, (3,), np.int32), Unbounded((3,), "int32")),
        (spaces.Box(0, np.inf, (2,), np.int64), Bounded(0, np.inf, (2,), "int64")),
        (spaces.Box(0, 255, (2, 2), np.uint8), Bounded(0, 255, (2, 2), "uint8")),
        (spaces.Discrete(4, start=-1), Categorical(4, -1)),
        (spaces.MultiDiscrete([2, 3]), MultiCategorical([2, 3])),
        (spaces.MultiBinary(3), Binary(3)),
        (spaces.MultiBinary((3,)), Binary((3,))),
        (spaces.Text(4), NonTensor(spaces.Text(4))),
        (spaces.Dict(), Composite()),
        (spaces.Tuple([]), Composite(())),
    ],
)
def test_each_space_has_its_spec(space, spec):
    assert from_gymnasium(space) == spec
    assert_identical(to_gymnasium(spec), space)


def test_keys_that_are_not_strings_are_named_and_kept():
    spec = from_gymnasium(
        spaces.Dict([(7, spaces.Discrete(2)), (("a", 1), spaces.Tuple([spaces.Discrete(3)]))])
    )
    assert [(name, key) for name, key, _ in children(spec)] == [("7", 7), ("('a', 1)", ("a", 1))]
    assert [path for path, _ in leaves(spec)] == [("7",), ("('a', 1)", "0")]
    assert is_tuple(spec["('a', 1)"])
    assert spec.zero() == {7: 0, ("a", 1): (0,)}


def test_keys_with_one_name_are_refused():
    with pytest.raises(SpecError, match="both be named '1'"):
        from_gymnasium(spaces.Dict([(1, spaces.Discrete(2)), ("1", spaces.Discrete(2))]))


@pytest.mark.skipif(np.dtype(np.longdouble).itemsize == 8, reason="longdouble is float64 here")
def test_a_dtype_that_torch_lacks_is_refused_with_its_key():
    with pytest.raises(SpecError, match="In 'x': The dtype float128"):
        from_gymnasium(spaces.Dict(x=spaces.Box(0, 1, (2,), np.longdouble)))


def test_custom_spaces_without_equality_compare_by_content():
    used = Words()
    used.sample()
    assert pickle.loads(pickle.dumps(from_gymnasium(used))) == from_gymnasium(Words())
    assert from_gymnasium(Words(("up",))) != from_gymnasium(Words())


def test_sampling_leaves_the_envs_own_space_alone():
    space, twin = spaces.Text(9, seed=1), spaces.Text(9, seed=1)
    from_gymnasium(space).rand(3)
    assert space.sample() == twin.sample()


def test_an_image_spec_pickles_small():
    assert len(pickle.dumps(from_gymnasium(spaces.Box(0, 255, (210, 160, 3), np.uint8)))) < 700


def test_specs_load_and_compare_without_gymnasium_or_torch():
    data = pickle.dumps(from_gymnasium(spaces.Dict(a=spaces.Text(3), b=spaces.Discrete(2))))
    code = (
        "import pickle, sys; data = sys.stdin.buffer.read();"
        "assert pickle.loads(data) == pickle.loads(data);"
        "assert not {'gymnasium', 'torch'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], input=data, check=True)
