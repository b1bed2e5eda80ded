"""How a run stands, from its records alone.

A config that is refused before the run's lease is taken leaves no record, and so does not show here.
"""

from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from unbroken.tracking.events import Summary
from unbroken.tracking.journal import Line

State = Literal["running", "preempted", "dead", "paused", "finished", "failed"]

_ENDINGS: dict[str, tuple[State, str]] = {
    "finished": ("finished", "the last step is done"),
    "aborted": ("finished", "it was aborted"),
    "paused": ("paused", "it was asked to stop"),
}


@dataclass(frozen=True)
class Status:
    """What `unbroken status` shows.

    `seconds_left` is of training, at the recent speed. Work is at risk until a checkpoint holds it, though while
    there are `snapshots` that takes the loss of the whole job. `stragglers` and `left_out` name slow ranks and the
    node that was last left out. `snapshot_interval` is in seconds, and `snapshot_cost` is a share of the steps' time.
    `evaluation` has the latest one's losses and its step, and `baseline` the losses before the first step.
    """

    state: State
    reason: str
    step: int
    steps: int | None
    seconds_left: float | None
    losses: list[float]
    tokens_per_second: float | None
    checkpoint_step: int | None
    steps_at_risk: int
    seconds_at_risk: float
    attempts: int
    goodput: float
    snapshots: bool = False
    stragglers: str | None = None
    left_out: str | None = None
    snapshot_interval: float | None = None
    snapshot_cost: float | None = None
    evaluation: dict[str, float] | None = None
    baseline: dict[str, float] | None = None


def status_from(
    events: Summary, recent: list[Line], checkpoint_step: int | None, owner: str | None, evaluation: Line | None = None
) -> Status:
    """Work out a run's status.

    `recent` holds the last lines of the metrics, and `owner` names the live job's host if there is one.
    """
    step = recent[-1]["step"] if recent else 0
    steps = events.last_ever.get("ready", {}).get("steps")
    timed = [line for line in recent[-50:] if line.get("step_seconds") and line.get("tokens") is not None]
    pace = fmean(line["step_seconds"] for line in timed) if timed else None
    at_risk = max(0, step - (checkpoint_step or 0))
    state: State
    state, reason = ("running", f"rank 0 is on {owner}") if owner else _ending(events.latest)
    has_snapshots = state == "running" and "snapshots" in events.latest
    snapshot_interval, snapshot_cost = _snapshot_pace(events.latest.get("snapshot_stalls", {}) if has_snapshots else {})
    return Status(
        state=state,
        reason=reason,
        step=step,
        steps=steps,
        seconds_left=pace * max(0, steps - step) if pace and steps and state != "finished" else None,
        losses=[line["loss"] for line in recent if line.get("loss") is not None],
        tokens_per_second=fmean(line["tokens"] for line in timed) / pace if pace else None,
        checkpoint_step=checkpoint_step,
        steps_at_risk=at_risk,
        seconds_at_risk=at_risk * (pace or 0.0),
        attempts=events.attempts,
        goodput=events.goodput()["goodput"],
        snapshots=has_snapshots,
        stragglers=events.latest.get("stragglers", {}).get("message") or None,
        left_out=events.last_ever.get("left_out", {}).get("message"),
        snapshot_interval=snapshot_interval,
        snapshot_cost=snapshot_cost,
        evaluation=_losses(evaluation or {}),
        baseline=_losses(events.last_ever.get("baseline", {}).get("metrics", {})),
    )


def _losses(metrics: Line) -> dict[str, float] | None:
    numbers = {name: value for name, value in metrics.items() if isinstance(value, int | float)}
    return {name: value for name, value in numbers.items() if name == "step" or name.endswith("_loss")} or None


def _snapshot_pace(spending: Line) -> tuple[float | None, float | None]:
    """Return the seconds between snapshots and their share of the time, if the event has what that takes."""
    if not spending.get("snapshots") or not spending.get("step_seconds"):
        return None, None
    elapsed = spending["step_seconds"] + spending["seconds"]
    cost = spending["seconds"] + spending.get("slowdown_seconds", 0.0)
    return elapsed / spending["snapshots"], cost / elapsed


def _ending(last: dict[str, Line]) -> tuple[State, str]:
    if "out_of_memory" in last:
        return "failed", last["out_of_memory"]["message"]
    reasons = ", ".join(map(str, last["notice"]["reasons"])) if "notice" in last else "a notice"
    outcome = last.get("end", {}).get("outcome")
    if "fork" in last:
        return "paused", f"it was forked from {last['fork']['parent']}, and has not started"
    if outcome == "finished" and "patience" in last:
        return "finished", last["patience"]["message"]
    if outcome in _ENDINGS:
        return _ENDINGS[outcome]
    if last.get("failure", {}).get("gave_up"):
        return "failed", next(
            last[name]["message"] for name in ("hang", "end", "failure") if "message" in last.get(name, {})
        )
    if outcome == "interrupted" and last["end"].get("step") == 0:
        return "preempted", f"it left on {reasons}, before its first step"
    if outcome in ("interrupted", "Interrupted"):
        return "preempted", f"it saved and left on {reasons}"
    if outcome:
        return "failed", str(last["end"].get("message", outcome))
    if cause := last.get("hang") or last.get("failure"):
        return "dead", cause["message"]
    if "notice" in last:
        return "preempted", f"it was taken down after {reasons}{_cause(last['notice'])}"
    return "dead", "its job was killed or lost. The same command continues it"


def _cause(notice: Line) -> str:
    """Say what kept the ranks from answering a notice, if their launcher has recorded that."""
    return f". {notice['message']}" if "message" in notice else ""
