"""What keeps a run alive when the machines under it are not."""
