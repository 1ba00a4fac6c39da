import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from envpool_svc import AsyncEnvPool
from envpool_svc.engine.transports.ray._placement import Needs, Node
from envpool_svc.errors import LimitError
from tests.toy_envs import CountingEnv


def nodes(*frees):
    return [Node(str(at), f"n{at}", free, free) for at, free in enumerate(frees)]


def placed(resources, workers, *frees):
    return [(node.name, list(held)) for node, held in Needs(resources).place(workers, nodes(*frees))]


def test_workers_spread_in_proportion_to_room():
    assert placed(None, range(2), {"CPU": 8}, {"CPU": 2}, {}) == [("n0", [0]), ("n1", [1])]
    assert placed(None, range(6), {"CPU": 8}, {"CPU": 4}) == [("n0", [0, 1, 2, 3]), ("n1", [4, 5])]
    assert placed({"CPU": 0}, range(4), {}, {}) == [("n0", [0, 1]), ("n1", [2, 3])]


def test_thirds_fill_a_cpu():
    assert placed({"CPU": 1 / 3}, range(3), {"CPU": 1}) == [("n0", [0, 1, 2])]


def test_a_host_has_the_workers_of_one_gpu():
    assert placed({"GPU": 0.4}, range(4), {"GPU": 2}) == [("n0", [0, 1]), ("n0", [2, 3])]
    assert placed({"GPU": 2}, range(2), {"GPU": 4}) == [("n0", [0]), ("n0", [1])]
    with pytest.raises(LimitError, match="room for 4 of workers 0-4"):
        placed({"GPU": 0.4}, range(5), {"GPU": 2})


def test_a_shortage_gives_the_amounts_and_the_nearest_name():
    with pytest.raises(
        LimitError, match=r"need 2 CPU and 4.0 GiB of memory .* 8 CPU and 3.0 GiB of memory free"
    ):
        placed({"CPU": 1, "memory": 2 << 30}, range(2), {"CPU": 8, "memory": 3 << 30})
    with pytest.raises(LimitError, match="No node has 'cpu'. Did you mean 'CPU'"):
        placed({"cpu": 1}, range(2), {"CPU": 8})


@given(
    st.sets(st.integers(0, 40), min_size=1),
    st.lists(st.integers(0, 12), min_size=1, max_size=5),
    st.sampled_from([0.25, 0.5, 1, 2]),
)
def test_each_worker_gets_one_place_and_no_node_too_many(workers, cpus, each):
    needs, cluster = Needs({"CPU": each}), nodes(*({"CPU": count} for count in cpus))
    if sum(count // each for count in cpus) < len(workers):
        with pytest.raises(LimitError):
            needs.place(list(workers), cluster)
        return
    hosts = needs.place(list(workers), cluster)
    assert [worker for _, held in hosts for worker in held] == sorted(workers)
    for node in cluster:
        assert sum(needs.of(len(held))["CPU"] for own, held in hosts if own is node) <= node.free["CPU"]


@pytest.mark.parametrize(
    ("options", "kind", "text"),
    [
        ({"cluster_resources": 2}, TypeError, "must be a dict"),
        ({"cluster_resources": {"CPU": "1"}}, TypeError, "maps names to numbers"),
        ({"cluster_resources": {"CPU": -1}}, ValueError, "at least 0.0001"),
        ({"cluster_resources": {"CPU": 1e-6}}, ValueError, "at least 0.0001"),
        ({"cluster_resources": {"CPU": float("nan")}}, ValueError, "at least 0.0001"),
        ({"cluster_resources": {"GPU": 1.5}}, ValueError, "whole number"),
        ({"cluster_resources": {"object_store_memory": 1}}, ValueError, "cannot reserve"),
        ({"cluster_resources": {"CPU": 1}, "cluster": None}, ValueError, "needs cluster='ray'"),
        ({"num_workers": 0}, ValueError, "num_workers is 0"),
    ],
)
def test_bad_settings_are_refused_before_ray_is_touched(options, kind, text):
    with pytest.raises(kind, match=text):
        AsyncEnvPool(CountingEnv, **{"cluster": "ray", **options})


def test_a_missing_ray_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ModuleNotFoundError, match=r"envpool-svc\[ray\]"):
        AsyncEnvPool(CountingEnv, cluster="ray")
