"""Where the models that a config names lie on this machine, and what they hold."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from unbroken.config import Config
from unbroken.config.data import local_cache
from unbroken.config.schema import ModelConfig
from unbroken.data.fingerprint import fingerprint, fingerprint_files
from unbroken.errors import UserError
from unbroken.models.files import ModelFiles, has_tokenizer, locate, on_this_node
from unbroken.models.start import StartingModel
from unbroken.models.tensor_files import weight_files
from unbroken.objectives import objective_class
from unbroken.runs.run_dir import RunDir
from unbroken.storage import Location

CONVERSATIONS = "data.train (messages or not)"

# From the config, the key that names a model, its name, its revision and whether its weights are wanted.
Locator = Callable[[Config, str, str, str | None, bool], ModelFiles]


@dataclass(frozen=True)
class Sources:
    """The folders of a run's models.

    `conversations` says whether the data needs a chat template, which can add tokens to the model.
    """

    model: ModelFiles
    tokenizer: Path
    adapter: ModelFiles | None
    reference: ModelFiles | None
    conversations: bool

    def starting_model(self, config: Config) -> StartingModel:
        adapter = self.adapter.folder if self.adapter else None
        return self._model(config, config.model, self.model.folder, adapter, "model.path")

    def named_reference(self, config: Config) -> StartingModel | None:
        """The reference, if it is not the starting model. It is fitted to the policy's tokenizer in the same way."""
        if not self.reference:
            return None
        shared = config.model.model_dump(include={"tokenizer", "chat_template", "trust_remote_code"})
        model = ModelConfig(path=str(self.reference.folder), **shared)
        return self._model(config, model, self.reference.folder, None, "objective.reference")

    def models(self, config: Config) -> list[StartingModel]:
        """Return the starting model, and then the reference if that is another."""
        return [model for model in (self.starting_model(config), self.named_reference(config)) if model]

    def identity(self, config: Config) -> dict[str, Any]:
        """Fingerprint the models by config key. Each changes only if what the key's files hold does."""
        cache = Location.of(local_cache())
        model = config.model

        def of(files: ModelFiles | None, settings: str, weights: bool = True) -> str | None:
            if files is None or files.revision:
                if files:
                    return files.revision
                return None
            paths = [*files.folder.glob(settings), *(weight_files(files.folder) if weights else [])]
            return fingerprint_files(list(map(Location.of, paths)), cache)

        warm = weight_files(Path(model.weights).expanduser()) if model.weights else []
        # A warm start that covers the model needs no weights beside the config.
        saved = model.init == "pretrained" and (not warm or model.allow_mismatch)
        return {
            "model.path": of(self.model, "config.json", saved),
            "model.tokenizer": fingerprint(self.starting_model(config).tokenizer.get_vocab()),
            "model.weights": fingerprint_files(list(map(Location.of, warm)), cache),
            "model.adapter": of(self.adapter, "adapter_config.json"),
            "objective.reference": of(self.reference, "config.json"),
            CONVERSATIONS: self.conversations,
        }

    def _model(self, config: Config, model: ModelConfig, folder: Path, adapter: Path | None, key: str) -> StartingModel:
        masked = objective_class(config.objective.name).kind == "masked"
        return StartingModel(model, folder, self.tokenizer, adapter, masked, self.conversations, config.seed, key)


def locate_sources(config: Config, locate_model: Locator, weights: bool, conversations: bool) -> Sources:
    settings = config.model
    reference = getattr(config.objective, "reference", None)
    model = locate_model(
        config, "model.path", settings.path, settings.revision, weights and settings.init == "pretrained"
    )
    adapter = _exported(settings.adapter, "model.adapter", weights=True) if settings.adapter else None
    if settings.tokenizer:
        tokenizer = _exported(settings.tokenizer, "model.tokenizer", weights=False).folder
    else:
        tokenizer = adapter.folder if adapter and has_tokenizer(adapter.folder) else model.folder
    named = locate_model(config, "objective.reference", reference, None, weights) if reference else None
    return Sources(model, tokenizer, adapter, named, conversations)


def _exported(name: str, key: str, weights: bool) -> ModelFiles:
    """A folder or a Hub id; a finished run stands for its export."""
    if not (run_dir := RunDir.of(name)).has_begun():
        return locate(name, key, weights=weights)
    if not run_dir.export.exists():
        raise UserError(f"{key}: the run {name} has not finished, so it has no export yet.")
    return ModelFiles(on_this_node(run_dir.export, weights))
