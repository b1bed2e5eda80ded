"""Tokenizers as they ship, and as an export carries them."""

import json
import shutil

import pytest
import sentencepiece
from tokenizers import Tokenizer
from transformers import AutoTokenizer

import unbroken
from tests.support import shipped, tiny
from tests.support.shipped import CHAT, TEXT
from unbroken import UserError
from unbroken.models.build.tokenizer_files import read_tokenizer

KINDS = [shipped.bpe, shipped.bytes_as_llama, shipped.sentencepiece_alone, shipped.tekken]
TEMPLATE = "{% for m in messages %}{{ m.role }}: {{ m.content }}<end>{% endfor %}"
TEMPLATE += "{% if add_generation_prompt %}assistant:{% endif %}"
CHATS = [{"messages": CHAT}] * 2


def base_with(write_tokenizer, folder):
    return shipped.save(tiny.model("llama"), write_tokenizer, folder / "base")


def ids_of(folder, text=TEXT):
    return read_tokenizer(folder, "model.path", False)(text)["input_ids"]


def test_sentencepiece_alone_gives_that_librarys_tokens(tmp_path):
    shipped.sentencepiece_alone(tmp_path)
    theirs = sentencepiece.SentencePieceProcessor(str(tmp_path / "tokenizer.model"))
    assert ids_of(tmp_path, f"{TEXT}\nÉté") == theirs.encode(f"{TEXT}\nÉté", add_bos=True)


def test_bytes_under_a_llama_class_give_the_tokens_of_their_file(tmp_path):
    shipped.bytes_as_llama(tmp_path)
    theirs = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert ids_of(tmp_path, f"{TEXT}\nÉté") == theirs.encode(f"{TEXT}\nÉté").ids


def test_a_tokenizer_that_loses_spaces_is_refused(tmp_path):
    base = base_with(shipped.bpe, tmp_path)
    rules = json.loads((base / "tokenizer.json").read_text())
    rules["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": ""}
    (base / "tokenizer.json").write_text(json.dumps(rules))
    with pytest.raises(UserError, match=r"does not give its text back: .* comes back as 'whenishightide'"):
        shipped.train(base, tmp_path)


def test_a_chat_for_tekken_is_not_given_a_format_that_is_not_mistrals(tmp_path):
    with pytest.raises(UserError, match="pip install mistral-common"):
        shipped.train(base_with(shipped.tekken, tmp_path), tmp_path, rows=CHATS)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.sample(2)
def test_the_files_are_carried_over_byte_for_byte_though_the_base_has_gone(tmp_path, kind):
    base = base_with(kind, tmp_path)
    (base / "LICENSE").write_text("Its terms.")
    own = ("model.safetensors", "config.json", "generation_config.json")
    files = {file.name: file.read_bytes() for file in base.iterdir() if file.name not in own}
    export = shipped.train(base, tmp_path)
    shutil.rmtree(base)
    unbroken.export(export.parent, output=tmp_path / "later")
    for folder in (export, tmp_path / "later"):
        assert {name: (folder / name).read_bytes() for name in files} == files
        assert {file.name for file in folder.iterdir()} == {*files, *own, "README.md", ".unbroken"}


@pytest.mark.parametrize("lora", [None, {"r": 2}])
@pytest.mark.parametrize("kind", KINDS[::-1])
@pytest.mark.sample(3)
def test_new_tokens_a_stop_and_a_template_reach_plain_transformers(tmp_path, kind, lora):
    base = base_with(kind, tmp_path)
    changes = {"model.special_tokens": ["<new>"], "model.eos_token": "<end>", "model.chat_template": TEMPLATE}
    export = shipped.train(base, tmp_path, changes | {"model.lora": lora}, CHATS)
    size = len(read_tokenizer(base, "model.path", False))
    theirs = AutoTokenizer.from_pretrained(export)
    assert theirs(f"{TEXT}<new><end>")["input_ids"] == [*ids_of(base), size, size + 1]
    assert (theirs.eos_token_id, theirs.bos_token, len(theirs)) == (size + 1, "<s>", size + 2)
    assert theirs.chat_template == TEMPLATE
    assert theirs.decode([size, size + 1], skip_special_tokens=True) == ""
    if (export / "tokenizer.json").exists():
        assert Tokenizer.from_file(str(export / "tokenizer.json")).encode("<new>").ids == [1, size]
    assert not (export / "tekken.json").exists()  # which has no place for them
