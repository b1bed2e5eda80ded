"""Where a run's figures go: the console and the run directory."""
