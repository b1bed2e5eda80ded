"""Slurm: writing and submitting a batch script, what that script runs, and how a task learns its rank."""
