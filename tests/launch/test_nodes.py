"""Which nodes train, which are left out, and who may speak to a batch script."""

import os
import pickle
import queue
import signal
import socket
import time
from functools import partial
from multiprocessing import AuthenticationError

import pytest
import torch
import torch.distributed as dist

from tests.support.ranks import on_ranks
from unbroken.errors import RankError, Unhealthy
from unbroken.launch import agent
from unbroken.launch.agent_pool import Crash, FailedCheck
from unbroken.launch.controller import RecentCrashes, growing_pays
from unbroken.launch.fixed_nodes import NodeRange
from unbroken.launch.rpc import Connection, RpcServer
from unbroken.launch.slurm import growth
from unbroken.launch.slurm.step import NodeOptions
from unbroken.resilience import health
from unbroken.resilience.sentinel import LAST_RESORT


@pytest.mark.parametrize(
    ("options", "allocated", "least", "most"),
    [
        (NodeOptions(), 4, 4, 4),
        (NodeOptions(spares=1), 5, 4, 4),
        (NodeOptions(least=2), 4, 2, 4),
        (NodeOptions(least=2, spares=2), 3, 2, 2),
        (NodeOptions(least=8), 4, 4, 4),
        (NodeOptions(spares=3), 2, 1, 1),
    ],
    ids=str,
)
def test_spares_are_held_back_only_as_far_as_the_minimum_allows(options, allocated, least, most):
    assert options.range_in(allocated) == NodeRange(least, most)


@pytest.mark.parametrize(
    ("hours_left", "nodes", "most", "pays"),
    [(1, 1, 2, True), (0.2, 1, 2, False), (5, 63, 64, False), (24, 63, 64, True)],
)
def test_growing_must_gain_twice_what_a_requeue_costs(hours_left, nodes, most, pays):
    assert growing_pays(3600 * hours_left, nodes, most, growth._SECONDS_FOR_A_REQUEUE) == pays


@pytest.mark.parametrize(
    ("failures", "can_be_spared", "is_left_out"),
    [
        ([(FailedCheck, "a", 0)], False, True),
        ([(Crash, "a", 0), (Crash, "a", 10), (Crash, "a", 20)], True, True),
        ([(Crash, "a", 0), (Crash, "a", 10), (Crash, "a", 20)], False, False),
        ([(Crash, "a", 0), (Crash, "b", 10), (Crash, "a", 20)], True, False),
        ([(Crash, "a", 0), (Crash, "a", 10), (Crash, "a", 3605)], True, False),
        ([(RankError, "a", 0), (RankError, "a", 10), (RankError, "a", 20)], True, False),
    ],
)
def test_a_node_is_left_out_for_one_failed_check_or_three_crashes_in_an_hour(failures, can_be_spared, is_left_out):
    suspects = RecentCrashes()
    *earlier, last = [suspects.reason_to_leave_out(node, kind(), at, can_be_spared) for kind, node, at in failures]
    assert not any(earlier)
    assert bool(last) == is_left_out


@pytest.mark.parametrize(
    ("number", "kind", "message"),
    [
        (signal.SIGKILL, Crash, "killed by SIGKILL"),
        (signal.SIGRTMIN + 1, Crash, "killed by signal"),
        (LAST_RESORT, RankError, "has hung"),
    ],
)
def test_a_rank_that_any_signal_kills_can_be_restarted(number, kind, message):
    ended = os.waitid_result((1, 0, signal.SIGCHLD, number, os.CLD_KILLED))
    error = agent._failure(3, ended)
    assert type(error) is kind
    assert message in str(error)


def _check_with_a_wrong_value(operation, world):
    multiply, all_reduce = torch.Tensor.__matmul__, dist.all_reduce

    def wrong_product(left, right):
        product = multiply(left, right)
        if product.dtype == torch.float32:
            product[3, 0] += 1
        return product

    def wrong_sum(tensor):
        all_reduce(tensor)
        tensor[3, 0] += world.rank

    if operation == "product":
        torch.Tensor.__matmul__ = wrong_product
    else:
        dist.all_reduce = wrong_sum
    try:
        health.check(world)
    except Unhealthy as error:
        return str(error).partition(": ")[2]
    finally:
        dist.all_reduce = all_reduce


def test_the_check_finds_one_wrong_value_in_a_product_or_a_sum():
    assert on_ranks(1, partial(_check_with_a_wrong_value, "product")) == ["its cpu gets a matrix product wrong."]
    assert on_ranks(2, partial(_check_with_a_wrong_value, "sum")) == [None, "an all-reduce gives its cpu a wrong sum."]


def test_a_rank_is_a_straggler_after_three_slow_timings_in_a_row():
    stragglers = health.Stragglers()
    timings = [[1, 2, 1], [1, 2, 9], [1, 1, 9], [1, 2, 3], [1, 2, 3], [1, 2, 1]]
    assert [stragglers.after([*seconds, 1]) for seconds in timings] == [{}, {}, {}, {2: 3}, {2: 3}, {1: 2}]


def _slow_second_rank(world):
    health.SECONDS_BETWEEN_TIMINGS = 0
    health.time_product = lambda device: 1 + 2 * world.rank


def test_a_straggler_is_named_in_the_status(shop):
    run = shop.run().train(ranks=2, stop_at=4, patch=_slow_second_rank)
    assert run.dir.status().stragglers == f"rank 1 on {socket.gethostname()} is 3.0 times slower"
    assert len(run.events("stragglers")) == 1


@pytest.fixture
def heard():
    inbox = queue.Queue()
    inbox.address = RpcServer("127.0.0.1", "secret", lambda link, message: inbox.put(message)).address
    return inbox


def test_only_an_agent_with_the_secret_is_heard_and_a_hang_up_is_news(heard):
    with pytest.raises(AuthenticationError):
        Connection.to(heard.address, "guess")
    with socket.create_connection(("127.0.0.1", int(heard.address.rpartition(":")[2]))) as stranger:
        stranger.sendall(pickle.dumps({"kind": "hello"}))
        time.sleep(0.1)
    agent = Connection.to(heard.address, "secret")
    agent.send("hello", node="n1")
    agent.hang_up()
    assert [heard.get(timeout=10) for _ in range(2)] == [{"kind": "hello", "node": "n1"}, {"kind": "gone"}]
