"""An S3 server on loopback, moto's or MinIO, behind a relay that a test can cut or slow down."""

import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from functools import partial

import fsspec
import pytest

from tests.support.waiting import answers, free_port, until
from unbroken.storage import with_retries

SECRET = "not-a-real-secret-7f3a"


class Bucket:
    def __init__(self, port, address):
        self._port, self._listener = port, socket.create_server((address, 0))
        self.environment = {
            "AWS_ENDPOINT_URL": f"http://{address}:{self._listener.getsockname()[1]}",
            "AWS_ACCESS_KEY_ID": "tests",
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "AWS_MAX_ATTEMPTS": "1",  # leave the retrying to us
        }
        self.down, self.refused = False, 0
        # Called with whatever a client sends, before the server gets it.
        self.on_request = lambda data: None
        threading.Thread(target=self._accept, daemon=True).start()

    def url(self):
        return f"s3://runs/{uuid.uuid4().hex[:8]} [a]*"

    @property
    def connect(self):
        """A patch for `Run.train`. Ranks are forked from a server that is older than the bucket."""
        return partial(_set_environment, self.environment)

    def unfinished_uploads(self, url):
        uploads = fsspec.filesystem("s3").list_multipart_uploads("runs")
        return [upload["Key"] for upload in uploads if upload["Key"].startswith(url.removeprefix("s3://runs/"))]

    def outage(self, seconds):
        self.down = True
        time.sleep(seconds)
        self.down = False

    def _accept(self):
        with suppress(OSError):
            while client := self._listener.accept()[0]:
                server = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink, asks):
        with suppress(OSError):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(1 << 20):
                if asks:
                    self.on_request(data)
                if self.down:
                    self.refused += 1
                    break
                sink.sendall(data)
        for end in (source, sink):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)
        source.close()


def _set_environment(environment, world):
    os.environ.update(environment)


@contextmanager
def s3_server(minio_folder=None, address="127.0.0.1"):
    """moto's, unless there is a folder for MinIO to keep its objects in. Another `address` is for a namespace."""
    port = free_port()
    bucket = Bucket(port, address)
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    environment = os.environ | bucket.environment
    if minio_folder:
        command = ["minio", "server", minio_folder, f"--address=127.0.0.1:{port}", "--quiet"]
        environment |= {"MINIO_ROOT_USER": "tests", "MINIO_ROOT_PASSWORD": SECRET, "HOME": str(minio_folder.parent)}
        environment |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    server = subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name, value in bucket.environment.items():
                patch.setenv(name, value)
            until(lambda: answers(port))
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            with_retries(lambda: fsspec.filesystem("s3").mkdir("runs"), "a server that is starting")
            yield bucket
    finally:
        bucket._listener.close()
        server.kill()
        server.wait()
