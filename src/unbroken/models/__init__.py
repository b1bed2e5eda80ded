"""Hugging Face models: found, built without weights, filled range by range, scored, and written back."""
