"""Seeded combinations of features, in which every pair of choices that can work occurs."""

import random
from itertools import combinations, product
from typing import NamedTuple

from tests.support import families, scaled, tiny
from tests.support.runs import ENGINES

_LORA = {"model.lora.r": 3, "model.lora.alpha": 6}
_LEAN = {"train.activation_checkpointing": True, "train.tile_tokens": 7, "train.offload_activations": True}
_PAIRED = dict.fromkeys(["dpo", "orpo", "simpo", "reward"], tiny.pair_rows)
_ROWS = {"causal": tiny.completion_rows, "mlm": tiny.text_rows, "kto": tiny.vote_rows} | _PAIRED
_ROWS |= {"distill": tiny.completion_rows, "classify": tiny.labelled_rows}
# Each kind of model as a decoder, and as an encoder if there is one.
_FAMILIES = {
    "dense": ("llama", "bert"),
    "sliding": ("gemma3", "modernbert"),
    "hybrid": ("qwen3_5", None),
    "mixture": ("qwen3_moe", None),
}
# How a base is published, and the sizes that its format needs.
_QUANTIZED = {
    "fp8": (scaled.own_short_block, {}),
    "mxfp4": (scaled.compressed_mxfp4, {"hidden_size": 64, "intermediate_size": 96, "moe_intermediate_size": 32}),
}

# Each feature's choices, and the settings that they stand for.
FEATURES = {
    "objective": {name: {"objective.name": name} for name in _ROWS},
    "family": {name: {} for name in _FAMILIES},
    "engine": {name: ENGINES[name] for name in ("fsdp", "ddp", "zero2", "zero3")},
    "ranks": {1: {}, 2: {}, 3: {}},
    "layout": {
        "data": {},
        "tiled": _LEAN,
        "context": {"engine.context_parallel": 2},
        "expert": {"engine.expert_parallel": 2},
    },
    "tuning": {"full": {}, "lora": _LORA, "qlora": _LORA | {"model.quantize": "nf4"}},
    "optimizer": {
        "adamw": {},
        "muon": {"optimizer.name": "muon"},
        "sgd": {"optimizer.name": "torch.optim:SGD", "optimizer.options": {"momentum": 0.9}, "optimizer.lr": 0.1},
    },
    "execution": {"eager": {"train.compile": False}, "compiled": {"train.compile": True}},
    "recovery": {
        "saves": {"checkpoint.snapshot_every_steps": None},
        "snapshots": {"checkpoint.snapshot_every_steps": 1},
    },
    "base": {name: {} for name in ("floats", *_QUANTIZED)},
    "mode": {"default": {}, "deterministic": {"train.deterministic": True}},
    "launcher": {"train": {}, "node": {}},
}
# What a start refuses, and its reason.
REFUSALS = [
    ({"objective": "mlm", "family": "hybrid"}, "as a masked language model"),
    ({"objective": "mlm", "family": "mixture"}, "as a masked language model"),
    ({"layout": "context", "family": "hybrid"}, "layers need whole sequences"),
    ({"layout": "expert", "engine": "fsdp", "family": "dense"}, "the model has no stacked experts"),
    ({"layout": "expert", "engine": "fsdp", "family": "sliding"}, "the model has no stacked experts"),
    ({"layout": "expert", "engine": "fsdp", "family": "hybrid"}, "the model has no stacked experts"),
]


class Combination(NamedTuple):
    objective: str = "causal"
    family: str = "dense"
    engine: str = "fsdp"
    ranks: int = 1
    layout: str = "data"
    tuning: str = "full"
    optimizer: str = "adamw"
    execution: str = "eager"
    recovery: str = "saves"
    base: str = "floats"
    mode: str = "default"
    launcher: str = "train"

    def __str__(self):
        return "-".join(map(str, self))

    def pairs(self):
        return set(combinations(self._asdict().items(), 2))

    def works(self):
        """Whether it starts, and with its layout and mode. A run that cannot have one goes on without it."""
        if any(choices.items() <= self._asdict().items() for choices, _ in REFUSALS):
            return False
        if self.layout == "expert" and self.engine != "fsdp":
            return False
        if self.objective == "mlm" and self.base != "floats":  # those formats are for decoders
            return False
        divides_a_micro_batch = self.layout in ("context", "expert")
        if self.mode == "deterministic" and (divides_a_micro_batch or self.engine.startswith("zero")):
            return False
        return self.ranks > 1 or not divides_a_micro_batch

    def is_an_encoder(self):
        return self.objective in ("mlm", "classify") and self.base == "floats" and _FAMILIES[self.family][1] is not None

    def keeps_the_bits(self):
        """Whether it does so on another layout, where it is not compiled."""
        return self.mode == "deterministic" and self.execution == "eager"

    def in_one_process(self):
        layout = self.layout if self.mode == "deterministic" else "data"  # tiles change the rounding
        return self._replace(engine="fsdp", ranks=1, layout=layout, execution="eager", recovery="saves")

    def on_another_layout(self, rng):
        """The same run, eager and under `unbroken train`, with another engine, number of ranks and layout."""
        layouts = [layout for layout in FEATURES["layout"] if layout != self.layout]
        if self.mode == "deterministic":
            layouts = [self.layout]
        others = [
            self._replace(engine=engine, ranks=ranks, layout=layout, execution="eager", launcher="train")
            for engine, ranks, layout in product(FEATURES["engine"], FEATURES["ranks"], layouts)
            if engine != self.engine and ranks != self.ranks
        ]
        return rng.choice([other for other in others if other.works()])

    def settings(self, shop):
        """Write the model and the data into the shop's folder, and return the changes to its config."""
        rows = _ROWS[self.objective]
        settings = {
            "model.path": str(self._model(shop.folder / "model")),
            "data.train": shop.data("train", rows(23)),
            "data.eval": shop.data("eval", rows(5, seed=1)),
            "eval.every_epoch": False,
            "train.micro_batch_tokens": 100,
        }
        for feature, choice in self._asdict().items():
            settings |= FEATURES[feature][choice]
        if self.objective == "distill":
            teacher = settings["objective.teacher"] = str(shop.folder / "teacher")
            if not (shop.folder / "teacher").exists():  # with no tokenizer, since some families add a token to theirs
                tiny.model("mixtral", 1, vocab_size=tiny.VOCABULARY + 5).save_pretrained(teacher)
        if self.layout == "expert" and self.ranks == 3:  # the nearest layout to 2 would divide no experts
            settings["engine.expert_parallel"] = 3
        return settings

    def _model(self, folder):
        if folder.exists():
            return folder
        decoder, encoder = _FAMILIES[self.family]
        if self.is_an_encoder():
            return tiny.save_model(encoder, folder)
        if self.base == "floats":
            return families.save(decoder, folder)
        layout, sizes = _QUANTIZED[self.base]
        published, _ = scaled.publish(decoder, layout, folder.with_name("quantized"), **sizes)
        return published.rename(folder)


def covering(seed):
    """Pick from random combinations until no pair is left. Compiling is slow, so its pairs are covered first."""
    rng = random.Random(seed)
    drawn = (Combination._make(rng.choice(list(choices)) for choices in FEATURES.values()) for _ in range(12000))
    pool = {each: each.pairs() for each in drawn if each.works()}
    left = set().union(*pool.values())
    chosen = []
    for execution in ("compiled", "eager"):
        candidates = {each: pairs for each, pairs in pool.items() if each.execution == execution}
        while wanted := {pair for pair in left if execution == "eager" or ("execution", execution) in pair}:
            gains = {each: (len(pairs & wanted), len(pairs & left)) for each, pairs in candidates.items()}
            chosen.append(max(gains, key=gains.get))
            left -= pool[chosen[-1]]
    return chosen
