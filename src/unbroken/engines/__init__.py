"""Engines place the scorer and its optimizer across ranks. All of them stand behind `Engine`."""

from unbroken.engines.choose import check_engine, engine_kind, start_engine, start_frozen
from unbroken.engines.protocol import Engine, Frozen, Setup

__all__ = ["Engine", "Frozen", "Setup", "check_engine", "engine_kind", "start_engine", "start_frozen"]
