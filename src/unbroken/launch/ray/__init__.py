"""Ray Train: a driver that starts, restarts and resizes the workers, and a worker that is one rank."""

from importlib.util import find_spec

from unbroken.errors import UserError

if find_spec("ray") is None:
    raise UserError("Ray is not installed. Run: pip install 'ray[default,train]>=2.61,<3'")
