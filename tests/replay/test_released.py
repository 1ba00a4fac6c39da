"""What releases stored keeps opening. Never make the files in `release-*` again.

Release 2632e7d stepped two pools of two envs in turn, gave the 28 rows of `written.json` to a buffer of 20
under two sources, and set the priority of row `i` to `1 + i % 5`. It then saved and pickled the buffer, and
drew the rows `next_draws`.
"""

import copy
import json
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

from envpool_svc import ReplayBuffer
from tests.replay.model import plain
from tests.replay.test_sources import labelled, links

FOLDER = Path(__file__).with_name("release-2632e7d")
WRITTEN = json.loads((FOLDER / "written.json").read_text())
ROWS, STORED = WRITTEN["rows"], range(8, 28)

pytestmark = pytest.mark.filterwarnings("ignore:This call's batch_size")


@pytest.fixture(params=["saved", "pickled"])
def opened(request):
    if request.param == "saved":
        return lambda folder: ReplayBuffer.load(folder / "saved")
    pytest.importorskip("numpy", "2", reason="NumPy 1 cannot unpickle the generators of NumPy 2")
    return lambda folder: pickle.loads((folder / "buffer.pickle").read_bytes())


@pytest.fixture
def buffer(opened):
    return opened(FOLDER)


def ahead(index, length):
    """Return up to `length` indices of one episode. Each of the four envs has every fourth row."""
    indices = [index]
    while len(indices) < length and not ROWS[indices[-1]]["next/done"][0] and indices[-1] + 4 in STORED:
        indices.append(indices[-1] + 4)
    return indices


def test_the_settings_and_the_generator_are_kept(buffer):
    assert (len(buffer), buffer.capacity, buffer.batch_size, buffer.prioritized) == (20, 20, 8, True)
    assert (buffer.n_step, buffer.gamma, buffer.alpha, buffer.beta) == (3, 0.5, 0.5, 0.75)
    assert buffer.sample()["index"].tolist() == WRITTEN["next_draws"]


def test_every_value_and_priority_is_kept(buffer):
    sample = buffer.sample_slices(1, 400)[:, 0]
    indices = sample["index"].tolist()
    assert set(indices) == set(STORED)
    for key, dtype in WRITTEN["dtypes"].items():
        value = sample.get(tuple(key.split("/")))
        assert (str(value.dtype) if torch.is_tensor(value) else None) == dtype
        assert value.tolist() == [ROWS[index][key] for index in indices]
    assert sample["weight"].tolist() == pytest.approx([(1 + i % 5) ** -0.375 for i in indices])


def test_the_chains_are_kept(buffer):
    sample = buffer.sample(400)
    paths = [ahead(index, 3) for index in sample["index"].tolist()]
    lasts = [ROWS[path[-1]] for path in paths]
    returns = [sum(0.5**k * ROWS[i]["next/reward"][0] for k, i in enumerate(path)) for path in paths]
    assert sample["next", "reward"][:, 0].tolist() == returns
    assert sample["next", "observation"].get("mission").tolist() == [
        row["next/observation/mission"] for row in lasts
    ]
    assert sample["discount"][:, 0].tolist() == [
        0 if row["next/terminated"][0] else 0.5 ** len(path) for path, row in zip(paths, lasts, strict=True)
    ]


def test_each_source_goes_on_where_it_was(buffer):
    sample = buffer.sample_slices(1, 400)[:, 0]
    for source, last, new in ((0, 24, 28), ("other", 26, 29)):
        at = sample["index"].tolist().index(last)
        step = sample[at : at + 1].exclude("index", "weight", "discount").clone()
        step.update({"observation": step["next", "observation"], "step_count": step["step_count"] + 1})
        buffer.extend(step.set("is_init", torch.zeros(1, 1, dtype=torch.bool)), source)
        assert [last, new] in buffer.sample_slices(2, 400)["index"].tolist()


def test_two_pools_in_one_source_and_rewritten_rows_of_ea3f080_go_on(opened):
    """It stored steps 0 to 3 of two pools, two at a time, and then three rescaled steps of another source."""
    buffer = opened(FOLDER.with_name("release-ea3f080"))
    assert buffer.sample(8)["index"].tolist() == [0, 2, 8, 6, 1, 4, 5, 1]
    stored = {(0, 1), (1, 4), (4, 5), (2, 3), (3, 6), (6, 7), (8, 9), (9, 10)}
    assert links(buffer) == stored
    buffer = pickle.loads(pickle.dumps(buffer))
    for pool, step, source in ((0, 4, 0), (1, 4, 0), (7, 3, "scaled")):
        buffer.extend(
            labelled(pool, step, 1, lambda steps, pool, _: (steps + 100 * pool).repeat(1, 2)), source
        )
    # Nothing shows that the new row with another observation continues the rescaled ones.
    assert links(buffer) - stored == {(5, 11), (7, 12)}


def test_a_pickle_names_no_private_module(buffer):
    names = {value for _, value, _ in pickletools.genops(pickle.dumps(buffer)) if isinstance(value, str)}
    assert {name for name in names if "envpool" in name} == {"envpool_svc.replay"}
    twins = [duplicate(buffer) for duplicate in (copy.copy, lambda each: pickle.loads(pickle.dumps(each)))]
    sample = buffer.sample(50)
    buffer.extend(sample.exclude("index", "weight", "discount"))
    assert [plain(twin.sample(50)) for twin in twins] == [plain(sample)] * 2
