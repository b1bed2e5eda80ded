"""Reads a tokenizer as its makers ship it, and writes it as those same files with only what a run has changed.

What transformers saves is for its own version alone, and leaves out the files that other programs convert from.
"""

import copy
import json
import shutil
from fnmatch import fnmatch
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerBase, PreTrainedTokenizerFast
from transformers.integrations.mistral import convert_tekken_tokenizer
from transformers.utils import CHAT_TEMPLATE_DIR, is_mistral_common_available

from unbroken.config.documents import read_document
from unbroken.errors import UserError, summarise
from unbroken.storage import StorageError, strictly

TEKKEN = "tekken.json"
_RULES = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
_ROLES = "special_tokens_map.json"
_ADDED = "added_tokens.json"
_TEMPLATE = "chat_template.jinja"
_PROCESSORS_TEMPLATE = "chat_template.json"
_VOCABULARIES = ["vocab.txt", "vocab.json", TEKKEN, "*.model", "tokenizer.model.v*", "*.spm", "*.tiktoken"]
TOKENIZER_FILES = [_RULES, _SETTINGS, _ROLES, _ADDED, _TEMPLATE, "merges.txt", "tokeniz*.py", *_VOCABULARIES]
_PROBE = "when is high tide"


def has_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (_RULES, _SETTINGS, *_VOCABULARIES))


def read_tokenizer(folder: Path, key: str, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    advice = "Set model.tokenizer to a folder or Hub id that has one."
    try:
        tokenizer = strictly(partial(_load, folder, trust_remote_code), folder)
    except StorageError:
        raise
    except Exception as error:  # transformers raises half a dozen kinds, and `tokenizers` a bare Exception
        raise UserError(f"{key}: cannot load a tokenizer from {folder}. {advice} ({reason_for(error)})") from error
    # Given only a config.json, transformers makes up a tokenizer that knows nothing but its special tokens.
    if len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise UserError(f"{key}: {folder} has no tokenizer files. {advice}")
    if not tokenizer.chat_template and (folder / _PROCESSORS_TEMPLATE).is_file():
        tokenizer.chat_template = read_document(folder / _PROCESSORS_TEMPLATE).get("chat_template")
    if not tokenizer.chat_template and (folder / TEKKEN).is_file() and is_mistral_common_available():
        tokenizer.chat_template = _from_tekken(folder).chat_template
    return tokenizer


def reason_for(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code from its own repository. Read that code, then set model.trust_remote_code: true."
    return summarise(error)


def _load(folder: Path, trust_remote_code: bool) -> PreTrainedTokenizerBase:
    if (folder / TEKKEN).is_file() and not (folder / _RULES).is_file():
        tokenizer = _from_tekken(folder)
        tokenizer.add_bos_token = True  # as Mistral's own library does
        return tokenizer
    # That library's tokenizer has no offsets and no template, which the targets are found by.
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trust_remote_code, mistral_format=False)
    if (folder / _RULES).is_file() and what_it_loses(tokenizer):
        # A class such as Llama's puts its own rules in the place of the file's, which may be for bytes.
        as_written = PreTrainedTokenizerFast.from_pretrained(folder)
        return tokenizer if what_it_loses(as_written) else as_written
    return tokenizer


def _from_tekken(folder: Path) -> PreTrainedTokenizerBase:
    """Converting takes seconds, and a run asks several times. It also reads any template beside the file."""
    files = [file for file in (folder / TEKKEN, folder / _TEMPLATE, folder / _PROCESSORS_TEMPLATE) if file.is_file()]
    return copy.deepcopy(_converted(folder / TEKKEN, tuple(file.stat().st_mtime_ns for file in files)))


@lru_cache(maxsize=1)
def _converted(file: Path, versions: tuple[int, ...]) -> PreTrainedTokenizerBase:
    return convert_tekken_tokenizer(str(file))


def what_it_loses(tokenizer: PreTrainedTokenizerBase) -> str | None:
    """Say what becomes of plain words, if a tokenizer that has all their letters loses some of those or the spaces."""
    letters = _PROBE.replace(" ", "")
    if any(each in (None, tokenizer.unk_token_id) for each in tokenizer.convert_tokens_to_ids(list(letters))):
        return None  # it is for another script, or for no language
    ids, joined = tokenizer([_PROBE, letters], add_special_tokens=False)["input_ids"]
    text = tokenizer.decode(ids)
    remaining = iter(text.lower())
    if ids != joined and all(letter in remaining for letter in letters):
        return None
    return f"{_PROBE!r} comes back as {text!r}"


def write_tokenizer(
    tokenizer: PreTrainedTokenizerBase, base: PreTrainedTokenizerBase, source: Path, folder: Path, more: dict[str, Any]
) -> None:
    """Write `tokenizer`, which began as `base`, read from `source`. `more` has further keys for its settings."""
    patterns = [*TOKENIZER_FILES, *base.vocab_files_names.values(), f"{CHAT_TEMPLATE_DIR}/*"]
    for file in (*source.iterdir(), *source.glob(f"{CHAT_TEMPLATE_DIR}/*")):
        name = file.relative_to(source)
        if file.is_file() and any(fnmatch(str(name), pattern) for pattern in patterns):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / name)

    before = _document(folder / _SETTINGS)
    settings = before | more
    has_other_tokens = _added_tokens(tokenizer) != _added_tokens(base)
    has_another_stop = tokenizer.eos_token != base.eos_token
    has_another_template = tokenizer.chat_template != base.chat_template
    if (folder / TEKKEN).is_file() and (has_other_tokens or has_another_stop or has_another_template):
        _leave_tekken(tokenizer, folder, settings)
    if has_other_tokens:
        _write_added_tokens(tokenizer, folder, settings)
    if has_another_stop:
        settings["eos_token"] = tokenizer.eos_token
        _update(folder / _ROLES, eos_token=tokenizer.eos_token)
    is_written = (folder / _TEMPLATE).is_file() or settings.get("chat_template") or (folder / TEKKEN).is_file()
    if isinstance(tokenizer.chat_template, str) and (has_another_template or not is_written):
        _write_template(tokenizer.chat_template, folder, settings)
    if settings != before:
        _write(folder / _SETTINGS, settings)


def write_processor(tokenizer: PreTrainedTokenizerBase, source: Path, folder: Path) -> None:
    """Copy the settings for images, video and audio. A processor prefers its own template, so that is the run's."""
    for file in source.glob("*processor_config.json"):
        shutil.copyfile(file, folder / file.name)
    if (source / _PROCESSORS_TEMPLATE).is_file() and isinstance(tokenizer.chat_template, str):
        _write(folder / _PROCESSORS_TEMPLATE, {"chat_template": tokenizer.chat_template})


def _leave_tekken(tokenizer: PreTrainedTokenizerBase, folder: Path, settings: dict[str, Any]) -> None:
    """That file has no place for a change, and readers that find it look at no other."""
    (folder / TEKKEN).unlink()
    if not (folder / _RULES).is_file():
        tokenizer.backend_tokenizer.save(str(folder / _RULES))
        settings |= tokenizer.special_tokens_map | {"tokenizer_class": "PreTrainedTokenizerFast"}


def _write_added_tokens(tokenizer: PreTrainedTokenizerBase, folder: Path, settings: dict[str, Any]) -> None:
    """Each reader looks for them in another file."""
    added = _added_tokens(tokenizer)
    if "added_tokens_decoder" not in settings:  # once it is, the file of roles is no longer read
        for role, tokens in _document(folder / _ROLES).items():
            settings[role] = list(map(_text, tokens)) if isinstance(tokens, list) else _text(tokens)
    settings["added_tokens_decoder"] = {str(number): token for number, token in added.items()}
    if (folder / _RULES).is_file():
        rules = read_document(folder / _RULES)
        rules["added_tokens"] = [{"id": number} | token for number, token in added.items()]
        Tokenizer.from_str(json.dumps(rules)).save(str(folder / _RULES))
    if (folder / _ADDED).is_file() or any(folder.glob("*.model")):
        new = {token["content"]: number for number, token in added.items() if number >= tokenizer.vocab_size}
        _write(folder / _ADDED, _document(folder / _ADDED) | new)


def _write_template(template: str, folder: Path, settings: dict[str, Any]) -> None:
    shutil.rmtree(folder / CHAT_TEMPLATE_DIR, ignore_errors=True)
    if "chat_template" in settings:
        settings["chat_template"] = template
    if "chat_template" not in settings or (folder / _TEMPLATE).is_file():
        (folder / _TEMPLATE).write_text(template, "utf-8")


def _added_tokens(tokenizer: PreTrainedTokenizerBase) -> dict[int, dict[str, Any]]:
    return {number: token.__getstate__() for number, token in sorted(tokenizer.added_tokens_decoder.items())}


def _text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) and "content" in token else token


def _document(file: Path) -> dict[str, Any]:
    return read_document(file) if file.is_file() else {}


def _update(file: Path, **changes: Any) -> None:
    if file.is_file():
        _write(file, read_document(file) | changes)


def _write(file: Path, document: dict[str, Any]) -> None:
    file.write_text(json.dumps(document, indent=2, ensure_ascii=False) + "\n", "utf-8")
