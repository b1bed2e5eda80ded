"""The optimizers. To add one, write an `UpdateRule` in a file of its own, and name it in `OPTIMIZERS`."""

from unbroken.config.schema import OptimizerConfig
from unbroken.engines.optimizers.adamw import AdamW
from unbroken.engines.optimizers.rule import UpdateRule
from unbroken.errors import UserError, did_you_mean

OPTIMIZERS: dict[str, type[UpdateRule]] = {"adamw": AdamW}


def update_rule(config: OptimizerConfig) -> UpdateRule:
    if config.name not in OPTIMIZERS:
        suggestion = did_you_mean(config.name, OPTIMIZERS)
        raise UserError(f"optimizer.name: got {config.name!r}, but it may be {', '.join(OPTIMIZERS)}.{suggestion}")
    return OPTIMIZERS[config.name](config)
