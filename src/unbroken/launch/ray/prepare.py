"""Prepares the data as Ray tasks, of one core each."""

import os

import ray

from unbroken.config import Config
from unbroken.errors import UserError
from unbroken.launch.ray.cluster import connect, follow_driver, refuse_temporary


def prepare_on_ray(config: Config, tasks: int) -> None:
    """Prepare the data in Ray tasks.

    Ray runs a task again if its node is lost, and the shards that it had finished stay.
    """
    if not config.data.cache:
        raise UserError("data.cache: the nodes must share it. Name a folder that all mount, or s3://bucket/cache.")
    refuse_temporary(config.data.cache, "data.cache")
    connect(None)
    config = config.model_copy(update={"data": config.data.model_copy(update={"workers": 1})})
    share = ray.remote(num_cpus=1, max_retries=10, scheduling_strategy="SPREAD")(_prepare)
    pending = [share.remote(config, task, tasks, os.getcwd()) for task in range(tasks)]
    while pending:
        (done,), pending = ray.wait(pending)
        if error := ray.get(done):
            raise error


def _prepare(config: Config, task: int, tasks: int, folder: str) -> UserError | None:
    from unbroken.planning.preview import prepare_share

    follow_driver(folder)
    try:
        prepare_share(config, task, tasks)
    except UserError as error:
        return error
    return None
