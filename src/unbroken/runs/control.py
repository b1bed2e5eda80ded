"""Requests to a run, as files in its directory, so that anything that can create a file can make one."""

import threading
import time
from contextlib import suppress

from unbroken.errors import UserError
from unbroken.runs.lease import live_owner
from unbroken.storage import Location, without_retries

SAVE = "save_now"
STOP = "stop"
ABORT = "abort"
REQUESTS = (SAVE, STOP, ABORT)
_SECONDS_BETWEEN_LOOKS = 1.0


class Control:
    def __init__(self, run: Location) -> None:
        self._run = run
        self._seen: set[str] | None = None
        self._look: threading.Thread | None = None

    def requested(self) -> set[str]:
        if self._run.is_local:
            return {name for name in REQUESTS if (self._run / name).exists() and not (self._run / name).is_folder()}
        return {file.name for file in self._run.children(only_files=True)}.intersection(REQUESTS)

    def noticed(self) -> set[str]:
        """Return the requests cheaply enough for every step. On a remote store the answer lags by a second."""
        if self._run.is_local or self._seen is None:
            self._seen = set()
            self._add_requests(self._seen)
        elif not (self._look and self._look.is_alive()):
            self._look = threading.Thread(target=self._look_and_rest, args=(self._seen,), name="control", daemon=True)
            self._look.start()
        return self._seen.copy()

    def answered(self, requests: set[str]) -> None:
        """An abort stays, so that the same command finishes the run again rather than continuing it."""
        for name in requests & {SAVE, STOP}:
            (self._run / name).remove()
            self._seen = set()  # another set, since a look that is under way may have seen the file

    def ask(self, name: str) -> bool:
        """Make the request, and return whether a live job is there to see it. A save needs one."""
        live = live_owner(self._run) is not None
        if name == SAVE and not live:
            raise UserError(f"No job is running in {self._run}, so there is nothing to save.")
        (self._run / name).write_bytes(b"")
        return live

    def wait(self, name: str) -> bool:
        """Wait until a save is committed, or a job that was asked to end has. False if it ended without answering."""
        while (name != SAVE or name in self.requested()) and live_owner(self._run):
            time.sleep(0.1)
        if name == ABORT:
            return (self._run / "train_results.json").exists()
        return name not in self.requested()

    def _add_requests(self, seen: set[str]) -> None:
        with suppress(OSError), without_retries():  # saves report an outage, and the next look may work
            seen.update(self.requested())

    def _look_and_rest(self, seen: set[str]) -> None:
        self._add_requests(seen)
        time.sleep(_SECONDS_BETWEEN_LOOKS)
