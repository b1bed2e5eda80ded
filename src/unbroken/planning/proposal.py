"""The layout that `plan` proposes for a model, a length and a cluster, with its reasons."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

from unbroken.engines.memory_model import MemoryModel
from unbroken.training.auto_settings import GPUS_IN_A_NODE, Chooser, Settings

_GIB = 2**30
# Bytes a second from one GPU to those of its node, and through its own adapter to other nodes.
_LINK = 360e9
_NETWORK = 37.5e9
# More context parallelism is proposed only where it is modelled to be this much faster.
_WORTH_IT = 1.05


@dataclass(frozen=True)
class Proposal:
    context_parallel: int
    expert_parallel: int
    reasons: list[str]


class Traffic(NamedTuple):
    """The bytes that a rank sends in one micro-batch for the experts' weights and gradients, and for their tokens."""

    weights: float
    tokens: float


@dataclass(frozen=True)
class Candidate:
    """A layout, with what `auto` chooses for it."""

    chooser: Chooser
    settings: Settings

    @property
    def memory(self) -> MemoryModel:
        return self.chooser.memory_under(self.settings)

    @property
    def tokens(self) -> int:
        return self.chooser.workload.fullest(self.settings.micro_batch_tokens)

    @property
    def gib(self) -> float:
        return self.memory.total(self.tokens, self.settings.recomputed_blocks) / _GIB

    @property
    def fits(self) -> bool:
        return self.chooser.fits(self.settings)

    @property
    def traffic(self) -> Traffic:
        """Weights are gathered twice and their gradients reduced. Tokens go out and back in each pass."""
        memory = self.memory
        size = memory.size
        ranks = memory.expert_parallel
        held = (2 * memory.width * size.experts + 4 * size.experts_trained) / ranks
        passes = 2 * size.blocks + self.settings.recomputed_blocks
        routed = 2 * passes * self.tokens * size.widths.routed * memory.width
        return Traffic(held * (1 - ranks / memory.shards), routed * (1 - 1 / ranks))

    def seconds_for_a_token(self, computing: float) -> float:
        """Gathering runs beside the computing, but attention and the experts must wait for their tokens."""
        memory = self.memory
        size = memory.size
        recomputed = self.settings.recomputed_blocks
        computing *= 1 + recomputed / max(1, size.blocks) / 3
        adapters = max(1, GPUS_IN_A_NODE // memory.expert_parallel)  # a ring uses those of all its ranks in a node
        gathering = self.traffic.weights / (_LINK if memory.shards <= GPUS_IN_A_NODE else _NETWORK * adapters)
        heads = (2 * size.blocks + recomputed) * size.widths.attention * memory.width
        waiting = heads * (1 - 1 / memory.context_parallel) / _rate(memory.context_parallel)
        waiting += self.traffic.tokens / self.tokens / _rate(memory.expert_parallel)
        return max(computing, gathering / self.tokens) + waiting


def _rate(neighbours: int) -> float:
    return _LINK if neighbours <= GPUS_IN_A_NODE else _NETWORK


@dataclass(frozen=True)
class Options:
    """What there is to choose from.

    Attributes:
        contexts: The context parallelism that the model and the cluster allow, ascending from 1.
        experts: Likewise the expert parallelism.
        chooser: Makes the chooser for one of each.
        computing: The seconds that one GPU takes for a token.
        unsplittable: Why the model's tokens cannot be divided, or None.
    """

    gpus: int
    batch_size: int
    contexts: list[int]
    experts: list[int]
    chooser: Callable[[int, int], Chooser]
    computing: float
    unsplittable: str | None

    def candidate(self, context: int, experts: int) -> Candidate:
        chooser = self.chooser(context, experts)
        return Candidate(chooser, chooser.choose())

    def best_with(self, context: int) -> Candidate:
        """Return the fastest division of the experts that fits, or else the smallest."""
        candidates = [self.candidate(context, experts) for experts in self.experts]
        if fitting := [each for each in candidates if each.fits]:
            return min(fitting, key=lambda each: (each.settings.offloads, each.seconds_for_a_token(self.computing)))
        return min(candidates, key=lambda each: each.gib)


def propose(options: Options) -> Proposal:
    """Of the layouts that fit without offload and leave no GPU idle, take the least divided that is about as fast."""
    best = {context: options.best_with(context) for context in options.contexts}

    def drawbacks(context: int) -> tuple[bool, bool, int]:
        idle = max(0, options.gpus - context * options.batch_size)
        return not best[context].fits, best[context].settings.offloads, idle

    least = min(map(drawbacks, best))
    seconds = {each: best[each].seconds_for_a_token(options.computing) for each in best if drawbacks(each) == least}
    context = min(each for each in seconds if seconds[each] <= _WORTH_IT * min(seconds.values()))
    if not best[context].fits:
        context = min(best, key=lambda each: round(best[each].gib))
    reasons = [_why_that_context(options, best, context)]
    if len(options.experts) > 1:
        reasons.append(_why_those_experts(options, best[context], options.candidate(context, 1)))
    return Proposal(context, best[context].memory.expert_parallel, reasons)


def _why_that_context(options: Options, best: dict[int, Candidate], context: int) -> str:
    chosen = best[context]
    if not chosen.fits:
        least = f"No layout fits these GPUs: the least is {chosen.gib:,.1f} GiB on each."
        if options.unsplittable:
            return f"{least} Its tokens cannot be divided, because {options.unsplittable}."
        return least
    if context == 1:
        return f"The longest example, of {chosen.chooser.workload.longest:,} tokens, fits one GPU."
    fewer = max(each for each in best if each < context)
    other = best[fewer]
    if not other.fits:
        return f"With context_parallel={fewer}, each GPU would need {other.gib:,.1f} GiB."
    if other.settings.offloads and not chosen.settings.offloads:
        return f"With context_parallel={fewer}, activations would have to go to host memory."
    if options.gpus > fewer * options.batch_size:
        return f"With context_parallel={fewer}, a batch of {options.batch_size} would leave GPUs idle."
    recomputed = [each.settings.recomputed_blocks for each in (other, chosen)]
    return f"With context_parallel={fewer}, {recomputed[0]} blocks would be recomputed rather than {recomputed[1]}."


def _why_those_experts(options: Options, chosen: Candidate, plain: Candidate) -> str:
    if chosen.memory.expert_parallel == 1:
        return "Gathering the experts is modelled to cost less than sending the tokens to them."
    if not plain.fits:
        return f"Without expert parallelism, each GPU would need {plain.gib:,.1f} GiB."
    ratio = plain.seconds_for_a_token(options.computing) / chosen.seconds_for_a_token(options.computing)
    sent = [sum(each.traffic) / each.tokens / 1e6 for each in (chosen, plain)]
    return (
        f"For the experts, a GPU then sends {sent[0]:,.1f} MB for each token rather than {sent[1]:,.1f}, "
        f"and is modelled to be {ratio:.2f} times as fast."
    )
