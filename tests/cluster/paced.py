"""The causal objective at a pace that leaves a test time to interfere, until a file named `hurry` appears."""

import time
from pathlib import Path

from unbroken.objectives.causal import Causal


class Paced(Causal):
    def terms(self, batch, context):
        signs = Path(self.config.signs)
        if (signs / "crash").exists():
            raise RuntimeError("a rank's own trouble")
        time.sleep(0 if (signs / "hurry").exists() else 1)
        return super().terms(batch, context)
