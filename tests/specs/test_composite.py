import copy
import pickle

import numpy as np
import pytest
from gymnasium import spaces

from envpool_svc import SpecError
from envpool_svc.specs import Categorical, Composite, NonTensor, Unbounded
from envpool_svc.specs.internal import is_tuple


@pytest.fixture
def spec():
    return Composite(
        {"speed": Unbounded(2), "arm": {"angle": Unbounded((2, 3)), "grip": Unbounded(2, "int8")}}
    )


def test_nested_keys_get_set_and_delete(spec):
    spec["leg", "left", "knee"] = spaces.Discrete(3)
    assert spec["leg"]["left", "knee"] == Categorical(3)
    assert ("arm", "angle") in spec and ("speed", "x") not in spec
    del spec["arm", "grip"]
    assert spec.keys(True, True) == ["speed", ("arm", "angle"), ("leg", "left", "knee")]
    assert list(spec.keys()) == ["speed", "arm", "leg"]
    with pytest.raises(KeyError, match="Did you mean 'angle'"):
        spec["arm", "angel"]
    with pytest.raises(SpecError, match="'speed' is a leaf"):
        spec["speed", "x"] = Unbounded()


def test_leaves_must_agree_with_the_batch_size(spec):
    spec.batch_size = (2,)
    assert spec.shape == spec["arm"].batch_size == (2,)
    for key in ("x", ("arm", "x"), ("new", "x")):
        with pytest.raises(SpecError, match=r"'x' has the shape \(3,\)"):
            spec[key] = Unbounded(3)
    with pytest.raises(SpecError, match="'speed'"):
        spec.batch_size = (2, 3)
    assert spec.batch_size == (2,) and list(spec) == ["speed", "arm"]
    with pytest.raises(SpecError, match="batch_size"):
        Composite({"a": Composite(batch_size=3)}, batch_size=2)


def test_pop(spec):
    assert spec.pop(("arm", "angle")) == Unbounded((2, 3))
    assert spec.pop(("arm", "angle"), None) is None
    with pytest.raises(KeyError):
        spec.pop("missing")


def test_separates_moves_keys_or_nothing(spec):
    spec.batch_size = 2
    with pytest.raises(KeyError):
        spec.separates("speed", "missing")
    moved = spec.separates("speed", ("arm", "grip"))
    assert moved.keys(True, True) == ["speed", ("arm", "grip")] and moved.batch_size == (2,)
    assert spec.keys(True, True) == [("arm", "angle")]


def test_select_exclude_and_copy_share_nothing_mutable(spec):
    before = copy.deepcopy(spec)
    assert spec.select(("arm", "grip")) == spec.exclude("speed", ("arm", "angle"), "missing")
    for other in (spec.select("arm"), spec.exclude("speed"), copy.copy(spec), Composite(spec)):
        other["arm"].clear()
    assert spec == before


def test_is_empty():
    hollow = Composite(a=Composite(b=Composite()))
    assert Composite().is_empty() and not hollow.is_empty() and hollow.is_empty(recurse=True)
    assert not Composite(a={"b": NonTensor()}).is_empty(recurse=True)


def test_expand_reaches_every_leaf(spec):
    spec["name"] = NonTensor(example="x")
    wide = pickle.loads(pickle.dumps(spec.expand(4, 5)))
    assert wide.batch_size == wide["arm"].batch_size == (4, 5)
    assert wide["arm", "angle"].shape == (4, 5, 2, 3)
    assert wide.rand()["name"].tolist() == [["x"] * 5] * 4


def test_a_tuple_with_a_gap_becomes_a_dict():
    pair = Composite((Categorical(2), Categorical(3)))
    assert pair.zero() == (0, 0) and pair != Composite({"0": Categorical(2), "1": Categorical(3)})
    assert pair.is_in({"0": 1, "1": 2})
    del pair[0]
    assert not is_tuple(pair) and pair.zero() == {"1": 0}


def test_is_in_needs_exactly_the_keys(spec):
    value = spec.zero()
    assert not spec.is_in({**value, "more": 1})
    assert not spec.is_in({"speed": value["speed"]})
    assert not spec.is_in({**value, "speed": np.array([0, np.nan])})
    assert not spec.is_in(None)


def test_repr_reads_as_a_tree(spec):
    assert repr(spec).splitlines() == [
        "Composite(",
        "    speed: Unbounded(shape=(2,), dtype=float32),",
        "    arm: Composite(",
        "        angle: Unbounded(shape=(2, 3), dtype=float32),",
        "        grip: Unbounded(shape=(2,), dtype=int8),",
        "    ),",
        ")",
    ]


def test_update_keeps_keys_that_are_not_strings():
    merged = Composite(a=Categorical(2))
    merged.update(Composite({7: Categorical(2)}), b=Categorical(2))
    assert list(merged.zero()) == ["a", 7, "b"]
