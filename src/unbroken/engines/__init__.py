"""Engines place the scorer and its optimizer across ranks. All of them stand behind `Engine`."""

from unbroken.engines.choose import check_engine, engine_kind, start_engine, start_frozen
from unbroken.engines.mesh import Mesh
from unbroken.engines.protocol import DTYPES, Engine, Frozen, Setup

__all__ = ["DTYPES", "Engine", "Frozen", "Mesh", "Setup", "check_engine", "engine_kind", "start_engine", "start_frozen"]
