import gc
import logging
import os
from itertools import groupby

import pytest
import torch

from tests.support import four_bits, tiny  # noqa: F401  (it imports bitsandbytes offline, before peft can)
from tests.support.runs import Workshop

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the promise's bounds are stated for fp32 on a CPU
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["SLURM_CONF"] = os.devnull  # or sinfo would look for a real cluster
os.environ["TOKENIZERS_PARALLELISM"] = "false"
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Mark all but so many evenly spaced cases of a test that has `sample(count)` as thorough."""
    for _, group in groupby(items, lambda item: item.nodeid.partition("[")[0]):
        cases = list(group)
        if sample := cases[0].get_closest_marker("sample"):
            (count,) = sample.args
            kept = {number * len(cases) // count for number in range(count)}
            for number, case in enumerate(cases):
                if number not in kept:
                    case.add_marker(pytest.mark.thorough)


def pytest_collection_finish():
    gc.freeze()  # or each run's collections would walk all that the tests have imported


@pytest.fixture
def caplog(caplog, monkeypatch):
    """pytest's own, which would hear nothing of ours once a command has run in this process."""
    monkeypatch.setattr(logging.getLogger("unbroken"), "propagate", True)
    caplog.set_level(logging.WARNING, "unbroken")
    return caplog


@pytest.fixture(scope="session")
def tokenizer():
    return tiny.tokenizer()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save_model("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture
def shop(tmp_path, llama):
    return Workshop(tmp_path, llama)


@pytest.fixture(scope="module")
def module_shop(tmp_path_factory, llama):
    return Workshop(tmp_path_factory.mktemp("shop"), llama)
