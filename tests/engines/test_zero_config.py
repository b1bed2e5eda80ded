import json

import pytest
import torch

from unbroken import UserError
from unbroken.config.schema import EngineConfig, OptimizerConfig
from unbroken.engines import engine_kind
from unbroken.engines.zero_config import zero_config


def completed(tmp_path, document):
    (tmp_path / "ds.json").write_text(json.dumps(document))
    return zero_config(str(tmp_path / "ds.json"), OptimizerConfig(), torch.float32, 16)


def test_a_file_written_for_the_transformers_trainer_trains(shop):
    document = {
        "fp16": {"enabled": "auto", "loss_scale": 0, "hysteresis": 2},
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto", "eps": 1e-8, "weight_decay": "auto"}},
        "zero_optimization": {
            "stage": 3,
            "offload_optimizer": {"device": "none", "pin_memory": True},
            "sub_group_size": 5e3,
            "reduce_bucket_size": "auto",
            "stage3_param_persistence_threshold": 0,
            "stage3_gather_16bit_weights_on_model_save": True,
        },
        "gradient_accumulation_steps": "auto",
        "gradient_clipping": 1.0,
        "train_batch_size": "auto",
        "steps_per_print": 2000,
    }
    zero = completed(shop.folder, document)["zero_optimization"]
    assert zero == {"stage": 3, "sub_group_size": 5000, "stage3_param_persistence_threshold": 0}
    run = shop.run().train("zero3", 2, {"engine.config": shop.folder / "ds.json"}, stop_at=3)
    run.train("zero3", 3, {"engine.config": shop.folder / "ds.json"})
    assert run.curve("loss") == pytest.approx(shop.run("clean").train().curve("loss"), rel=1e-4)


@pytest.mark.parametrize(
    ("document", "message"),
    [
        ({"gradient_clipping": 0.5}, r"gradient_clipping: 0.5 contradicts 1.0 \(optimizer.max_grad_norm\)"),
        ({"bf16": {"enabled": True}}, "bf16.enabled: .*train.precision"),
        ({"optimizer": {"type": "Lamb"}}, "optimizer.type"),
        ({"scheduler": {"type": "WarmupLR"}}, "scheduler.type: this is set by optimizer.schedule"),
        ({"gradient_accumulation_steps": 4}, "gradient_accumulation_steps: this is set by train.batch_size"),
        ({"zero_optimization": {"stage": 0}}, "zero_optimization.stage: 0 is not supported"),
        ({"zero_optimization": {}}, "zero_optimization.stage: required"),
        ({"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}, "offload_param.device: 'nvme'"),
        ({"zero_optimization": {"stage": 2, "offload_param": {"device": "cpu"}}}, "only stage 3"),
        ({"zero_optimization": {"stage": 3, "zero_quantized_weights": True}}, "zero_quantized_weights: not supported"),
    ],
)
def test_what_contradicts_the_run_or_is_unsupported_is_refused_by_name(tmp_path, document, message):
    with pytest.raises(UserError, match=message):
        completed(tmp_path, {"zero_optimization": {"stage": 2}} | document)


@pytest.mark.parametrize(
    ("stage", "offloaded", "kind"),
    [
        (1, ["offload_optimizer"], "zero1"),
        (2, ["offload_optimizer"], "zero2_offload"),
        (3, ["offload_optimizer"], "zero3"),
        (3, ["offload_param"], "zero3"),
        (3, ["offload_optimizer", "offload_param"], "zero3_offload"),
    ],
)
def test_the_memory_model_never_assumes_more_offload_than_the_file_has(tmp_path, stage, offloaded, kind):
    zero = {"stage": stage} | {name: {"device": "cpu"} for name in offloaded}
    (tmp_path / "ds.json").write_text(json.dumps({"zero_optimization": zero}))
    engine = EngineConfig(name="deepspeed", config=str(tmp_path / "ds.json"))
    assert engine_kind(engine, OptimizerConfig(), torch.float32, 16) == kind


def test_an_unknown_preset_lists_the_known_ones():
    with pytest.raises(UserError, match="zero1, zero2, zero2_offload, zero3, zero3_offload"):
        zero_config("zero4", OptimizerConfig(), torch.float32, 16)
