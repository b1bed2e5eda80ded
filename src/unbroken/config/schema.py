"""The config's sections. docs/config.md describes them for users."""

from itertools import pairwise
from re import Pattern
from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, PrivateAttr, field_validator, model_validator

from unbroken.config.data import DataConfig
from unbroken.config.objectives import CausalConfig, ObjectiveConfig
from unbroken.config.section import (
    Beta,
    ByContent,
    Count,
    ForBits,
    Fraction,
    Free,
    Name,
    Names,
    Natural,
    NonNegative,
    Positive,
    Recorded,
    Refused,
    Section,
)
from unbroken.errors import without_secrets

# The sections that say where a run's metrics and its model go.


Repository = Annotated[str, Field(pattern=r"^(\w[\w.-]*/)?\w[\w.-]*$")]


class WandbConfig(Section):
    project: Free[Name] = "unbroken"
    """Setting any `tracking.wandb` key, or `wandb: {}`, turns W&B on."""
    entity: Free[Name | None] = None
    group: Free[Name | None] = None
    name: Free[Name | None] = None
    """Defaults to the name of `run_dir`."""
    tags: Free[list[Name]] = Field(default_factory=list)
    mode: Free[Literal["online", "offline"] | None] = None
    """Defaults to `WANDB_MODE`."""


class TrackioConfig(Section):
    project: Free[Name] = "unbroken"
    """Setting any `tracking.trackio` key, or `trackio: {}`, turns Trackio on."""
    group: Free[Name | None] = None
    name: Free[Name | None] = None
    """Defaults to the name of `run_dir` and the run's id. Runs with one name are one run."""
    space_id: Free[Name | None] = None
    """A Space to show the metrics in."""
    dataset_id: Free[Name | None] = None
    """A Hub dataset for that Space to keep them in."""
    bucket_id: Free[Name | None] = None
    """Or a Hub bucket, which newer versions of Trackio prefer."""

    @model_validator(mode="after")
    def _has_a_space(self) -> Self:
        if (self.dataset_id or self.bucket_id) and not self.space_id:
            raise ValueError("dataset_id and bucket_id hold a Space's metrics, so they need space_id")
        return self


class TrackingConfig(Section):
    wandb: WandbConfig | None = None
    trackio: TrackioConfig | None = None
    tensorboard: Free[bool] = False
    """Write the run's `tensorboard/`."""
    inspect_every_steps: Free[Count | None] = None
    """Show one example's targets beside the model's predictions."""
    peak_tflops: Free[Positive | None] = None
    """One device's peak, for `mfu`. The common GPUs' are known."""
    profile_steps: Free[tuple[Count, Count] | None] = None
    """The first and last step to profile on rank 0, into `profiles/`."""

    @field_validator("profile_steps")
    @classmethod
    def _ascending(cls, window: tuple[int, int] | None) -> tuple[int, int] | None:
        if window and window[1] < window[0]:
            raise ValueError("it is [first step, last step], so its second number cannot be the smaller")
        return window


class ExportConfig(Section):
    dtype: Free[Literal["fp32", "bf16", "fp16"] | None] = None
    """Defaults to the training precision."""
    checkpoint: Free[Literal["last", "best"]] = "last"
    """Or `best`, by `checkpoint.keep_best` or `eval.patience`."""
    merge: Free[bool] = False
    """Fold an adapter into its base."""
    push_to: Free[Repository | None] = None
    """A Hub repository to upload the export to."""
    private: Free[bool] = True
    """Make a new repository private, and refuse one that is public."""


class LibraryConfig(Section):
    root: Free[Name]
    """A folder or URL to file finished adapters under."""
    name: Free[Annotated[str, Field(pattern=r"^\w[\w.+-]*$")] | None] = None
    """Defaults to the values of `data.where`, such as a language."""
    start_from_latest: Free[bool] = True
    """Go on from the name's latest version, if it has one."""


# The other sections, and the whole config.


# Keys that hold text. A URL in one of them is content, and a run is rebuilt from it.
_TEXT_KEYS = (
    ".model.chat_template",
    ".model.overrides",
    ".model.trainable",
    ".optimizer.groups",
    ".eval.prompts",
    ".data.chat_template_kwargs",
)
_TEXT_KEYS_OF_A_SOURCE = (".where", ".columns")


class LoraConfig(Section):
    """The settings of a new adapter.

    Any other key is a field of peft's `LoraConfig`, and is checked when the adapter is built.
    """

    model_config = ConfigDict(extra="allow")

    r: Refused[Annotated[int, Field(gt=0, le=2**14)]] = 16
    """Setting any `model.lora` key, or `lora: {}`, turns LoRA on."""
    alpha: Refused[Positive] = 16
    dropout: Refused[Beta] = 0.0
    target_modules: Refused[Names] = "all-linear"
    """Or a list of names, or one regular expression."""
    modules_to_save: Refused[list[Name]] = []
    """Modules that train whole beside the adapter."""


class ModelConfig(Section):
    path: ByContent[Name]
    """A Hub id, a folder, another run's directory, or one of its checkpoints."""
    revision: ByContent[Name | None] = None
    """A Hub branch, tag or commit. The first start pins the commit."""
    init: Refused[Literal["pretrained", "scratch"]] = "pretrained"
    """Or `scratch`, for the architecture alone."""
    overrides: Refused[dict[str, Any]] = {}
    """Fields of the model's config, such as `num_hidden_layers`."""
    tokenizer: ByContent[Name | None] = None
    """A Hub id or folder. Defaults to the adapter's, then the model's."""
    chat_template: ByContent[Name | None] = None
    """A Jinja file, a template's text, or `chatml`."""
    eos_token: Refused[Name | None] = None
    """A token that ends replies and documents and stops generation. It is added if it is new."""
    special_tokens: Refused[list[Name]] = []
    """Texts that each become one token, such as a template's markers."""
    trust_remote_code: Free[bool] = False
    """Run code from the model's repository."""
    fast_path: ForBits[bool] = True
    """`false` forces the padded path."""
    weights: ByContent[Name | None] = None
    """Warm-start weights: safetensors, a folder of them, or a `.pt` state dict."""
    allow_mismatch: Refused[bool] = False
    """Load the weights that fit, and pass over the rest."""
    lora: LoraConfig | None = None
    adapter: ByContent[Name | None] = None
    """An adapter to keep training: a Hub id, a folder or a finished run."""
    quantize: Refused[Literal["nf4"] | None] = None
    """`nf4`, for [QLoRA](models.md#qlora)."""
    freeze_embeddings: Refused[bool] = False
    """Freeze every embedding table, and a head tied to one."""
    freeze_layers: Refused[Natural] = 0
    """Freeze the first N layers."""
    trainable: Refused[list[Pattern[str]]] = []
    """Train only the parameters that match these regular expressions."""

    @model_validator(mode="after")
    def _one_adapter(self) -> Self:
        if self.lora and self.adapter:
            raise ValueError("lora and adapter are both set, but an adapter brings its own settings; set lora to null")
        if self.quantize and not (self.lora or self.adapter):
            raise ValueError("quantize needs model.lora or model.adapter, because 4-bit weights cannot train")
        return self

    @property
    def reads_base_weights(self) -> bool:
        """A warm start that covers the model needs no weights beside the config."""
        return self.init == "pretrained" and (not self.weights or self.allow_mismatch)


class TrainConfig(Section):
    batch_size: Recorded[Annotated[int, Field(gt=0, le=2**20)] | None] = None
    """Examples in an optimizer step, over all ranks; 16 if neither this nor `batch_tokens` is set."""
    batch_tokens: Recorded[Annotated[int, Field(gt=0, le=2**28)] | None] = None
    """Instead of `batch_size`: a multiple of `data.max_length` for plain text, and for rows an average, settled at the
    first start."""
    micro_batch_tokens: ForBits[Count | Literal["auto"]] = "auto"
    """Tokens in one forward on one rank; one example always fits. `auto` is [the fastest that
    fits](engines.md#what-auto-chooses), up to 32,768."""
    max_steps: Recorded[Count | None] = None
    """Takes precedence over `epochs`."""
    epochs: Recorded[Annotated[float, Field(gt=0, le=10**6)]] = 1
    """May be fractional."""
    precision: Recorded[Literal["auto", "fp32", "bf16", "fp16"]] = "auto"
    """`fp32`, `bf16` or `fp16`. `auto` is bf16 on a GPU that has it, fp16 on an older one, and fp32 on a CPU."""
    activation_checkpointing: Free[bool | Literal["auto", "selective"]] = "auto"
    """`true`, `false`, or `selective`, which keeps products and attention. `auto` recomputes as many blocks as memory
    needs."""
    tile_tokens: ForBits[Count | Literal["auto"] | None] = "auto"
    """Run feed-forward layers on [tiles](layouts.md#long-sequences-on-few-gpus) of so many tokens; null for never."""
    offload_activations: Free[bool | Literal["auto"]] = "auto"
    """Keep the inputs of recomputed blocks in host memory."""
    compile: ForBits[bool | Literal["auto"]] = "auto"
    """`auto` [compiles](engines.md#kernels-and-compilation) on a GPU, except on the plain path or with `selective`."""
    deterministic: Recorded[bool | Literal["kernels"]] = False
    """`true` gives [the same bits on any number of ranks](same-bits.md). `kernels` only keeps a GPU from adding in a
    varying order, so that a resume on the same layout is bit-identical."""
    threads: ForBits[Annotated[int, Field(gt=0, le=1024)]] = 1
    """The threads of each rank, in a deterministic run on CPUs."""
    router_loss_over: Recorded[Literal["batch", "micro_batch"]] = "batch"
    """Or `micro_batch`, for an MoE's [balancing loss](models.md#experts)."""

    @model_validator(mode="after")
    def _one_batch_size(self) -> Self:
        if self.batch_size and self.batch_tokens:
            raise ValueError("batch_size and batch_tokens are both set; set one of them to null")
        if self.offload_activations is True and self.activation_checkpointing is False:
            raise ValueError("offload_activations moves what activation_checkpointing keeps; set that to true")
        if self.compile is True and self.activation_checkpointing == "selective":
            raise ValueError(
                "compile reuses the memory that selective activation_checkpointing keeps; set that to true"
            )
        return self


class GroupConfig(Section):
    match: Recorded[Pattern[str]]
    """A regular expression to search for in parameters' names."""
    lr_scale: Recorded[NonNegative] = 1.0
    """A multiple of the schedule's rate."""
    weight_decay: Recorded[NonNegative | None] = None
    """For all that the group matches, biases and norms too."""


class OptimizerConfig(Section):
    name: Refused[Name] = "adamw"
    """`adamw`, `muon`, or an elementwise torch [optimizer](optimizers.md) as `package.module:Class`."""
    options: Refused[dict[str, Any]] = {}
    """Further arguments of that class."""
    lr: Recorded[NonNegative | Literal["auto"]] = "auto"
    """The peak rate. `auto` goes by [the kind of run](optimizers.md#the-rate)."""
    betas: Recorded[tuple[Beta, Beta]] = (0.9, 0.999)
    eps: Recorded[Positive] = 1e-8
    momentum: Recorded[Beta] = 0.95
    """Muon's."""
    weight_decay: Recorded[NonNegative] = 0.0
    """Biases and norms do not decay."""
    groups: Recorded[list[GroupConfig]] = []
    max_grad_norm: Recorded[NonNegative | None] = 1.0
    """0 or null turns clipping off."""
    schedule: Recorded[Literal["constant", "linear", "cosine", "wsd"]] = "cosine"
    """`constant`, `linear`, `cosine`, or `wsd` (warm up, stay, then decay by cosine)."""
    warmup_steps: Recorded[Natural | None] = None
    """By default 5% of the steps under `lr: auto`, and otherwise none."""
    warmup_ratio: Recorded[Fraction | None] = None
    """Instead of `warmup_steps`: a share of all steps, rounded up."""
    decay_ratio: Recorded[Fraction] = 0.1
    """The share of all steps that `wsd` decays over."""
    decay_steps: Recorded[Count | None] = None
    """Takes precedence over `decay_ratio`."""
    min_lr_ratio: Recorded[Fraction] = 0.0
    """Where the decay ends, as a share of `lr`."""

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        if self.warmup_steps and self.warmup_ratio:
            raise ValueError("warmup_steps and warmup_ratio are both set; set one of them to 0")
        return self

    @property
    def peak_lr(self) -> float:
        """The rate of a config that has been settled."""
        assert self.lr != "auto"
        return self.lr

    @property
    def decays(self) -> bool:
        return bool(self.weight_decay) or any(group.weight_decay for group in self.groups)


class EngineConfig(Section):
    """How the model is placed on the ranks.

    Each engine ignores the other's keys, so that `engine.name=...` alone moves a run between them.
    """

    name: Free[Literal["fsdp", "deepspeed", "ddp"]] = "fsdp"
    """`fsdp`, `deepspeed` or `ddp`."""
    shard_size: Free[Count | Literal["auto"] | None] = "auto"
    """fsdp: shard within groups of this many ranks, and replicate across them; null for all the ranks."""
    keep_gathered: Free[bool | Literal["auto", "weights"]] = "auto"
    """fsdp: `weights` gathers them once a step, not twice a micro-batch. `true` also reduces gradients only once."""
    replicate_frozen: Free[bool | Literal["auto"]] = "auto"
    """fsdp: hold frozen weights, a reference's too, whole on each rank."""
    config: Free[Name | None] = None
    """deepspeed: a preset, or your own JSON file. Defaults to `zero3`."""
    context_parallel: Free[Count] = 1
    """The ranks that [share each micro-batch's tokens](layouts.md#context-parallelism)."""
    expert_parallel: Free[Count | Literal["auto"]] = "auto"
    """fsdp: the ranks that [divide the experts](layouts.md#expert-parallelism) of each layer."""
    network_gbps: Free[Positive | None] = None
    """A node's gigabits a second to the others, for `auto` and `plan`."""

    @property
    def divides_experts(self) -> bool:
        """Whether the config itself asks for expert parallelism."""
        return self.expert_parallel not in ("auto", 1)


class CheckpointConfig(Section):
    every_steps: Free[Count | None] = None
    every_minutes: Free[Positive | None] = 15
    """Since the last save; null turns it off."""
    snapshot_every_steps: Free[Count | Literal["auto"] | None] = "auto"
    """Steps between [snapshots](fault-tolerance.md#snapshots) in node memory; null for none."""
    keep: Free[Count] = 3
    """How many of the newest checkpoints to keep."""
    keep_every_steps: Free[Count | None] = None
    """Also save and keep every Nth step."""
    keep_every_epoch: Free[bool] = False
    """Also save and keep each step that completes an epoch."""
    keep_best: Recorded[Name | None] = None
    """Also save and keep the best step by this evaluation metric."""
    retries: Free[Natural] = 5
    """Further tries for a save that fails."""
    retry_seconds: Free[Positive] = 2
    """The first pause between tries, which then doubles."""
    timeout_minutes: Free[Annotated[float, Field(gt=0, le=10**5)]] = 60
    """A save that takes longer counts as a hang."""


class ResilienceConfig(Section):
    max_restarts: Free[Natural] = 3
    """Restarts in a row that may bring no new checkpoint."""
    hang_seconds: Free[Positive | None] = 300
    """The longest that one forward or backward may take; null turns the watchdog off."""
    time_limit_minutes: Free[Positive | None] = None
    """Save and exit 75 before the command has run this long."""
    cloud: Free[Literal["aws", "gcp", "azure"] | None] = None
    """Watch for the spot notices of `aws`, `gcp` or `azure`."""
    cloud_address: Free[Annotated[str, Field(pattern="^https?://")] | None] = None
    """The metadata service."""
    spike_factor: Recorded[Annotated[float, Field(gt=1)] | None] = None
    """Skip a step whose gradient norm is this many times the recent average."""
    max_bad_steps: Recorded[Count] = 5
    """Skipped steps in a row that cause a rollback."""
    max_rollbacks: Recorded[Natural] = 1
    """Rollbacks before a divergence stops the run."""
    recheck: Free[Fraction | Literal["auto"]] = "auto"
    """The share of a deterministic run's micro-batches that [a second rank computes too](same-bits.md#bad-devices).
    `auto` is 0.02."""

    @property
    def time_limit_seconds(self) -> float | None:
        return self.time_limit_minutes and 60 * self.time_limit_minutes


class EvalConfig(Section):
    every_steps: Recorded[Count | None] = None
    every_epoch: Recorded[bool] = True
    """After each step that completes an epoch."""
    baseline: Free[bool] = True
    """Also before the first step."""
    patience: Recorded[Count | None] = None
    """Finish after this many evaluations without a new best, by `checkpoint.keep_best` or else the first set's loss."""
    prompts: Free[list[Name]] = []
    """To continue at each evaluation, as chats if the data is; under `mlm`, with `[MASK]` to fill."""
    max_new_tokens: Free[Count] = 32


class Earlier(Section):
    until_step: Free[Count]
    """A run writes [these entries](second-day.md#replay-a-run) itself. The last step that had the settings below."""
    settings: Free[dict[str, Any]]
    """The recorded keys whose values then differed from those of the next step."""


class Rollback(Section):
    step: Free[Natural]
    """A run writes these too. The step at which it [diverged](fault-tolerance.md#divergence)."""
    to_step: Free[Natural]
    """The step that it went back to."""
    start: Free[Natural]
    """The first position that it skipped."""
    stop: Free[Natural]
    """The position past the last."""


class Tuning(Section):
    layout: Free[str]
    """A run writes one of these when it has run out of memory. A fingerprint of its model, ranks and devices then."""
    after_step: Free[Natural]
    """The step from which it went on."""
    settings: Free[dict[str, Any]]
    """What it has taken for [the `auto` keys](engines.md#what-auto-chooses) since."""
    is_a_step_down: Free[bool] = False
    """Whether a lack of memory forced that."""


class Config(Section):
    run_dir: Free[Name]
    """The [run directory](formats.md#run-directory): a folder or [a URL](object-storage.md)."""
    seed: Refused[int] = 0
    """Seeds the order, masks, dropout and fresh weights."""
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
    export: ExportConfig = ExportConfig()
    library: LibraryConfig | None = None
    history: Free[list[Earlier]] = []
    rollbacks: Free[list[Rollback]] = []
    step_downs: Free[list[Tuning]] = []
    _rows_in_a_batch: int | None = PrivateAttr(None)

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if self.checkpoint.keep_best and not self.data.evaluates:
            raise ValueError("checkpoint.keep_best needs data.eval or data.holdout")
        if self.eval.patience and not self.data.evaluates:
            raise ValueError("eval.patience needs data.eval or data.holdout")
        if self.export.checkpoint == "best" and not self.best_metric:
            raise ValueError("export.checkpoint: best needs checkpoint.keep_best or eval.patience")
        if any(a.until_step >= b.until_step for a, b in pairwise(self.history)):
            raise ValueError("history must be in the order of its steps")
        if self.library and not (self.model.lora or self.model.adapter):
            raise ValueError("library holds adapters, so it needs model.lora")
        return self

    @property
    def batch_size(self) -> int:
        """Examples per optimizer step, over all ranks."""
        if self.train.batch_tokens:
            return self._rows_in_a_batch or max(1, self.train.batch_tokens // self.data.window_length)
        return self.train.batch_size or 16

    def with_rows_in_a_batch(self, rows: int) -> Self:
        """Return the config with the batch size that `train.batch_tokens` stands for, once the data is known."""
        config = self.model_copy()
        config._rows_in_a_batch = rows
        return config

    @property
    def same_bits(self) -> bool:
        """Whether the run adds in an order that no layout changes."""
        return self.train.deterministic is True and not self.why_not_same_bits

    @property
    def why_not_same_bits(self) -> str | None:
        """Name the setting that leaves a deterministic run with only its deterministic kernels, if there is one."""
        if self.engine.name == "deepspeed":
            return "DeepSpeed adds the gradients in an order of its own"
        if self.engine.context_parallel > 1:
            return "context parallelism adds a micro-batch's gradient in parts"
        if self.engine.name == "fsdp" and self.engine.divides_experts:
            return "expert parallelism puts several micro-batches' tokens through an expert together"
        return None

    @property
    def best_metric(self) -> str | None:
        """The metric by which the best step is kept, if one is."""
        if self.checkpoint.keep_best or not self.eval.patience:
            return self.checkpoint.keep_best
        if isinstance(self.data.eval, dict):
            return f"eval_{next(iter(self.data.eval))}_loss"
        return "eval_loss"

    def public(self) -> dict[str, Any]:
        """The settings as they are saved: without the credentials of any location, and with all text as it is."""
        return _without_credentials(self.model_dump(mode="json"))

    def from_here_on(self, keys: list[str], step: int) -> Self:
        """Return the config with these keys, and those under them, at their latest values after `step`."""
        history = []
        for entry in self.history:
            settings = entry.settings
            if entry.until_step > step:
                settings = {name: value for name, value in settings.items() if not _overlaps(name, keys)}
            if settings:
                history.append(Earlier(until_step=entry.until_step, settings=settings))
        return self.model_copy(update={"history": history})

    def with_revision(self, revision: str | None) -> Self:
        return self.model_copy(update={"model": self.model.model_copy(update={"revision": revision})})


def _overlaps(name: str, keys: list[str]) -> bool:
    return any(f"{name}.".startswith(f"{key}.") or key.startswith(f"{name}.") for key in keys)


def _without_credentials(value: Any, key: str = "") -> Any:
    if key in _TEXT_KEYS or (isinstance(value, dict) and key.endswith(_TEXT_KEYS_OF_A_SOURCE)):
        return value
    if isinstance(value, dict):
        return {name: _without_credentials(inner, f"{key}.{name}") for name, inner in value.items()}
    if isinstance(value, list):
        return [_without_credentials(inner, key) for inner in value]
    return without_secrets(value)
