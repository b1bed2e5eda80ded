"""Which errors can pass, and what follows from that."""

import errno
import os
import threading
import time
from email.utils import formatdate
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import pytest
from botocore.exceptions import ClientError, NoCredentialsError
from s3fs.errors import translate_boto_error

from tests.support.faults import before
from tests.support.hub import serving
from tests.support.runs import assert_identical
from unbroken import RunFailed
from unbroken.checkpoint import saver
from unbroken.storage import Location, StorageError


def from_s3(status, code):
    answer = {"Error": {"Code": code, "Message": ""}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return translate_boto_error(ClientError(answer, "GetObject"))


def from_a_client(status, headers=None, base=Exception):
    response = SimpleNamespace(status_code=status, headers=headers)
    return type("HttpError", (base,), {"response": response})()


def caused_by(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    ("error", "trouble"),
    [
        (from_s3(404, "NoSuchKey"), "ABSENT"),
        (from_s3(403, "AccessDenied"), "REFUSED"),
        (from_s3(416, "InvalidRange"), "PAST_THE_END"),
        (from_s3(400, "400"), "PASSING"),
        (from_s3(503, "SlowDown"), "PASSING"),
        (NoCredentialsError(), "PASSING"),
        (from_a_client(429), "PASSING"),
        (from_a_client(401), "REFUSED"),
        (from_a_client(400, base=ValueError), "FINAL"),
        (caused_by(FileNotFoundError(), from_a_client(503)), "PASSING"),
        (caused_by(FileNotFoundError(), ConnectionRefusedError()), "PASSING"),
        (caused_by(FileNotFoundError(), IndexError()), "ABSENT"),
        *((OSError(code, ""), "PASSING") for code in (errno.EIO, errno.ESTALE, errno.ETIMEDOUT)),
        *((OSError(code, ""), "FINAL") for code in (errno.ENOSPC, errno.EROFS, errno.EINVAL)),
        (OSError(errno.EACCES, ""), "REFUSED"),
        (OSError(errno.ENOTDIR, ""), "ABSENT"),
    ],
)
def test_each_error_has_its_kind(error, trouble):
    from unbroken.storage.retries import diagnose

    assert diagnose(error).name == trouble


@pytest.mark.parametrize("as_a_date", [False, True])
def test_a_retry_waits_as_long_as_the_server_asks_even_beyond_our_patience(monkeypatch, as_a_date):
    from unbroken.storage import with_retries

    pauses = []
    monkeypatch.setattr(time, "sleep", pauses.append)
    errors = [from_a_client(429, {"Retry-After": formatdate(time.time() + 301) if as_a_date else "300"})]

    def request():
        if errors:
            raise errors.pop()
        return "answered"

    assert with_retries(request, "the Hub") == "answered"
    assert pauses == [pytest.approx(300, abs=3)]


class _Flaky(BaseHTTPRequestHandler):
    """Serves 1,000 bytes by ranges, but answers the next requests as `troubles` says."""

    def log_message(self, *_):
        pass

    def do_GET(self):
        trouble = self.server.troubles.pop(0) if self.server.troubles else None
        start, stop = map(int, self.headers.get("Range", "bytes=0-999").removeprefix("bytes=").split("-"))
        body = (bytes(range(250)) * 4)[start : stop + 1][: 10 if trouble == "short" else None]
        self.send_response(trouble if isinstance(trouble, int) else 206 if "Range" in self.headers else 200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    do_HEAD = do_GET


@pytest.fixture
def flaky():
    with serving(ThreadingHTTPServer(("127.0.0.1", 0), _Flaky)) as server:
        server.file = Location.of(f"http://127.0.0.1:{server.server_port}/file")
        yield server


@pytest.mark.parametrize("trouble", [400, 503, "short"])
def test_neither_an_error_nor_a_short_answer_passes_for_the_end_of_a_file(flaky, trouble):
    flaky.troubles = [trouble]
    assert flaky.file.read_bytes(250, 500) == bytes(range(250))


def test_a_web_server_that_is_down_has_not_lost_its_file(flaky):
    flaky.troubles = [503, 503]
    assert flaky.file.exists()


def test_s3s_bare_400_is_not_the_end_of_a_file(monkeypatch):
    file = Location.of("memory://bucket/file")
    file.write_bytes(b"0123456789")
    errors, real = [from_s3(400, "400")], file.fs.cat_file

    def cat_file(*arguments, **options):
        if errors:
            raise errors.pop()
        return real(*arguments, **options)

    monkeypatch.setattr(file.fs, "cat_file", cat_file)
    assert file.reading().read() == b"0123456789"


def test_a_file_that_shrinks_under_a_reader_is_an_error():
    file = Location.of("memory://bucket/shrinking")
    file.write_bytes(b"0123456789")
    stream = file.reading()
    file.write_bytes(b"01234")
    with pytest.raises(StorageError, match="now ends at 5"):
        stream.read()


def test_a_folder_that_cannot_be_listed_is_not_empty(tmp_path, monkeypatch):
    for name in ("a", "b"):
        Location.of(tmp_path / name / "rows.jsonl").write_bytes(b"{}")
    scandir = os.scandir

    def refusing(path):
        if str(path).rstrip("/").endswith("/b"):
            raise PermissionError(errno.EACCES, "Permission denied", path)
        return scandir(path)

    assert len(Location.of(tmp_path / "**/*.jsonl").glob()) == len(Location.of(tmp_path).files()) == 2
    monkeypatch.setattr(os, "scandir", refusing)
    for listing in (Location.of(tmp_path).files, Location.of(tmp_path / "*/*.jsonl").glob):
        with pytest.raises(PermissionError):
            listing()


def test_a_range_of_a_local_file_is_read_with_no_buffer(tmp_path, monkeypatch):
    (tmp_path / "file").write_bytes(bytes(1 << 20))
    asked, pread = [], os.pread
    monkeypatch.setattr(os, "pread", lambda descriptor, size, at: asked.append(size) or pread(descriptor, size, at))
    assert len(Location.of(tmp_path / "file").read_bytes(100, 140)) == 40
    assert asked == [40]


def _fail_stat(part, code, times, world):
    stat, left = os.stat, [times]

    def failing(path, **options):
        if part in str(path) and left[0]:
            left[0] -= 1
            raise OSError(code, os.strerror(code), str(path))
        return stat(path, **options)

    before(saver, "prune", lambda *_: setattr(os, "stat", failing)) if code == errno.EIO else setattr(
        os, "stat", failing
    )


def test_an_io_error_deletes_no_checkpoint_that_is_kept(shop):
    run = shop.run(settings={"checkpoint": {"every_steps": 1, "keep": 2, "keep_every_steps": 2}}).train(stop_at=3)
    run.train(patch=partial(_fail_stat, "step-00000002/manifest.json", errno.EIO, 1))
    assert run.checkpoints() == [2, 4, 5, 6]


def test_a_checkpoint_that_may_not_be_read_is_not_damaged(shop):
    run = shop.run(settings={"checkpoint.every_steps": 1}).train(stop_at=3)
    with pytest.raises(RunFailed, match="Permission denied"):
        run.train(patch=partial(_fail_stat, "step-00000003/", errno.EACCES, 10**6))
    assert run.checkpoints() == [1, 2, 3]
    assert_identical(run.train(), shop.run("clean").train())


def _forbid_reading_manifests_in_saves(world):
    read = Location.read_bytes

    def failing(self, *arguments):
        if self.name == "manifest.json" and threading.current_thread().name.startswith("save"):
            raise StorageError("the disk is unwell")
        return read(self, *arguments)

    Location.read_bytes = failing


def test_pruning_does_not_depend_on_reading_the_new_manifest_back(shop):
    run = shop.run(settings={"checkpoint": {"every_steps": 1, "keep": 1}})
    assert run.train(patch=_forbid_reading_manifests_in_saves).checkpoints() == [6]


def test_a_rename_whose_answer_is_lost_counts_as_done(tmp_path, monkeypatch):
    rename, lost = os.rename, [OSError(errno.EIO, "Input/output error")]

    def unanswered(source, target):
        rename(source, target)
        if lost:
            raise lost.pop()

    (tmp_path / "staging").mkdir()
    monkeypatch.setattr(os, "rename", unanswered)
    Location.of(tmp_path / "staging").rename(Location.of(tmp_path / "export"))
    assert [folder.name for folder in tmp_path.iterdir()] == ["export"]
    with pytest.raises(FileNotFoundError):
        Location.of(tmp_path / "staging").rename(Location.of(tmp_path / "export"))
