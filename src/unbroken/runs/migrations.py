"""Turns what earlier releases stored in a run's directory into today's state."""

from typing import Any

from unbroken.checkpoint.format import Manifest
from unbroken.config.schema import Tuning
from unbroken.runs.state import DirectoryState
from unbroken.tracking.events import Events

_OF_AN_EVENT = ("time", "attempt", "event", "message", "useful_seconds", "layout")
_ROLLBACK_FIELDS = ("step", "to_step", "start", "stop")


def state_from_events(events: Events) -> DirectoryState:
    """Those releases had no state.json. This also stands in for one that is damaged."""
    state = DirectoryState()
    step = 0
    step_down = None
    for event in events.read():
        match event["event"]:
            case "start":
                step = 0
                state = state.started(event.get("attempt") or "", event.get("launch"), event.get("directory"))
            case "fork":
                state = DirectoryState(directory=event.get("directory"), is_a_fork=True)
            case "save" | "damage":
                state = state.saved(event["step"])
            case "rollback":
                state = state.gone_back(event["to_step"])
            case "reset":
                state = state.gone_back(-1)
            case "restore":
                step = event["step"]
            case "step_down":
                step_down = event
            case "auto":  # each start records its settings, once it knows the step that it goes on from
                before = [each for each in state.tunings if each.layout == event["layout"] and each.after_step <= step]
                tuning = _tuning(event, step if before else 0, is_a_step_down=bool(before))
                if not before or before[-1].settings != tuning.settings:
                    state = state.tuned(tuning)
                step_down = None
    if step_down:  # no start has followed it
        state = state.tuned(_tuning(step_down, max(state.saved_steps, default=0), is_a_step_down=True))
    return state


def _tuning(event: dict[str, Any], after_step: int, is_a_step_down: bool) -> Tuning:
    settings = {name: value for name, value in event.items() if name not in _OF_AN_EVENT}
    return Tuning(layout=event["layout"], after_step=after_step, settings=settings, is_a_step_down=is_a_step_down)


def precision_from_events(events: Events, manifest: Manifest) -> str:
    """Their manifests did not say what `train.precision: auto` stood for."""
    if (asked := manifest.config["train"].get("precision", "auto")) != "auto":
        return asked
    last = next((event.get("dtype") for event in events.read()[::-1] if event["event"] == "ready"), None)
    return {"torch.bfloat16": "bf16", "torch.float16": "fp16"}.get(last or "", "fp32")


def rollbacks_from_events(events: Events) -> list[dict[str, Any]]:
    """Those releases had no other copy of rollbacks.json."""
    records = [{name: each[name] for name in _ROLLBACK_FIELDS} for each in events.read() if each["event"] == "rollback"]
    return [record for number, record in enumerate(records) if record not in records[:number]]
