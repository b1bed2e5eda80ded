"""Where a run's metrics go: the console and the run directory."""
