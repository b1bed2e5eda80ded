"""The config's sections. docs/config.md describes them for users."""

from re import Pattern
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from unbroken.config.data import DataConfig
from unbroken.config.objectives import CausalConfig, ObjectiveConfig
from unbroken.config.section import Beta, Count, Fraction, Name, Names, Natural, NonNegative, Positive, Section
from unbroken.errors import without_secrets


class LoraConfig(Section):
    """Any other key is a field of peft's `LoraConfig`, and is checked when the adapter is built."""

    model_config = ConfigDict(extra="allow")

    r: Count = 16
    alpha: Positive = 16
    dropout: Beta = 0.0
    target_modules: Names = "all-linear"
    modules_to_save: list[Name] = []


class ModelConfig(Section):
    path: Name
    revision: Name | None = None
    init: Literal["pretrained", "scratch"] = "pretrained"
    overrides: dict[str, Any] = {}
    tokenizer: Name | None = None
    chat_template: Name | None = None
    trust_remote_code: bool = False
    fast_path: bool = True
    weights: Name | None = None
    allow_mismatch: bool = False
    lora: LoraConfig | None = None
    adapter: Name | None = None
    freeze_embeddings: bool = False
    freeze_layers: Natural = 0
    trainable: list[Pattern[str]] = []

    @model_validator(mode="after")
    def _one_adapter(self) -> Self:
        if self.lora and self.adapter:
            raise ValueError("lora and adapter are both set, but an adapter brings its own settings; set lora to null")
        return self


class TrainConfig(Section):
    batch_size: Count | None = None
    batch_tokens: Count | None = None
    micro_batch_tokens: Count | Literal["auto"] = "auto"
    max_steps: Count | None = None
    epochs: Positive = 1
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    activation_checkpointing: bool | Literal["auto", "selective"] = "auto"
    compile: bool = False

    @model_validator(mode="after")
    def _one_batch_size(self) -> Self:
        if self.batch_size and self.batch_tokens:
            raise ValueError("batch_size and batch_tokens are both set; set one of them to null")
        return self


class OptimizerConfig(Section):
    lr: NonNegative = 1e-4
    betas: tuple[Beta, Beta] = (0.9, 0.999)
    eps: Positive = 1e-8
    weight_decay: NonNegative = 0.0
    max_grad_norm: NonNegative | None = 1.0
    schedule: Literal["constant", "linear", "cosine", "wsd"] = "cosine"
    warmup_steps: Natural = 0
    warmup_ratio: Fraction = 0.0
    decay_ratio: Fraction = 0.1
    min_lr_ratio: Fraction = 0.0

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio are both set; set one of them to 0")
        return self


class EngineConfig(Section):
    """Each engine ignores the other's key, so that `engine.name=...` alone moves a run between them."""

    name: Literal["fsdp", "deepspeed", "ddp"] = "fsdp"
    shard_size: Count | None = None
    config: Name | None = None


class CheckpointConfig(Section):
    every_steps: Count | None = None
    every_minutes: Positive | None = 15
    keep: Count = 3
    keep_every_steps: Count | None = None
    keep_every_epoch: bool = False
    keep_best: Name | None = None
    retries: Natural = 5
    retry_seconds: Positive = 2
    timeout_minutes: Annotated[float, Field(gt=0, le=10**5)] = 60


class ResilienceConfig(Section):
    max_restarts: Natural = 3
    hang_seconds: Positive | None = 300
    time_limit_minutes: Positive | None = None
    cloud: Literal["aws", "gcp", "azure"] | None = None
    cloud_address: Annotated[str, Field(pattern="^https?://")] | None = None
    spike_factor: Annotated[float, Field(gt=1)] | None = None
    max_bad_steps: Count = 5
    max_rollbacks: Natural = 1


class EvalConfig(Section):
    every_steps: Count | None = None
    every_epoch: bool = True


class TrackingConfig(Section):
    peak_tflops: Positive | None = None
    profile_steps: tuple[Count, Count] | None = None

    @field_validator("profile_steps")
    @classmethod
    def _ascending(cls, window: tuple[int, int] | None) -> tuple[int, int] | None:
        if window and window[1] < window[0]:
            raise ValueError("it is [first step, last step], so its second number cannot be the smaller")
        return window


class Config(Section):
    run_dir: Name
    seed: int = 0
    model: ModelConfig
    objective: ObjectiveConfig = CausalConfig()
    data: DataConfig
    train: TrainConfig = TrainConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    engine: EngineConfig = EngineConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()
    eval: EvalConfig = EvalConfig()
    resilience: ResilienceConfig = ResilienceConfig()
    tracking: TrackingConfig = TrackingConfig()

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if (self.train.batch_tokens or 0) % self.data.max_length:
            raise ValueError(f"train.batch_tokens must be a multiple of data.max_length ({self.data.max_length})")
        if self.checkpoint.keep_best and not self.data.evaluates:
            raise ValueError("checkpoint.keep_best needs data.eval or data.holdout")
        return self

    @property
    def batch_size(self) -> int:
        """Examples per optimizer step, over all ranks."""
        if self.train.batch_tokens:
            return self.train.batch_tokens // self.data.max_length
        return self.train.batch_size or 16

    def public(self) -> dict[str, Any]:
        """The settings as they may be saved or shown."""
        return without_secrets(self.model_dump(mode="json"))

    def with_revision(self, revision: str | None) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update={"revision": revision})})
