"""Joins a running Ray cluster."""

import os
import socket
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from unbroken.errors import UserError, summarise
from unbroken.storage import Location

_SECONDS_TO_CONNECT = 3


def connect(address: str | None) -> None:
    """Connect to the cluster. Ray replaces the signal handlers, so listen for notices afterwards."""
    try:
        ray.init(address or os.environ.get("RAY_ADDRESS") or "auto")
    except ConnectionError as error:
        advice = "Start one with `ray start --head`, set RAY_ADDRESS, or use `ray job submit`."
        raise UserError(f"Cannot reach a Ray cluster. {advice} ({summarise(error)})") from error


def has_gpus() -> bool:
    return "GPU" in ray.cluster_resources()


def refuse_temporary(url: str, key: str) -> None:
    folder = Location.of(url)
    if folder.is_local and "runtime_resources" in Path(folder.path).resolve().parts:
        raise UserError(
            f"{key}: {url} lies in Ray's temporary working directory, of which each node has its own copy and which "
            "is deleted with the job. Name an absolute path that every node mounts, or a URL such as s3://bucket/run."
        )


def follow_driver(folder: str) -> None:
    """Work in the driver's directory, so that relative paths mean the same. Without it, Ray's own copy of it serves."""
    if os.path.isdir(folder):
        os.chdir(folder)


@cache  # each look-up fetches the table of all nodes
def node_name(node_id: str) -> str:
    """Return a node's address and the start of its id, since one machine may hold several nodes."""
    addresses = {node["NodeID"]: node["NodeManagerAddress"] for node in ray.nodes()}
    return f"{addresses.get(node_id, 'unknown')} ({node_id[:8]})"


def is_there(node_id: str) -> bool:
    """Whether a node still takes connections. Ray goes on counting one that has gone for half a minute or so."""
    for node in ray.nodes():
        if node["NodeID"] == node_id and node["Alive"]:
            address = (node["NodeManagerAddress"], node["NodeManagerPort"])
            with suppress(OSError), socket.create_connection(address, _SECONDS_TO_CONNECT):
                return True
    return False


def on_node(node: str, work: Any, **options: Any) -> Any:
    """Return a class of actors, or a function for tasks, that run on that node and reserve nothing."""
    strategy = NodeAffinitySchedulingStrategy(node, soft=False)
    return ray.remote(work).options(num_cpus=0, scheduling_strategy=strategy, **options)


def last_line(error: Exception) -> str:
    """Return a failure's cause in a few words. Ray has printed the whole traceback."""
    return (str(error).strip() or type(error).__name__).splitlines()[-1][:160]
