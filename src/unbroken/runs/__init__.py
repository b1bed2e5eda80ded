"""A run as it is stored: its directory, its claim, its inputs, its records, and the rules for continuing it."""
