"""Asks a cloud's metadata service whether this machine is about to be taken away.

The addresses, headers and answers were read against the EC2 User Guide ("Spot Instance interruption notices" and "Use
IMDSv2"), `compute/metadata` in google-cloud-go, Google's "Handling GPU host maintenance events",
k8s-node-termination-handler, and Microsoft's "Scheduled Events for Linux VMs". The request for an Azure machine's own
name was not checked. Azure's events begin to arrive up to five minutes after a machine's first request.
"""

import json
import logging
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError
from urllib.request import ProxyHandler, Request, build_opener

from unbroken.config.schema import ResilienceConfig
from unbroken.errors import summarise
from unbroken.resilience.repeat import repeating

log = logging.getLogger(__name__)

# GCP and Azure give 30 seconds' notice, and the save needs most of them.
SECONDS_BETWEEN_POLLS = 1.0
_ADDRESS = "http://169.254.169.254"
# Azure's other kind, Freeze, pauses a machine for seconds and keeps its memory.
_AZURE_LOSSES = ("Preempt", "Terminate", "Reboot", "Redeploy")
# An event that is further off than this is passed on twice: when it is announced, and when it is this near.
SECONDS_NEAR = 120
# Azure starts its service at the first request, so until then a timeout is no failure.
_SECONDS_FOR_AZURE_TO_WAKE = 120
# GCP stops a machine that has GPUs this long after it has announced its host's maintenance.
_SECONDS_TO_GCP_MAINTENANCE = 3600
# What an instance that gives no tokens, or a proxy before it, answers a request for one.
_AWS_HAS_NO_TOKENS = (403, 404, 405)


def watching_the_cloud(config: ResilienceConfig, warn: Callable[[str], None]) -> AbstractContextManager[None]:
    """Pass the notices to `warn` while the block lasts, if the config names a cloud."""
    if not config.cloud:
        return nullcontext()
    return repeating(CloudWatcher(config.cloud, config.cloud_address, warn).poll, SECONDS_BETWEEN_POLLS, "cloud")


def azure_notice(event: dict[str, Any], now: float) -> str:
    """Return the text for an event, which changes when it draws near. Azure announces some a week ahead."""
    notice = f"{event['EventType']} {event['EventId']}"
    start = event.get("NotBefore")  # blank once it has begun
    if start and parsedate_to_datetime(start).timestamp() - now > SECONDS_NEAR:
        return f"{notice}, not before {start}"
    return notice


class CloudWatcher:
    """A watcher of a cloud's metadata service.

    Each `poll` passes any notice that is new to `warn`. A service that does not answer never stops training.
    """

    def __init__(self, cloud: str, address: str | None, warn: Callable[[str], None]) -> None:
        self._cloud = cloud
        self._address = (address or _ADDRESS).rstrip("/")
        self._warn = warn
        self._opener = build_opener(ProxyHandler({}))  # the service is on this machine's own link
        self._seen: set[str] = set()
        self._failing = False
        self._awake_by = time.monotonic()
        if cloud == "azure":
            self._awake_by += _SECONDS_FOR_AZURE_TO_WAKE
        self._aws_headers: dict[str, str] | None = None
        self._azure_name: str | None = None
        self._maintenance_since: float | None = None

    def poll(self) -> None:
        try:
            notices = {"aws": self._aws, "gcp": self._gcp, "azure": self._azure}[self._cloud]()
        except (OSError, HTTPException, ValueError, KeyError, TypeError) as error:
            self._aws_headers = None
            if not self._failing and not (isinstance(error, TimeoutError) and time.monotonic() < self._awake_by):
                log.warning("Cannot read %s's notices from %s: %s", self._cloud, self._address, summarise(error))
                self._failing = True
            return
        self._failing = False
        for notice in notices:
            if notice not in self._seen:
                self._seen.add(notice)
                self._warn(f"{self._cloud}: {notice}")

    def _aws(self) -> list[str]:
        notices = []
        if action := self._aws_document("spot/instance-action"):
            notices.append(f"{action['action']} at {action['time']}")
        if advice := self._aws_document("events/recommendations/rebalance"):
            notices.append(f"a raised risk of interruption since {advice['noticeTime']}")
        return notices

    def _aws_document(self, name: str) -> dict[str, str] | None:
        if self._aws_headers is None:
            self._aws_headers = self._aws_session()
        try:
            text = self._fetch(f"/latest/meta-data/{name}", self._aws_headers)
        except HTTPError as error:
            if error.code == 404:  # there is no notice
                return None
            if error.code != 401:
                raise
            if not self._aws_headers:
                raise PermissionError(
                    "it requires a token, and none arrives. In a container, raise the instance's "
                    "HttpPutResponseHopLimit to 2."
                ) from error
            self._aws_headers = None  # the token has expired
            return None
        return json.loads(text)

    def _aws_session(self) -> dict[str, str]:
        """Return the header with a new token, or no header if none is given or the answer does not arrive.

        By default that answer lives for one network hop, and a container is two away. The instance may allow requests
        without a token.
        """
        try:
            token = self._fetch("/latest/api/token", {"X-aws-ec2-metadata-token-ttl-seconds": "21600"}, "PUT")
        except TimeoutError:
            return {}
        except HTTPError as error:
            if error.code not in _AWS_HAS_NO_TOKENS:
                raise
            return {}
        return {"X-aws-ec2-metadata-token": token}

    def _gcp(self) -> list[str]:
        headers = {"Metadata-Flavor": "Google"}
        if self._fetch("/computeMetadata/v1/instance/preempted", headers).strip() == "TRUE":
            return ["preempted"]
        if not self._fetch("/computeMetadata/v1/instance/maintenance-event", headers).startswith("TERMINATE"):
            self._maintenance_since = None
            return []
        self._maintenance_since = self._maintenance_since or time.monotonic()
        if time.monotonic() - self._maintenance_since < _SECONDS_TO_GCP_MAINTENANCE - SECONDS_NEAR:
            return ["host maintenance within an hour"]
        return ["host maintenance"]

    def _azure(self) -> list[str]:
        headers = {"Metadata": "true"}
        name_path = "/metadata/instance/compute/name?api-version=2021-02-01&format=text"
        self._azure_name = self._azure_name or self._fetch(name_path, headers).strip()
        events = json.loads(self._fetch("/metadata/scheduledevents?api-version=2020-07-01", headers))["Events"]
        # Every machine of a scale set sees the events of all.
        mine = [event for event in events if self._azure_name in event["Resources"]]
        return [azure_notice(event, time.time()) for event in mine if event["EventType"] in _AZURE_LOSSES]

    def _fetch(self, path: str, headers: dict[str, str], method: str = "GET") -> str:
        with self._opener.open(Request(self._address + path, headers=headers, method=method), timeout=2) as response:
            return response.read().decode()
