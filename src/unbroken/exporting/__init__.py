"""Turns a checkpoint into a model for others to use. `unbroken.export` is a function, hence this name."""
