import gc
import logging
import os

import pytest
import torch

from tests.support import four_bits, sampling, tiny  # noqa: F401  (four_bits imports bitsandbytes offline, before peft can)
from tests.support.runs import Workshop

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # the promise's bounds are stated for fp32 on a CPU
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["SLURM_CONF"] = os.devnull  # or sinfo would look for a real cluster
os.environ["TEST_SEED"] = sampling.SEED  # for the workers, should a commit come meanwhile
os.environ["TOKENIZERS_PARALLELISM"] = "false"
torch.set_num_threads(1)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    sampling.leave_the_rest_to_thorough(items)


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"To draw this sample of cases again, set TEST_SEED={sampling.SEED}")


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
