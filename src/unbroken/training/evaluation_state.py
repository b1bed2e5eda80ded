"""Keeps an evaluation that a notice has cut short, so that one which outlasts every allocation still ends."""

import logging
from dataclasses import asdict, dataclass, field

from unbroken.checkpoint.format import Manifest
from unbroken.data.fingerprint import fingerprint
from unbroken.errors import summarise
from unbroken.storage import Location, checksummed_json, read_checksummed

log = logging.getLogger(__name__)


@dataclass
class SetTotals:
    """What one evaluation set has added up to before `position`, over all ranks."""

    position: int = 0
    counts: dict[str, float] = field(default_factory=dict)
    sums: dict[str, float] = field(default_factory=dict)


# By the prefix of each set's metrics.
EvaluationTotals = dict[str, SetTotals]


@dataclass(frozen=True)
class StoredEvaluation:
    """The file for those totals. They count only for the same weights, and the same `settings` of evaluating.

    `start` is a fingerprint of the weights before the first step, which no checkpoint need hold.
    """

    file: Location
    settings: str
    start: str

    def read(self, checkpoint: Manifest | None) -> EvaluationTotals:
        stored = read_checksummed(self.file)
        if not stored or stored["of"] != self._subject(checkpoint):
            return {}
        return {prefix: SetTotals(**totals) for prefix, totals in stored["sets"].items()}

    def write(self, checkpoint: Manifest | None, totals: EvaluationTotals) -> None:
        sets = {prefix: asdict(each) for prefix, each in totals.items()}
        try:
            self.file.write_bytes(checksummed_json({"of": self._subject(checkpoint), "sets": sets}))
        except OSError as error:
            log.warning("Cannot write %s, so a restart evaluates from the start: %s", self.file.name, summarise(error))

    def _subject(self, checkpoint: Manifest | None) -> str:
        if checkpoint is None or not checkpoint.step:
            return fingerprint(self.start, self.settings)
        return fingerprint(checkpoint.step, checkpoint.files[0].model_dump(), self.settings)
