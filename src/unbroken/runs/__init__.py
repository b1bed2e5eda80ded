"""A run as it is stored: its directory, its lease, its inputs, its records, and the rules for continuing it."""
