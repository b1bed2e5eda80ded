"""FSDP2: each parameter is cut along its first dimension, within groups of ranks that replicate each other."""

import math
from functools import cache, partial
from itertools import pairwise
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

from unbroken.engines.optimizer import ShardedOptimizer
from unbroken.engines.ordered import OrderedGradients
from unbroken.engines.protocol import Setup
from unbroken.models.build.meta_model import blocks, materialise
from unbroken.models.parallel.expert_parallel import ExpertShard, divided_layers
from unbroken.models.parallel.mesh import Mesh
from unbroken.models.scorer import Scorer, Scores
from unbroken.shards import WEIGHT, Shard
from unbroken.torch_internals import registered_parameter

# The share of padding that a parameter may have before it is cut as a flat vector instead.
_MOST_PADDING = 1 / 8


class Sharded:
    """A scorer under FSDP2.

    Each block is one FSDP2 group. The root holds the rest, so a tied head stays with its embedding. Experts
    that are divided among the ranks are a group of their own, over the ranks that have the same ones.
    Frozen parameters that are replicated belong to no group, and stay plain tensors.
    """

    _keeps_weights = False

    def __init__(self, scorer: Scorer, setup: Setup) -> None:
        world = setup.world
        self.scorer = scorer
        scorer.borrows_weights = True
        self._world = world
        self._mesh = setup.mesh
        self.replicas = self._mesh.replicate
        self.replica = self._mesh.replicate_rank
        mesh = self._mesh.device_mesh(world.device.type)
        self._shard_group = mesh.get_group("shard")
        self.replica_group = mesh.get_group("replicate") if self.replicas > 1 else None

        for parameter in scorer.parameters():
            if not parameter.requires_grad and parameter.is_floating_point():  # needs no master copy
                parameter.data = parameter.data.to(setup.dtype)
        self._shapes = {name: tuple(parameter.shape) for name, parameter in scorer.model.named_parameters()}
        divided = divided_layers(scorer.model)
        self._slabs: dict[str, ExpertShard] = {
            f"{path}.{name}": expert_shard
            for path, layer in divided.items()
            for name, expert_shard in layer.division.expert_shards.items()
        }
        self._shapes |= {name: expert_shard.shape for name, expert_shard in self._slabs.items()}
        replicated = {p for p in scorer.parameters() if setup.replicates_frozen and not p.requires_grad}
        for parameter in replicated:  # `to_empty` would untie those that are still on the meta device
            materialise(parameter, world.device)
        _flatten_short_parameters(scorer, self._mesh, replicated)
        buffers = {name: buffer.to(world.device) for name, buffer in scorer.named_buffers(remove_duplicate=False)}
        policy = MixedPrecisionPolicy(setup.dtype, reduce_dtype=torch.float32, cast_forward_inputs=False)
        experts_mesh = self._mesh.experts_device_mesh(world.device.type) if divided else None
        for layer in divided.values():
            fully_shard(layer, mesh=experts_mesh, mp_policy=policy, ignored_params=replicated)
        for module in (*blocks(scorer.model), scorer):
            fully_shard(module, mesh=mesh, mp_policy=policy, ignored_params=replicated)
        if divided:
            _prefetch_ahead(list(blocks(scorer.model)))
        scorer.to_empty(device=world.device)
        for name, buffer in buffers.items():  # to_empty wipes them too
            owner, _, attribute = name.rpartition(".")
            setattr(scorer.get_submodule(owner), attribute, buffer)
        # Kept from here, because during a forward the modules hold the gathered parameters instead.
        self._parameters: dict[str, nn.Parameter] = dict(scorer.model.named_parameters())

    def __call__(self, *args: Any, **kwargs: Any) -> Scores:
        scores = self.scorer(*args, **kwargs)
        # The root stays gathered for a backward that will not come.
        if not torch.is_grad_enabled() and not self._keeps_weights:
            self._root.reshard()
        return scores

    def frozen_shards(self) -> list[Shard]:
        return [self._shard(name, p) for name, p in self._parameters.items() if not p.requires_grad]

    @property
    def _root(self) -> FSDPModule:
        assert isinstance(self.scorer, FSDPModule)
        return self.scorer

    def _shard(self, name: str, parameter: nn.Parameter) -> Shard:
        expert_shard = self._slabs.get(name)
        offset = expert_shard.offset if expert_shard else 0
        if not isinstance(parameter, DTensor):
            return Shard(name, WEIGHT, self._shapes[name], offset, parameter.data.view(-1))
        shape = tuple(parameter.shape)
        ranks = self._mesh.shard
        rank = self._mesh.shard_rank
        if expert_shard:  # divided experts are cut only among the ranks that have the same ones
            ranks //= self._mesh.expert
            rank //= self._mesh.expert
        rows_per_rank = math.ceil(shape[0] / ranks)
        first_row = min(shape[0], rank * rows_per_rank)
        offset += first_row * math.prod(shape[1:])
        return Shard(name, WEIGHT, self._shapes[name], offset, _local(parameter).view(-1))


class FsdpEngine(Sharded):
    def __init__(self, scorer: Scorer, setup: Setup) -> None:
        super().__init__(scorer, setup)
        self._trained = {name: parameter for name, parameter in self._parameters.items() if parameter.requires_grad}
        self._optimizer = ShardedOptimizer(self, self._weights(), setup, self._shard_group)
        self._keeps_weights = setup.config.keep_gathered in (True, "weights")
        self._keeps_gradients = setup.config.keep_gathered is True
        if self._keeps_weights:
            self._root.set_reshard_after_forward(False)
        self.ordered = self._order_gradients(setup) if setup.same_bits else None

    def shards(self) -> list[Shard]:
        return self._optimizer.with_state(self._weights())

    def loaded(self, applied_steps: int) -> None:
        self._optimizer.set_steps(applied_steps)
        self._drop_gathered_weights()

    def begin(self, last: bool) -> None:
        if self._keeps_weights:
            self._root.set_reshard_after_backward(last)
        # Unless a rank has room for whole gradients, every micro-batch is reduced within its group. The all-reduce
        # between the groups waits for the last either way.
        if self._keeps_gradients:
            self._root.set_requires_gradient_sync(last)
        elif self.replicas > 1:
            self._root.set_requires_all_reduce(last)

    def backward(self, loss: torch.Tensor, loss_scale: float) -> None:
        (loss * (loss_scale * self._world.size)).backward()  # FSDP averages over the ranks

    def step(self, lr: float, loss_scale: float, norm_limit: float) -> float:
        self._drop_gathered_weights()
        if self.ordered:
            return self._optimizer.step_in_order(self._weights(), self.ordered, lr, loss_scale, norm_limit)
        gradients = [None if p.grad is None else _local(p.grad) for p in self._trained.values()]
        for name, gradient in zip(self._trained, gradients, strict=True):
            if name in self._slabs and gradient is not None:  # averaged over fewer ranks than `backward` made up for
                gradient /= self._mesh.expert
        norm = self._optimizer.step(
            self._weights(),
            gradients,
            lr,
            loss_scale,
            norm_limit,
            lambda total: dist.all_reduce(total, group=self._shard_group),
        )
        for parameter in self._trained.values():
            parameter.grad = None
        return norm

    def close(self) -> None:
        """Do nothing, since nothing outlives this engine."""

    def _order_gradients(self, setup: Setup) -> OrderedGradients:
        sizes = {
            name: math.ceil(len(p) / self._mesh.shard) * math.prod(p.shape[1:]) for name, p in self._trained.items()
        }
        ordered = OrderedGradients(self, self._weights(), sizes, setup)
        names = {parameter: name for name, parameter in self._trained.items()}
        for group in (*blocks(self.scorer.model), self.scorer):
            places = {}
            for module in group.modules():
                for attribute, parameter in module.named_parameters(recurse=False):
                    if parameter in names:
                        places[names.pop(parameter)] = (module, attribute)
            # FSDP2's own hook comes first, and puts the gathered parameters into the modules.
            group.register_forward_pre_hook(partial(_watch_gathered, ordered, places))
        return ordered

    def _drop_gathered_weights(self) -> None:
        """Make the next forward gather again. FSDP2 would use a copy that it still holds, however stale."""
        if self._keeps_weights:
            for module in self.scorer.modules():
                if isinstance(module, FSDPModule):
                    module.reshard()

    def _weights(self) -> list[Shard]:
        return [self._shard(name, parameter) for name, parameter in self._trained.items()]


def _watch_gathered(ordered: OrderedGradients, places: dict[str, tuple[nn.Module, str]], *_: object) -> None:
    for name, (module, attribute) in places.items():
        ordered.watch(name, registered_parameter(module, attribute))


@torch.no_grad()
def _local(tensor: torch.Tensor) -> torch.Tensor:
    assert isinstance(tensor, DTensor)
    return tensor.to_local().detach()


def _prefetch_ahead(layers: list[Any]) -> None:
    """Have each block start gathering the next. FSDP2 leaves that to a host that runs ahead, but ours waits."""
    for block, following in pairwise(layers):
        block.set_modules_to_forward_prefetch([following, *divided_layers(following).values()])


def _flatten_short_parameters(model: nn.Module, mesh: Mesh, replicated: set[nn.Parameter]) -> None:
    """Flatten each parameter that has too few rows for the ranks. Its module still sees it in its own shape.

    FSDP2 pads the first dimension to a multiple of the ranks. With 8 fused experts on 64 ranks, it would allocate a
    whole expert on every rank and gather 64 of them.
    """
    flat: dict[nn.Parameter, nn.Parameter] = {}
    divided = set(divided_layers(model).values())
    for module in model.modules():
        shard_size = mesh.shard // mesh.expert if module in divided else mesh.shard
        shapes = []
        for name, parameter in list(module.named_parameters(recurse=False)):
            is_short = parameter.ndim > 1 and -len(parameter) % shard_size > _MOST_PADDING * len(parameter)
            if is_short and parameter not in replicated:
                flattened = nn.Parameter(parameter.detach().flatten(), parameter.requires_grad)
                setattr(module, name, flat.setdefault(parameter, flattened))
                shapes.append((name, tuple(parameter.shape)))
        if shapes:
            module.__class__ = _with_views(type(module), tuple(shapes))  # type: ignore[arg-type]


@cache  # modules that are alike must stay of one class, or each block would be compiled anew
def _with_views(original: type, shapes: tuple[tuple[str, tuple[int, ...]], ...]) -> type:
    return type(original.__name__, (original,), {name: _view(name, shape) for name, shape in shapes})


def _view(name: str, shape: tuple[int, ...]) -> property:
    """Give the gathered parameter its own shape. Between forwards, FSDP2 must find its own flat shard here."""

    def get(module: Any) -> torch.Tensor:
        parameter = registered_parameter(module, name)
        if isinstance(parameter, DTensor):
            return parameter
        return parameter.view(shape)

    return property(get)
