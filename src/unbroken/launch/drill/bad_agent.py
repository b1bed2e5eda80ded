"""An agent for the drill, whose rank gets one forward slightly wrong once a file has appeared.

Run it as `python -m unbroken.launch.drill.bad_agent`, in place of `unbroken slurm-agent`.
"""

import os
from pathlib import Path
from typing import Any

import torch

from unbroken.launch import remote_agent
from unbroken.launch.drill.session import FAULT_FILE
from unbroken.launch.slurm import handover, task
from unbroken.models.scorer import Scorer, Scores
from unbroken.resilience.notices import Notices

_ERROR = 1e-4
_TRAINED_ON = ("logprobs", "divergences", "outputs")
_forward = Scorer.forward


def _forward_with_a_fault(scorer: Scorer, *arguments: Any, **options: Any) -> object:
    scores = _forward(scorer, *arguments, **options)
    file = Path(os.environ[FAULT_FILE])
    if not isinstance(scores, Scores) or not torch.is_grad_enabled() or not file.exists():
        return scores
    file.unlink()
    return scores._replace(**{name: getattr(scores, name) * (1 + _ERROR) for name in _TRAINED_ON})


# A spawned rank imports this module too, under another name.
Scorer.forward = _forward_with_a_fault  # type: ignore[method-assign, assignment]

if __name__ == "__main__":
    remote_agent.serve(handover.take_over(), Notices().listen(), task.node(), task.place())
