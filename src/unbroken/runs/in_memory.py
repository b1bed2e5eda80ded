"""Stores a model, a tokenizer or rows that were passed in memory, so that ranks and restarts find them as files.

Each goes under inputs/ in the run directory, named by its content. Passing the same again writes nothing.
"""

import copy
import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from unbroken.config import Config
from unbroken.config.load import NOT_GIVEN, config_from
from unbroken.errors import UserError, some_of, summarise
from unbroken.runs.run_dir import RunDir
from unbroken.storage import Location, writable_folder, writing_folder
from unbroken.swapping import swapped

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

_NAME_LENGTH = 32
# Fields of a model's config that saving it, or another release of transformers, would change.
_INCIDENTAL_FIELDS = ("architectures", "dtype", "torch_dtype", "transformers_version", "_name_or_path")


def with_stored_inputs(
    config: Config,
    model: "PreTrainedModel | None",
    tokenizer: "PreTrainedTokenizerBase | None",
    train_data: Any,
    eval_data: Any,
) -> Config:
    """Store whichever inputs are given, and return the config with their paths in place of its own."""
    _check_complete(config, {"model.path": model, "data.train": train_data, "data.eval": eval_data})
    if all(given is None for given in (model, tokenizer, train_data, eval_data)):
        return config
    run_dir = RunDir.of(config.run_dir)
    run_dir.check_ours()
    writable_folder(config.run_dir, "run_dir")
    folder = run_dir.root / "inputs"
    paths: dict[str, Any] = {}
    if train_data is not None:
        paths["data.train"] = _source(train_data, folder, "train_data")
    if isinstance(eval_data, Mapping) and eval_data:
        paths["data.eval"] = {name: _source(rows, folder, f"eval_data[{name!r}]") for name, rows in eval_data.items()}
    elif eval_data is not None:
        paths["data.eval"] = _source(eval_data, folder, "eval_data")
    if model is not None:
        _check_model(model)
        if tokenizer is not None:
            paths["model.tokenizer"] = None
        elif not config.model.tokenizer:
            tokenizer = _own_tokenizer(model, config.model.trust_remote_code)
        paths["model.path"] = _store_pretrained(model, tokenizer, folder)
        paths["model.revision"] = None
    elif tokenizer is not None:
        paths["model.tokenizer"] = _store_pretrained(None, tokenizer, folder)
    settings = config.model_dump(mode="json")
    for key, path in paths.items():  # in place of the key's old value, where an override would merge with it
        section, _, name = key.partition(".")
        settings[section][name] = path
    return config_from(settings, (), "config")


def _source(rows: Any, folder: Location, argument: str) -> dict[str, str]:
    """Store the rows, and return a source that reads them whatever `data.format` and `data.encoding` say."""
    return {"path": store_rows(rows, folder, argument), "format": "json", "encoding": "utf-8"}


def store_rows(rows: Any, folder: Location, argument: str) -> str:
    """Write the rows as JSON lines in `folder`, and return the file's path. `argument` names them in errors."""
    if isinstance(rows, Mapping):
        raise UserError(
            f"{argument}: got a mapping of {some_of(map(str, rows)) or 'nothing'}. Pass one split, or a list of rows."
        )
    if isinstance(rows, str | bytes | Path) or not isinstance(rows, Iterable):
        raise UserError(
            f"{argument}: got a {type(rows).__name__}. Pass a Dataset or rows, and name files in the config."
        )
    digest = hashlib.sha256()
    with tempfile.TemporaryFile() as scratch:
        for number, row in enumerate(rows, 1):
            line = _json_line(row, f"{argument}, row {number}")
            digest.update(line)
            scratch.write(line)
        file = folder / f"rows-{digest.hexdigest()[:_NAME_LENGTH]}.jsonl"
        if not file.exists():
            scratch.seek(0)
            with file.writing() as stored:
                shutil.copyfileobj(scratch, stored)
    return str(file)


def _check_complete(config: Config, given: dict[str, Any]) -> None:
    values = {"model.path": config.model.path, "data.train": config.data.train, "data.eval": config.data.eval}
    arguments = {"model.path": "model", "data.train": "train_data", "data.eval": "eval_data"}
    for key, value in values.items():
        if value == NOT_GIVEN and given[key] is None:
            raise UserError(f"{key}: this key is required. Set it, or pass {arguments[key]}= to unbroken.train.")


def _json_line(row: Any, where: str) -> bytes:
    if not isinstance(row, Mapping):
        raise UserError(f"{where}: got a {type(row).__name__}, but a row maps columns to values, as {{'text': ...}}.")
    try:
        return json.dumps(dict(row), default=_plain).encode() + b"\n"
    except (TypeError, ValueError) as error:
        raise UserError(f"{where}: {summarise(error)}. Remove that column.") from error


def _plain(value: Any) -> Any:
    """Turn an array, a tensor or a date into what JSON can hold."""
    if hasattr(value, "tolist"):
        return value.tolist()
    if hasattr(value, "isoformat"):
        return value.isoformat()
    raise TypeError(f"it holds a {type(value).__name__}, which is neither text nor numbers")


def _check_model(model: Any) -> None:
    from transformers import PreTrainedModel

    if hasattr(model, "peft_config"):
        raise UserError("model: it has an adapter. Pass its base, and set model.lora or model.adapter.")
    if not isinstance(model, PreTrainedModel):
        raise UserError(f"model: got a {type(model).__name__}. Pass a transformers model, or set model.path.")
    if any(parameter.is_meta for parameter in model.parameters()):
        raise UserError("model: some of its weights are not in memory. Name its folder or Hub id in model.path.")
    fresh = _as_its_config_builds_it(model)
    layers = {name: type(module) for name, module in fresh.named_modules()}
    for name, module in model.named_modules():
        if type(module) is not layers.get(name):
            raise UserError(f"model: its {name} is not what its config builds, and only config and weights are taken.")
    trainable = {name for name, parameter in fresh.named_parameters() if parameter.requires_grad}
    for name, parameter in model.named_parameters():
        if name in trainable and not parameter.requires_grad:
            raise UserError(
                f"model: {name} does not require a gradient, but the config says what trains. Call "
                "model.requires_grad_(True), and set model.trainable, model.freeze_layers or model.freeze_embeddings."
            )


def _as_its_config_builds_it(model: "PreTrainedModel") -> "PreTrainedModel":
    import torch

    from unbroken.models.build.head import has_a_head

    kind = type(model)
    if not kind.__module__.startswith(("transformers.", "transformers_modules.")):
        raise UserError(f"model: {kind.__name__} is a class of your own, and only config and weights are taken.")
    if model.get_output_embeddings() is None and not has_a_head(model):
        raise UserError(
            f"model: {kind.__name__} has no head that trains. Load it for causal or masked LM, or as a classifier."
        )
    with torch.device("meta"):
        return kind(copy.deepcopy(model.config))


def _own_tokenizer(model: "PreTrainedModel", trust_remote_code: bool) -> "PreTrainedTokenizerBase":
    from unbroken.models.build.files import locate
    from unbroken.models.build.tokenizer_files import read_tokenizer

    if not model.name_or_path:
        raise UserError("model.tokenizer: the model came from no folder. Set this key, or pass tokenizer= too.")
    return read_tokenizer(locate(model.name_or_path, "model.tokenizer").folder, "model.tokenizer", trust_remote_code)


def _store_pretrained(
    model: "PreTrainedModel | None", tokenizer: "PreTrainedTokenizerBase | None", folder: Location
) -> str:
    """Save the two as one folder, as `save_pretrained` would, and return its path."""
    digest = hashlib.sha256()
    if tokenizer is not None:
        tokenizer = _without_call_state(tokenizer)
        digest.update(_tokenizer_digest(tokenizer))
    if model is not None:
        digest.update(_model_digest(model))
    final = folder / f"{'tokenizer' if model is None else 'model'}-{digest.hexdigest()[:_NAME_LENGTH]}"
    commit_marker = "tokenizer_config.json" if model is None else "config.json"
    if not (final / commit_marker).exists():
        with writing_folder(final) as staging:
            if tokenizer is not None:
                tokenizer.save_pretrained(staging.path)
            if model is not None:
                with swapped(model.config, __dict__=dict(vars(model.config))):  # saving changes a few of its fields
                    model.save_pretrained(staging.path)
    return str(final)


def _without_call_state(tokenizer: Any) -> Any:
    """Copy the tokenizer, less the truncation and padding that its last call has left in it."""
    if not hasattr(tokenizer, "get_vocab"):
        raise UserError(f"tokenizer: got a {type(tokenizer).__name__}. Pass a tokenizer, or set model.tokenizer.")
    tokenizer = copy.deepcopy(tokenizer)
    if tokenizer.is_fast:
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
    return tokenizer


def _tokenizer_digest(tokenizer: Any) -> bytes:
    digest = hashlib.sha256()
    with tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:
        tokenizer.save_pretrained(scratch)
        for file in sorted(filter(Path.is_file, Path(scratch).rglob("*"))):
            digest.update(file.name.encode() + file.read_bytes())
    return digest.digest()


def _model_digest(model: "PreTrainedModel") -> bytes:
    from unbroken.tensorfile import raw_bytes

    fields = {name: value for name, value in model.config.to_dict().items() if name not in _INCIDENTAL_FIELDS}
    digest = hashlib.sha256(json.dumps(fields, sort_keys=True, default=str).encode())
    for name, tensor in model.state_dict().items():
        digest.update(f"{name} {tensor.dtype}".encode())
        digest.update(raw_bytes(tensor))
    return digest.digest()
