"""The command line. It parses and prints; torch is imported only by the commands that need it."""

from unbroken.cli.app import main

__all__ = ["main"]
