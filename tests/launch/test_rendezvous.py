import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from tests.support.waiting import until
from unbroken.errors import RankError
from unbroken.launch.rendezvous import assignments, get_assignment


@pytest.fixture
def store():
    made = dist.HashStore()
    made.set_timeout(timedelta(seconds=20))
    return made


@pytest.mark.parametrize(
    ("hosts", "places"),
    [
        ("a", [(0, 1)]),
        ("abc", [(0, 1), (0, 1), (0, 1)]),
        ("aabbb", [(0, 2), (1, 2), (0, 3), (1, 3), (2, 3)]),
        ("abab", [(0, 2), (0, 2), (1, 2), (1, 2)]),
    ],
)
def test_each_hosts_ranks_are_numbered_from_zero(hosts, places):
    assert [(assignment.local_rank, assignment.ranks_on_host) for assignment in assignments("p", list(hosts))] == places


def test_each_start_agrees_on_a_new_prefix_whichever_rank_comes_first(store):
    prefixes = set()
    for order in ([0], [0, 1, 2], [2, 1, 0], [1, 0], [1, 0, 2]):
        with ThreadPoolExecutor(len(order)) as pool:
            taken = [pool.submit(get_assignment, store, rank, len(order), "host") for rank in order]
        assert [assignment.result().local_rank for assignment in taken] == order
        (prefix,) = {assignment.result().prefix for assignment in taken}
        prefixes.add(prefix)
    assert len(prefixes) == 5


def test_a_rank_that_signed_in_with_a_dead_rank_zero_joins_the_next(store):
    store.set("rendezvous", "dead")
    with ThreadPoolExecutor(1) as pool:
        early = pool.submit(get_assignment, store, 1, 2, "b")
        until(lambda: store.check(["dead/present/1"]), 20)
        assert json.loads(store.get("dead/present/1"))["host"] == "b"
        assert get_assignment(store, 0, 2, "a").prefix == early.result().prefix != "dead"


@pytest.mark.parametrize(("rank", "message"), [(0, "Not every rank has joined"), (1, "has not admitted rank 1")])
def test_a_rank_that_stays_alone_says_so(store, rank, message):
    store.set("rendezvous", "dead")
    store.set_timeout(timedelta(seconds=0.1))
    with pytest.raises(RankError, match=message):
        get_assignment(store, rank, 2, "a")
