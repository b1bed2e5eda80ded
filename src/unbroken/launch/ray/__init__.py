"""Ray: a driver, the Ray Train workers that hold its resources, and an agent on each node that runs the ranks."""

from importlib.util import find_spec

from unbroken.errors import UserError

if find_spec("ray") is None:
    raise UserError("Ray is not installed. Run: pip install 'ray[default,train]>=2.61,<3'")
