"""Which node is the controller, as the run directory's `nodes/` says.

A candidate writes a record of its own, with a term above the last, and the highest term wins. No record is overwritten
by another node, so this needs no atomic create. The winner rewrites its record every second, and one that stands still
is dead. Two nodes may both take themselves for the controller for a moment. The run's lease then lets only the later
term's ranks write.
"""

import hashlib
import hmac
import json
import random
import re
import time
from dataclasses import dataclass
from importlib import metadata
from typing import Literal, Self

from pydantic import BaseModel, ValidationError

from unbroken.config import Config
from unbroken.data.fingerprint import fingerprint
from unbroken.launch.fixed_nodes import NodeRange
from unbroken.storage import Location

# Candidates that stand together draw different terms, so the highest is also the one that the lease prefers.
_TERMS_TO_DRAW_FROM = 1_000_000
# Time for the records of those who stood at the same moment to arrive.
_SECONDS_TO_SETTLE = 0.5
_NAME = re.compile(r"\d{15}\.json")
_VERSION = "the version of unbroken"


class Record(BaseModel, frozen=True):
    """What a controller says of itself.

    Attributes:
        state: It is `short` while it has too few nodes, and has `resigned` if another is to go on.
        beat: Grows with each renewal.
        agreed: What all nodes must have in common.
        followers: How many other nodes it has, which its successor can expect to call.
        excluded: The nodes that are to leave.
        has_run: Whether this command has had enough nodes to start ranks, under any of its controllers.
        code: The exit code of a run that has `ended`, with its `message`. They stay until ranks start again.
        proof: Shows that the writer has the secret.
    """

    term: int
    node: str
    address: str
    agreed: dict[str, str]
    state: Literal["running", "short", "resigned", "ended"] = "short"
    beat: int = 0
    followers: int = 0
    excluded: list[str] = []
    has_run: bool = False
    code: int = 0
    message: str = ""
    proof: str = ""


@dataclass(frozen=True)
class Election:
    """One node's view of it."""

    folder: Location
    secret: str
    agreed: dict[str, str]

    @classmethod
    def of(cls, config: Config, nodes: NodeRange, secret: str) -> Self:
        sections = {f"the config's {name}": fingerprint(value) for name, value in config.public().items()}
        others = {_VERSION: metadata.version("unbroken"), "--nodes": f"{nodes.least}-{nodes.most}"}
        return cls(Location.of(config.run_dir) / "nodes", secret, others | sections)

    @property
    def launch(self) -> str:
        """A name that all nodes of one command share, whichever of them controls."""
        return self._signature(json.dumps(self.agreed))[:8]

    def latest(self) -> Record | None:
        for file in reversed(self._files()):
            try:
                return Record.model_validate_json(file.read_bytes())
            except (FileNotFoundError, ValidationError):  # withdrawn since the listing, or lost with its machine
                continue
        return None

    def difference(self, record: Record) -> str | None:
        """Say what this node does not have in common with the record's writer."""
        if not hmac.compare_digest(record.proof.encode(), self._signed(record).proof.encode()):
            return "UNBROKEN_SECRET"
        for name, own in self.agreed.items():
            theirs = record.agreed.get(name)
            if theirs != own:
                return name if name.startswith("the config") else f"{name} ({own} here, {theirs} there)"
        return None

    def stand(self, after: Record | None, node: str, address: str) -> Record | None:
        """Try to succeed that record's writer, and return this node's own record if it has won."""
        if self.latest() != after:
            return None
        last_term = max((int(file.name.removesuffix(".json")) for file in self._files()), default=0)
        term = last_term + random.randint(1, _TERMS_TO_DRAW_FROM)
        own = Record(term=term, node=node, address=address, agreed=self.agreed)
        if after and not self.difference(after):
            has_run = after.has_run and after.state != "ended"
            inherited = after.model_dump(include={"code", "message", "followers"})
            own = own.model_copy(update=inherited | {"has_run": has_run})
        self._write(own)
        time.sleep(_SECONDS_TO_SETTLE)
        files = self._files()
        if files[-1:] != [self._file_of(own)]:
            self._file_of(own).remove()
            return None
        for file in files[:-1]:
            file.remove()
        return own

    def renew(self, own: Record) -> bool:
        """Write this node's record again, unless a later term has begun."""
        if any(file.name > self._file_of(own).name for file in self._files()):
            return False
        self._write(own)
        return True

    def _write(self, record: Record) -> None:
        self._file_of(record).write_bytes(self._signed(record).model_dump_json().encode())

    def _signed(self, record: Record) -> Record:
        return record.model_copy(update={"proof": self._signature(record.model_dump_json(exclude={"proof"}))})

    def _signature(self, text: str) -> str:
        return hmac.new(self.secret.encode(), f"node {text}".encode(), hashlib.sha256).hexdigest()

    def _file_of(self, record: Record) -> Location:
        return self.folder / f"{record.term:015d}.json"

    def _files(self) -> list[Location]:
        return [file for file in self.folder.children() if _NAME.fullmatch(file.name)]
