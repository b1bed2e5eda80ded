"""Where a run's wall-clock time went, across all its attempts."""

from collections.abc import Iterable
from typing import Any

# The events that each account for a stretch of time, under `seconds`.
_PARTS = {
    "restore": "replayed_seconds",
    "stall": "save_stall_seconds",
    "ready": "start_up_seconds",
    "evaluation": "evaluation_seconds",
    "export": "export_seconds",
}


def goodput(events: Iterable[dict[str, Any]]) -> dict[str, float]:
    """The share of time spent in steps that were kept, and the seconds in each part. Waiting is whatever is left."""
    parts = {"useful_seconds": 0.0} | dict.fromkeys(_PARTS.values(), 0.0)
    began = None
    ended = 0.0
    history = list(events)
    # Starting a finished run exports it again, which is no part of its cost.
    exports = [place for place, event in enumerate(history) if event["event"] == "export"]
    last = next((place for place in exports if history[place]["step"] == history[exports[-1]]["step"]), len(history))
    for event in history[: last + 1]:
        began = began or event.get("began")
        ended = max(ended, event["time"])
        parts["useful_seconds"] = event.get("useful_seconds", parts["useful_seconds"])
        if event["event"] in _PARTS:
            parts[_PARTS[event["event"]]] += event["seconds"]
    wall = ended - began if began else 0.0
    share = parts["useful_seconds"] / wall if wall else 0.0
    return {"goodput": share, "wall_seconds": wall, **parts, "waiting_seconds": max(0.0, wall - sum(parts.values()))}
