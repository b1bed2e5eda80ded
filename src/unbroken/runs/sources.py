"""The models that a config names: where they lie, and what they allow."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from unbroken.checkpoint.format import RunState
from unbroken.config import Config
from unbroken.config.schema import EngineConfig, ModelConfig
from unbroken.data.fingerprint import fingerprint, fingerprint_files
from unbroken.data.read.files import Pins, pin_name
from unbroken.errors import UserError, some_of
from unbroken.models.build.files import ModelFiles, locate, on_this_node
from unbroken.models.build.head import Head, output_layer
from unbroken.models.build.meta_model import expert_layers, pools_by_mean
from unbroken.models.build.start import BUILDING, StartingModel
from unbroken.models.build.tokenizer_files import has_tokenizer
from unbroken.models.fast.mixers import mixers
from unbroken.models.parallel.expert_parallel import indivisible_reason
from unbroken.models.self_check import why_not_fast
from unbroken.models.weights.tensor_files import weight_files
from unbroken.objectives import objective_class
from unbroken.runs.run_dir import RunDir
from unbroken.storage import Location

# Where the models that a config names lie on this machine, and what they hold.


CONVERSATIONS = "data.train (messages or not)"
REFERENCE = "objective.reference"
TEACHER = "objective.teacher"
BASE_KEYS = ("model.path", "model.tokenizer", "model.weights")

# From the key that names a model, its name, its revision and whether its weights are wanted.
Locator = Callable[[str, str, str | None, bool], ModelFiles]


@dataclass(frozen=True)
class KeptBase:
    """A run's own copy of its base's small files, with the fingerprints that the whole base had."""

    model: ModelFiles
    tokenizer: Path
    identity: dict[str, Any]


@dataclass(frozen=True)
class Sources:
    """The folders of a run's models.

    `conversations` says whether the data needs a chat template, which can add tokens to the model. With `kept`, the
    model's folder has no weights, so all must come from a checkpoint. `reference` is also where a teacher lies.
    `classes` and `head` are settled by the training data.
    """

    model: ModelFiles
    tokenizer: Path
    adapter: ModelFiles | None
    reference: ModelFiles | None
    conversations: bool
    kept: KeptBase | None = None
    trains_vocabulary: bool = False
    building: int = BUILDING
    extends_template: bool = False
    classes: dict[str, list[str]] = field(default_factory=dict)
    head: Head | None = None
    _models: dict[str, StartingModel] = field(default_factory=dict, init=False, compare=False, repr=False)

    def as_in(self, state: RunState) -> "Sources":
        """Return these sources with the choices that a run made at its first start."""
        choices = {name: getattr(state, name) for name in ("trains_vocabulary", "building", "extends_template")}
        head = state.head and Head(tuple(state.head["labels"]), state.head["problem_type"])
        return replace(self, classes=state.classes, head=head or None, **choices)

    def starting_model(self, config: Config) -> StartingModel:
        adapter = self.adapter.folder if self.adapter else None
        return self._model(config, config.model, self.model.folder, adapter, "model.path")

    def named_reference(self, config: Config) -> StartingModel | None:
        """The teacher, or the reference if that is not the starting model. It is fitted to the policy's tokenizer."""
        if not self.reference:
            return None
        shared = config.model.model_dump(
            include={"tokenizer", "chat_template", "eos_token", "special_tokens", "trust_remote_code"}
        )
        model = ModelConfig(path=str(self.reference.folder), **shared)
        key, _ = second_model(config)
        if key == TEACHER:  # nothing of it trains, so it needs no adapter to be quantized
            model = model.model_copy(update={"quantize": getattr(config.objective, "teacher_quantize", None)})
        return self._model(config, model, self.reference.folder, None, key)

    def models(self, config: Config) -> list[StartingModel]:
        """Return the starting model, and then the reference if that is another."""
        return [model for model in (self.starting_model(config), self.named_reference(config)) if model]

    def identity(self, config: Config) -> dict[str, Any]:
        """Fingerprint the models by config key. Each changes only if what the key's files hold does."""
        tokenizer = fingerprint(self.starting_model(config).tokenizer.get_vocab())
        return self._fingerprints(config) | {"model.tokenizer": tokenizer, CONVERSATIONS: self.conversations}

    def check(self, config: Config, identity: dict[str, Any]) -> None:
        """Refuse files that are no longer those with this identity. Unless they have changed, it reads none."""
        for key, value in self._fingerprints(config).items():
            if value != identity.get(key) and (self.reference or key != REFERENCE):
                raise UserError(f"{key} no longer holds what it did. Put back the files that the run began with.")

    def _fingerprints(self, config: Config) -> dict[str, Any]:
        cache = Location.of(config.data.cache_url)
        model = config.model

        def of(files: ModelFiles | None, settings: str, weights: bool = True) -> str | None:
            if files is None:
                return None
            if files.revision:
                return files.revision
            paths = [*files.folder.glob(settings), *(weight_files(files.folder) if weights else [])]
            return fingerprint_files(list(map(Location.of, paths)), cache)

        others = {"model.adapter": of(self.adapter, "adapter_config.json"), REFERENCE: None}
        if self.reference:
            others[second_model(config)[0]] = of(self.reference, "config.json")
        if self.kept:
            return self.kept.identity | others
        warm = weight_files(Path(model.weights).expanduser()) if model.weights else []
        return {
            "model.path": of(self.model, "config.json", model.reads_base_weights),
            "model.weights": fingerprint_files(list(map(Location.of, warm)), cache),
            **others,
        }

    def _model(self, config: Config, model: ModelConfig, folder: Path, adapter: Path | None, key: str) -> StartingModel:
        masked = objective_class(config.objective.name).kind == "masked"
        has_only_buffers = self.kept is not None and key == "model.path"
        arguments = (model, folder, self.tokenizer, adapter, masked, self.conversations, config.seed, key)
        choices = (self.trains_vocabulary, self.building, self.extends_template, self.head)
        return self._models.setdefault(repr(arguments), StartingModel(*arguments, has_only_buffers, *choices))


def locate_sources(
    config: Config, locate_model: Locator, pins: Pins, weights: bool, conversations: bool, kept: KeptBase | None = None
) -> Sources:
    """Find the config's models. `pins` is consulted and added to. With `kept`, the base is not looked for."""
    settings = config.model
    key, named = second_model(config)
    reference = locate_model(key, named, None, weights) if named else None
    if kept:
        return Sources(kept.model, kept.tokenizer, None, reference, conversations, kept)
    model = locate_model("model.path", settings.path, settings.revision, weights and settings.init == "pretrained")
    adapter = _exported("model.adapter", settings.adapter, pins, weights=True) if settings.adapter else None
    if settings.tokenizer:
        tokenizer = _exported("model.tokenizer", settings.tokenizer, pins, weights=False).folder
    elif adapter and has_tokenizer(adapter.folder):
        tokenizer = adapter.folder
    else:
        tokenizer = model.folder
    return Sources(model, tokenizer, adapter, reference, conversations)


def second_model(config: Config) -> tuple[str, str | None]:
    """Return the key of the frozen model that the objective compares with, and its value."""
    teacher = getattr(config.objective, "teacher", None)
    if teacher and objective_class(config.objective.name).uses_teacher:
        return TEACHER, teacher
    return REFERENCE, getattr(config.objective, "reference", None)


def with_a_first_head(config: Config, sources: Sources) -> Sources:
    """Give the model the head that the objective asks for, as far as that is known before the data."""
    asked = objective_class(config.objective.name).head
    if not asked or sources.head:
        return sources
    saved = sources.starting_model(config).saved_head
    if saved and (isinstance(asked, str) or len(saved.labels) == asked):
        return replace(sources, head=saved)
    return replace(sources, head=Head.unnamed(2 if isinstance(asked, str) else asked))


def locate_pinned(pins: Pins, key: str, name: str, revision: str | None, weights: bool) -> ModelFiles:
    """Find a folder, or a Hub repository at the commit that the run first found."""
    pin = pin_name(key, name, revision)
    files = locate(name, key, pins.get(pin, [revision])[0], weights)
    if files.revision:
        pins[pin] = [files.revision]
    return files


def needs_base_weights(config: Config) -> bool:
    """Return whether the objective compares with the starting model, which no checkpoint holds."""
    return objective_class(config.objective.name).uses_reference and not getattr(config.objective, "reference", None)


def _exported(key: str, name: str, pins: Pins, weights: bool) -> ModelFiles:
    """A folder or a Hub id; a finished run stands for its export."""
    if not (run_dir := RunDir.of(name)).has_begun():
        return locate_pinned(pins, key, name, None, weights)
    if not run_dir.export.exists():
        raise UserError(f"{key}: the run {name} has not finished, so it has no export yet.")
    return ModelFiles(on_this_node(run_dir.export, weights))


# What a model allows on any number of ranks: the fast path, context parallelism and expert parallelism.


def divides_model(engine: EngineConfig) -> bool:
    """Return whether the layout is one that a model may be unable to take."""
    return engine.context_parallel > 1 or engine.divides_experts


def check_layout(config: Config, models: list[StartingModel]) -> None:
    """Refuse a layout that the models cannot take. Context parallelism passes only on the fast path."""
    engine = config.engine
    if engine.context_parallel > 1 and (reason := why_no_context_parallel(models, why_no_fast_path(config, models))):
        raise UserError(f"engine.context_parallel: this model's tokens cannot be divided, because {reason}.")
    if engine.name != "fsdp" or not engine.divides_experts:
        return
    if reason := why_no_expert_parallel([model.meta_model() for model in models], int(engine.expert_parallel)):
        raise UserError(f"engine.expert_parallel: {engine.expert_parallel} ranks cannot divide the experts: {reason}.")


def why_no_fast_path(config: Config, models: list[StartingModel]) -> str | None:
    """Return why the run must take the plain path. Policy and reference score the same packs, so both count."""
    if not config.model.fast_path:
        return "model.fast_path is off"
    if models[0].adaptation and not isinstance(output_layer(models[0].meta_model()), nn.Linear):
        return "its output head has an adapter"
    for model in models:
        if reason := why_not_fast(model.architecture, config.data.length):
            return reason
    return None


def why_no_context_parallel(models: list[StartingModel], plain_path_reason: str | None) -> str | None:
    if plain_path_reason:
        return f"it takes the plain path: {plain_path_reason}"
    for model in models:
        if model.head and pools_by_mean(model.saved_as.config):
            return "its head takes the mean of whole sequences"
        if kinds := sorted({type(mixer).__name__ for mixer in mixers(model.meta_model())}):
            return f"its {some_of(kinds)} layers need whole sequences"
    return None


def fewest_experts(meta_models: list[PreTrainedModel]) -> int:
    """Return the experts of the layer that has the fewest, which is the most ranks that they can be divided among."""
    layers: list[Any] = [layer for meta_model in meta_models for layer in expert_layers(meta_model)]
    return min(layer.num_experts for layer in layers)


def why_no_expert_parallel(meta_models: list[PreTrainedModel], ranks: int) -> str | None:
    if not expert_layers(meta_models[0]):
        return "the model has no stacked experts"
    return next(filter(None, (indivisible_reason(meta_model, ranks) for meta_model in meta_models)), None)
