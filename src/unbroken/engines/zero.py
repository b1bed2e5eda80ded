"""DeepSpeed ZeRO-1, -2 and -3. Every use of DeepSpeed's private names is in this file."""

import logging
import math
import os
import sys
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import deepspeed
import deepspeed.runtime.zero.muon.muon_optimizer  # `initialize` would spend seconds on it in every forked rank
import torch
from deepspeed.accelerator import get_accelerator
from deepspeed.runtime.utils import is_invalid_grad_norm
from deepspeed.utils import set_z3_leaf_module
from torch import nn
from torch.distributed import ProcessGroup

from unbroken.engines.ddp import whole
from unbroken.engines.optimizer import ShardedOptimizer
from unbroken.engines.ordered import OrderedGradients
from unbroken.engines.protocol import Setup
from unbroken.models.build.meta_model import blocks, materialise, move_buffers
from unbroken.models.scorer import Scorer, Scores
from unbroken.shards import WEIGHT, Shard
from unbroken.swapping import swapped


class _Place(NamedTuple):
    """This rank's range of a parameter: which `elements` of which master it is, and its `offset` in the parameter."""

    master: int
    elements: slice
    offset: int


class ZeroEngine:
    replica = 0
    replicas = 1
    replica_group: ProcessGroup | None = None
    ordered: OrderedGradients | None = None

    def __init__(self, scorer: Scorer, setup: Setup, config: dict[str, Any]) -> None:
        self.scorer = scorer
        self._world = setup.world
        self._partitioned = config["zero_optimization"]["stage"] == 3
        self._parameters: dict[str, Any] = dict(scorer.model.named_parameters())
        self._shapes = {name: tuple(parameter.shape) for name, parameter in self._parameters.items()}
        self._trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}

        _join(setup)
        move_buffers(scorer, setup.world.device)
        if self._partitioned:
            config = config | {"zero_optimization": _prefetching(scorer) | config["zero_optimization"]}
            self._partition(setup, config)
        else:
            for parameter in scorer.parameters():
                materialise(parameter, setup.world.device, setup.dtype)
        self._lr = 0.0
        hook = _UpdateHook(list(self._trained.values()), self._update)
        self._engine, self._zero, _, _ = deepspeed.initialize(
            model=scorer, optimizer=hook, config=config, dist_init_required=False
        )
        self._places = {name: self._place(name) for name in self._trained}
        self._optimizer = ShardedOptimizer(self, self._weights(), setup)

    def _partition(self, setup: Setup, config: dict[str, Any]) -> None:
        """Turn the meta model into ZeRO-3 partitions one parameter at a time, so that it is never whole."""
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
        if not self._partitioned:
            return [whole(name, parameter) for name, parameter in frozen.items()]
        shards = []
        for name, parameter in frozen.items():
            offset, count = self._range_of_partition(name, len(parameter.ds_tensor))
            shards.append(Shard(name, WEIGHT, self._shapes[name], offset, parameter.ds_tensor[:count]))
        return shards

    def shards(self) -> list[Shard]:
        return self._optimizer.with_state(self._weights())

    @torch.no_grad()
    def loaded(self, applied_steps: int) -> None:
        self._optimizer.set_steps(applied_steps)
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
        self._lr = lr
        norm = math.inf  # if fp16's overflow check ends the step before any norm is taken

        def must_skip(scaled_norm: torch.Tensor) -> bool:
            nonlocal norm
            norm = math.inf if is_invalid_grad_norm(scaled_norm) else float(scaled_norm) / loss_scale
            return not norm <= norm_limit or norm == math.inf

        # ZeRO has no hook between taking the norm and applying the step, other than this test of the norm.
        with swapped(sys.modules[type(self._zero).__module__], is_invalid_grad_norm=must_skip):
            self._engine.step()
        return norm

    def close(self) -> None:
        self._engine.destroy()

    def _masters(self) -> list[torch.Tensor]:
        """The flat fp32 partitions that the optimizer updates."""
        if self._partitioned:
            return self._zero.fp32_partitioned_groups_flat
        return self._zero.optimizer.param_groups[0]["params"]

    def _place(self, name: str) -> _Place:
        """Find a parameter in the masters. DeepSpeed's public getters return copies under offload."""
        parameter = self._trained[name]
        if self._partitioned:
            master, start, size = self._zero.grad_position[self._zero.get_param_id(parameter)]
            offset, count = self._range_of_partition(name, size)
            return _Place(master, slice(start, start + count), offset)
        if (mapping := parameter._hp_mapping) is None:  # no part of it lies on this rank
            return _Place(0, slice(0), 0)
        fragment = mapping.hp_fragment_address
        return _Place(0, slice(fragment.start, fragment.start + fragment.numel), mapping.lp_fragment_address.start)

    def _range_of_partition(self, name: str, size: int) -> tuple[int, int]:
        """Return this rank's offset and count. ZeRO-3's partitions are equal, and padded past the parameter's end."""
        total = math.prod(self._shapes[name])
        offset = min(total, self._world.rank * size)
        return offset, min(size, total - offset)

    def _weights(self) -> list[Shard]:
        masters = [master.detach() for master in self._masters()]
        return [
            Shard(name, WEIGHT, self._shapes[name], place.offset, masters[place.master][place.elements])
            for name, place in self._places.items()
        ]

    def _update(self, master: torch.Tensor) -> None:
        """Update the parameters that lie in one master. DeepSpeed has unscaled and clipped its gradient by now."""
        assert master.grad is not None
        number = [each is master for each in self._masters()].index(True)
        weights = [shard for shard in self._weights() if self._places[shard.name].master == number]
        gradients = [master.grad[self._places[shard.name].elements] for shard in weights]
        self._optimizer.update(weights, gradients, self._lr)


class _UpdateHook(torch.optim.Optimizer):
    """Stands where DeepSpeed expects an optimizer, and hands on each master that it is asked to update."""

    def __init__(self, parameters: list[nn.Parameter], update: Callable[[torch.Tensor], None]) -> None:
        super().__init__(parameters, {"lr": 0.0})
        self._update = update

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for master in self.param_groups[0]["params"]:
            self._update(master)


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
