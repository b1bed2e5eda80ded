"""No rank holds the whole model: counted in live tensor bytes, which unlike resident memory are exact."""

import weakref
from functools import partial

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import tiny
from unbroken.checkpoint.read import Checkpoint
from unbroken.checkpoint.saver import Saver
from unbroken.exporting import publish
from unbroken.training.placement import Placement


class PeakBytes(TorchDispatchMode):
    """The most bytes, at any one time, in host tensors that were first seen while this mode was on."""

    def __init__(self):
        super().__init__()
        self.live, self.peak = weakref.WeakKeyDictionary(), 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        given = {t.untyped_storage() for t in tree_leaves(arguments) if type(t) in (torch.Tensor, torch.nn.Parameter)}
        result = function(*arguments, **(options or {}))
        for tensor in tree_leaves(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu and tensor.untyped_storage() not in given:
                self.see(tensor)
        return result

    def see(self, tensor):
        self.live[tensor.untyped_storage()] = True
        self.peak = max(self.peak, sum(storage.nbytes() for storage in self.live))
        return tensor


def _measure(folder, world):
    def watch(owner, name):
        original = getattr(owner, name)

        def watched(*arguments, **options):
            read = Checkpoint.read
            with PeakBytes() as mode:
                Checkpoint.read = lambda *given: mode.see(read(*given))  # numpy allocates these
                result = original(*arguments, **options)
            Checkpoint.read = read
            (folder / f"{name}-{world.size}-{world.rank}").write_text(str(mode.peak))
            return result

        setattr(owner, name, watched)

    for owner, name in ((Placement, "policy"), (Placement, "restore"), (Saver, "save"), (publish, "export")):
        watch(owner, name)


@pytest.mark.parametrize(("engine", "init"), [("fsdp", "pretrained"), ("fsdp", "scratch"), ("zero3", "pretrained")])
@pytest.mark.slow
def test_memory_falls_with_ranks_and_loading_saving_and_exporting_add_only_a_block(shop, engine, init):
    folder = tiny.save_model("llama", shop.folder / "deep", num_hidden_layers=12, intermediate_size=512)
    model_bytes = (folder / "model.safetensors").stat().st_size
    (shop.folder / "ds.json").write_text('{"zero_optimization": {"stage": 3, "reduce_bucket_size": 10000}}')
    settings = {"model.path": folder, "model.init": init, "train.max_steps": 2, "train.batch_size": 2}
    run, changes, measure = (
        shop.run(settings=settings),
        {"engine.config": shop.folder / "ds.json"},
        partial(_measure, shop.folder),
    )
    run.train(engine, 2, changes, stop_at=1, patch=measure).train(engine, 4, changes, patch=measure)

    def peak(pattern):
        return max(int(file.read_text()) for file in shop.folder.glob(pattern))

    assert model_bytes < peak("policy-2-*")  # half of the weights and of both moments: the count is not blind
    assert peak("policy-4-*") < 0.55 * peak("policy-2-*")
    assert 0 < peak("restore-*") < model_bytes / 10
    assert peak("save-*") < model_bytes / 10
    assert 0 < peak("export-*") < model_bytes / 5
