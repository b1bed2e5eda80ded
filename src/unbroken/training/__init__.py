"""Assembles the parts of a run and drives them: the loop, the step, evaluation, the schedule and recovery."""
