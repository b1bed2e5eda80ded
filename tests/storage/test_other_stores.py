"""Stand-ins for the clients of Azure and GCS, in the ways that those differ from S3's."""

import gc

import pytest
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

from unbroken.storage import Location, transfers


class Store(AbstractFileSystem):
    protocol, cachable = "az", False

    def __init__(self, error=None):
        super().__init__()
        self.objects, self.error, self.requests = {}, error, 0

    def _open(self, path, mode, **options):
        return PublishedOnClosing(self, path, mode)

    def cat_file(self, path, start, end):
        self.requests += 1
        raise self.error


class PublishedOnClosing(AbstractBufferedFile):
    """As adlfs's files are, whatever `autocommit` says."""

    def _upload_chunk(self, final=False):
        self.fs.objects[self.path] = self.buffer.getvalue()


def failure(**fields):
    return type("HttpError", (Exception,), fields)()


def test_a_write_that_fails_never_appears():
    store = Store()

    def write(name, fails):
        with Location(store, name).writing() as file:
            file.write(b"{}")
            assert not fails

    write("whole", fails=False)
    with pytest.raises(AssertionError):
        write("lost", fails=True)
    gc.collect()
    assert store.objects == {"whole": b"{}"}


@pytest.mark.parametrize("error", [OSError("Forbidden: b/bucket/o"), failure(code=401), failure(status_code=403)])
def test_a_refusal_is_not_waited_out(error, monkeypatch):
    monkeypatch.setattr(transfers, "PATIENCE_SECONDS", 1)
    store = Store(error)
    with pytest.raises(PermissionError, match="refuses access"):
        Location(store, "file").read_bytes()
    assert store.requests == 1


@pytest.mark.parametrize("error", [failure(code=416), failure(status_code=416)])
def test_a_range_past_the_end_is_empty_so_a_cut_shard_counts_as_damaged(error, monkeypatch):
    monkeypatch.setattr(transfers, "PATIENCE_SECONDS", 1)
    assert Location(Store(error), "file").read_bytes(100, 200) == b""
