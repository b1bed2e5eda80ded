"""DeepSpeed ZeRO-1, -2 and -3. Every use of DeepSpeed's private names is in this file."""

import logging
import math
import os
import sys
import warnings
from typing import Any
from unittest.mock import patch

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # `initialize` would spend seconds on it in every forked rank
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.utils import is_invalid_grad_norm
from deepspeed.utils import set_z3_leaf_module
from torch import nn
from torch.distributed import ProcessGroup

from unbroken.engines.ddp import whole
from unbroken.engines.optimizers import update_rule
from unbroken.engines.optimizers.rule import ParameterGroup, UpdateRule, decays
from unbroken.engines.protocol import Setup
from unbroken.models.scorer import Scorer, Scores
from unbroken.models.skeleton import blocks, materialise, move_buffers
from unbroken.shards import WEIGHT, Shard

_STEP = "step"


class ZeroEngine:
    replica = 0
    replicas = 1
    replica_group: ProcessGroup | None = None

    def __init__(self, scorer: Scorer, setup: Setup, config: dict[str, Any]) -> None:
        self.scorer = scorer
        self._world = setup.world
        self._partitioned = config["zero_optimization"]["stage"] == 3
        self._parameters: dict[str, Any] = dict(scorer.model.named_parameters())
        self._shapes = {name: tuple(parameter.shape) for name, parameter in self._parameters.items()}
        self._trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        decaying = {name: decays(name, shape, setup.unused) for name, shape in self._shapes.items()}
        groups = [
            {"params": [p for name, p in self._trained.items() if decaying[name] == decay], "weight_decay": rate}
            for decay, rate in ((True, setup.optimizer.weight_decay), (False, 0.0))
        ]

        _join(setup)
        move_buffers(scorer, setup.world.device)
        if self._partitioned:
            config = config | {"zero_optimization": _prefetching(scorer) | config["zero_optimization"]}
            self._partition(setup, config)
        else:
            for parameter in scorer.parameters():
                materialise(parameter, setup.world.device, setup.dtype)
        rule = update_rule(setup.optimizer)
        self._state_kinds = rule.state_kinds
        self._optimizer = _RuleAsOptimizer(groups, rule)
        self._engine, self._zero, _, _ = deepspeed.initialize(
            model=scorer, optimizer=self._optimizer, config=config, dist_init_required=False
        )
        for master in self._masters():
            state = {kind: torch.zeros_like(master) for kind in self._state_kinds}
            self._optimizer.state[master] = {_STEP: torch.zeros((), device=master.device), **state}

    def _partition(self, setup: Setup, config: dict[str, Any]) -> None:
        """Turn the skeleton into ZeRO-3 partitions one parameter at a time, so that it is never whole."""
        first, *others = self._parameters.values()
        materialise(first, setup.world.device, setup.dtype)
        deepspeed.zero.Init(module=nn.ParameterList([first]), config_dict_or_path=config)
        for parameter in others:
            materialise(parameter, setup.world.device, setup.dtype)
            first.convert_to_zero_parameters([parameter])
        # A block is gathered whole: fewer collectives, and the same ones on ranks that use different experts.
        for block in blocks(self.scorer.model):
            set_z3_leaf_module(block, True)
            if any(parameter.requires_grad for parameter in block.parameters()):
                block.register_forward_pre_hook(_input_needs_gradient, with_kwargs=True)

    def __call__(self, *args: Any, **kwargs: Any) -> Scores:
        return self._engine(*args, **kwargs)

    def frozen_shards(self) -> list[Shard]:
        frozen = {name: parameter for name, parameter in self._parameters.items() if name not in self._trained}
        if self._partitioned:
            return [self._partition_shard(name, WEIGHT, parameter.ds_tensor) for name, parameter in frozen.items()]
        return [whole(name, parameter) for name, parameter in frozen.items()]

    def shards(self) -> list[Shard]:
        return [self._shard(name, kind) for name in self._trained for kind in (WEIGHT, *self._state_kinds)]

    @torch.no_grad()
    def loaded(self, applied_steps: int) -> None:
        for state in self._optimizer.state.values():
            state[_STEP].fill_(applied_steps)
        if not self._partitioned:
            self._zero.update_lp_params()
            return
        self._zero._partition_all_parameters()  # drops the gathered copies, which are stale now
        for group in range(len(self._masters())):
            self._zero._reassign_or_swap_out_partitioned_parameters(group)

    def begin(self, last: bool) -> None:
        """Do nothing. DeepSpeed learns that a micro-batch was the last when it is told to step."""

    def backward(self, loss: torch.Tensor, loss_scale: float) -> None:
        if self._engine.fp16_enabled():
            self._zero.loss_scaler.cur_scale = loss_scale
        self._engine.backward(loss * self._world.size)  # DeepSpeed averages over the ranks

    def step(self, lr: float, loss_scale: float, norm_limit: float) -> float:
        for group in self._optimizer.param_groups:
            group["lr"] = lr
        norm = math.inf  # if fp16's overflow check ends the step before any norm is taken

        def must_skip(scaled_norm: torch.Tensor) -> bool:
            nonlocal norm
            norm = math.inf if is_invalid_grad_norm(scaled_norm) else float(scaled_norm) / loss_scale
            return not norm <= norm_limit or norm == math.inf

        # ZeRO has no hook between taking the norm and applying the step, other than this test of the norm.
        with patch.object(sys.modules[type(self._zero).__module__], "is_invalid_grad_norm", must_skip):
            self._engine.step()
        return norm

    def close(self) -> None:
        self._engine.destroy()

    def _masters(self) -> list[torch.Tensor]:
        """The flat fp32 partitions that the optimizer updates."""
        if self._partitioned:
            return self._zero.fp32_partitioned_groups_flat
        return [group["params"][0] for group in self._optimizer.param_groups]

    def _shard(self, name: str, kind: str) -> Shard:
        """A view of the master or its optimizer state. DeepSpeed's public getters return copies under offload."""
        parameter = self._trained[name]
        if self._partitioned:
            group, start, count = self._zero.grad_position[self._zero.get_param_id(parameter)]
            return self._partition_shard(name, kind, self._flat(group, kind)[start : start + count])
        if (mapping := parameter._hp_mapping) is None:  # no part of it lies on this rank
            return Shard(name, kind, self._shapes[name], 0, torch.empty(0))
        start = mapping.hp_fragment_address.start
        count = mapping.hp_fragment_address.numel
        values = self._flat(mapping.param_group_index, kind)[start : start + count]
        return Shard(name, kind, self._shapes[name], mapping.lp_fragment_address.start, values)

    def _flat(self, group: int, kind: str) -> torch.Tensor:
        master = self._masters()[group]
        return (master if kind == WEIGHT else self._optimizer.state[master][kind]).detach()

    def _partition_shard(self, name: str, kind: str, partition: torch.Tensor) -> Shard:
        """Return a partition as a shard. ZeRO-3 gives every rank an equal one, padded past the parameter's end."""
        total = math.prod(self._shapes[name])
        offset = min(total, self._world.rank * len(partition))
        return Shard(name, kind, self._shapes[name], offset, partition[: total - offset])


class _RuleAsOptimizer(torch.optim.Optimizer):
    """Lets DeepSpeed run an update rule on its flat partitions. It has unscaled and clipped their gradients by then."""

    def __init__(self, groups: list[dict[str, Any]], rule: UpdateRule) -> None:
        super().__init__(groups, {"lr": 0.0})
        self._rule = rule

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for settings in self.param_groups:
            weights = [weight for weight in settings["params"] if weight.grad is not None]
            group = ParameterGroup(
                weights=weights,
                gradients=[weight.grad for weight in weights],
                state={kind: [self.state[weight][kind] for weight in weights] for kind in self._rule.state_kinds},
                steps=[self.state[weight][_STEP] for weight in weights],
                lr=settings["lr"],
                weight_decay=settings["weight_decay"],
            )
            self._rule.update(group)


def _prefetching(scorer: Scorer) -> dict[str, int]:
    """Return limits under which ZeRO-3 gathers the whole of the next block while it runs this one."""
    sizes = [sum(parameter.numel() for parameter in block.parameters()) for block in blocks(scorer.model)]
    outside = sum(parameter.numel() for parameter in scorer.parameters()) - sum(sizes)
    largest = max(sizes, default=0)
    return {"stage3_prefetch_bucket_size": largest, "stage3_max_live_parameters": 2 * largest + outside}


def _input_needs_gradient(
    block: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Make a block's input require a gradient.

    ZeRO-3 reduces a block's gradients once its positional input has one. Above frozen layers it would have none.
    """
    if not args and "hidden_states" in kwargs:
        args = (kwargs.pop("hidden_states"),)
    if args and torch.is_grad_enabled() and args[0].is_floating_point() and not args[0].requires_grad:
        args = (args[0].detach().requires_grad_(), *args[1:])
    return args, kwargs


def _join(setup: Setup) -> None:
    """Hand DeepSpeed the process group that already exists."""
    world = setup.world
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # on every collective
    os.environ["LOCAL_RANK"] = str(world.device.index or 0)
    if world.device.type == "cpu":
        # gloo does every collective; DeepSpeed's optional shared-memory op would take a minute to compile.
        deepspeed.ops.__compatible_ops__ = {}
        # torch runs fp16 on any CPU, while DeepSpeed asks for instructions that only make it fast.
        get_accelerator().is_fp16_supported = lambda: True
    # DeepSpeed keeps its backend and its copy of the world for good. An earlier run in this process has destroyed both.
    deepspeed.comm.comm.cdb = None
    deepspeed.utils.groups._WORLD_GROUP = None
    deepspeed.init_distributed(torch.distributed.get_backend(), dist_init_required=False, verbose=False)
