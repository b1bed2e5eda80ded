"""When a run was doing what, from its events."""

from collections import defaultdict

from unbroken.tracking.journal import Line
from unbroken.tracking.summary import finishes

# In the order of painting: each may lie over those before it.
ACTIVITIES = ("waiting", "training", "replayed", "start-up", "evaluation", "save stall", "export")
_TIMED = {"ready": "start-up", "evaluation": "evaluation", "stall": "save stall", "export": "export"}


def timeline(events: list[Line]) -> dict[str, list[tuple[float, float]]]:
    """Each activity's stretches, as seconds from the run's beginning and a length."""
    if not (starts := [event for event in events if event["event"] == "start"]):
        return {}
    found: dict[str, list[tuple[float, float]]] = defaultdict(list)
    origin = starts[0]["began"]
    training_from = None
    heard_at = origin
    useful = 0.0
    for event in events:
        name = event["event"]
        now = event["time"]
        if name == "restore" and training_from is not None:
            # A killed attempt says nothing of its end, but its steps since it last spoke have their seconds.
            end = min(now, heard_at + max(0.0, event["useful_seconds"] + event["seconds"] - useful))
            found["training"].append((training_from, end))
            found["replayed"].append((max(training_from, end - event["seconds"]), end))
            training_from = None
        if name in ("ready", "end") and training_from is not None:
            found["training"].append((training_from, now if name == "end" else heard_at))
            training_from = None
        if name in _TIMED:
            found[_TIMED[name]].append((now - event["seconds"], now))
        if name == "ready":
            training_from = now
        if "useful_seconds" in event:
            heard_at = now
            useful = event["useful_seconds"]
    if training_from is not None:
        found["training"].append((training_from, heard_at))
    found["waiting"] = _unfinished(events)
    return {name: [(start - origin, end - start) for start, end in found[name]] for name in ACTIVITIES if found[name]}


def _unfinished(events: list[Line]) -> list[tuple[float, float]]:
    """The stretches in which the run had work left."""
    stretches = []
    since = None
    for event in events:
        if event["event"] == "start" and since is None:
            since = event["began"]
        if since is not None and (finishes(event) or event is events[-1]):
            stretches.append((since, event["time"]))
            since = None
    return stretches
