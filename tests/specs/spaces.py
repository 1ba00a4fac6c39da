"""Random nested Gymnasium spaces."""

import inspect

import numpy as np
from gymnasium import spaces
from hypothesis import strategies as st

DISCRETE_TAKES_DTYPE = "dtype" in inspect.signature(spaces.Discrete.__init__).parameters
INTEGERS = ["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"]
FLOATS = ["float16", "float32", "float64"]
shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)


class Words(spaces.Space):
    """A custom space with no equality of its own."""

    def __init__(self, words=("left", "right", "stay")):
        super().__init__()
        self.words = words

    def sample(self, mask=None, probability=None):
        return self.words[self.np_random.integers(len(self.words))]

    def contains(self, x):
        return x in self.words


@st.composite
def boxes(draw):
    dtype, shape = np.dtype(draw(st.sampled_from([*INTEGERS, *FLOATS, "bool"]))), draw(shapes)
    if dtype.kind == "b":
        return spaces.Box(0, 1, shape, dtype)
    info = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    endless = [] if dtype.kind == "u" else [np.inf]
    if dtype.kind == "f" and draw(st.booleans()):
        rng = np.random.default_rng(draw(st.integers(0, 99)))
        low = np.asarray(rng.choice([-np.inf, -3.3, 0], shape), dtype)
        return spaces.Box(low, np.asarray(rng.choice([np.inf, 0.1, 7], shape), dtype), shape, dtype)
    low = draw(st.sampled_from([0, 3, info.min, *(-end for end in endless)]))
    return spaces.Box(low, draw(st.sampled_from([3, 100, info.max, *endless])), shape, dtype)


@st.composite
def discretes(draw):
    dtype = draw(st.sampled_from(INTEGERS))
    start = draw(st.integers(0 if dtype.startswith("u") else -9, 9))
    if draw(st.booleans()):
        options = {"dtype": dtype} if DISCRETE_TAKES_DTYPE else {}
        return spaces.Discrete(draw(st.integers(1, 9)), start=start, **options)
    nvec = np.random.default_rng(draw(st.integers(0, 99))).integers(1, 9, draw(shapes.filter(bool)))
    return spaces.MultiDiscrete(nvec, dtype, start=np.full(nvec.shape, start))


fixed = boxes() | discretes() | st.builds(spaces.MultiBinary, st.integers(1, 4) | shapes.filter(bool))
UNSIZED = [
    lambda: spaces.Text(6),
    lambda: spaces.Sequence(spaces.Discrete(3)),
    lambda: spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True),
    lambda: spaces.Graph(spaces.Box(0, 1, (2,)), spaces.Discrete(3)),
    lambda: spaces.OneOf([spaces.Discrete(2), spaces.Box(0, 1, (2,))]),
]
unsized = st.sampled_from(UNSIZED).map(lambda make: make())


def nested(leaves, min_size=0):
    def branch(inner):
        keys = st.sampled_from(["z", "a", "m", "camera", 3, 7])
        pairs = st.dictionaries(keys, inner, min_size=min_size, max_size=3).map(lambda d: list(d.items()))
        return pairs.map(spaces.Dict) | st.lists(inner, min_size=min_size, max_size=3).map(spaces.Tuple)

    return st.recursive(leaves, branch, max_leaves=6)
