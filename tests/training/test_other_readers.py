"""An export is the same model in current transformers, transformers 4.57 and llama.cpp; and our floors are true."""

import math
import re
import shutil
import tomllib
from functools import partial
from pathlib import Path

import peft
import pytest
import torch
from huggingface_hub import snapshot_download
from packaging.requirements import Requirement
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

import unbroken
from tests.support import families, plain_reader, readers, scaled, shipped, tiny
from tests.support.readers import needs_readers
from tests.support.shipped import CHAT

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
BERT = "google-bert/bert-base-uncased"
TEXT = f"{shipped.TEXT} and the green tree sleeps under the morning light<new>"
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
KINDS = ["dense", "moe", "hybrid", "wrapped", "encoder"]


def _tokenizer_of(name, folder):
    """llama.cpp converts only the byte-level and WordPiece tokenizers that it knows."""
    patterns = ["tokenizer*.json", "special_tokens_map.json", "vocab.*", "merges.txt"]
    source = Path(snapshot_download(name, allow_patterns=patterns))
    for file in (file for pattern in patterns for file in source.glob(pattern)):
        shutil.copyfile(file, folder / file.name)


def _name_the_tower_as_published(folder):
    tensors = load_file(folder / "model.safetensors")
    renamed = {key.replace("vision_tower.", "vision_tower.vision_model."): each for key, each in tensors.items()}
    save_file(renamed, folder / "model.safetensors", {"format": "pt"})


def _export(kind, folder):
    """Each run adds a token. The layers are in the patterns that llama.cpp takes for granted."""
    base = folder / "base"
    settings = {"model.special_tokens": ["<new>"]}
    rows = None
    smollms = partial(_tokenizer_of, SMOLLM)
    pieces = {"vocab_size": tiny.VOCABULARY}
    if kind == "dense":
        shipped.save(families.model("llama", vocab_size=49152), smollms, base)
        scaled.edit(base / "config.json", ["rope_parameters"], rope_theta=100.0, rope_scaling=None)
        settings |= {"model.overrides.rope_scaling": YARN}
    elif kind == "moe":
        shipped.save(families.model("mixtral", **pieces), shipped.sentencepiece_alone, base)
        rows = [{"messages": CHAT}] * 2  # which bring ChatML and its stop
        settings |= {"model.lora": {"target_modules": ["q_proj", "w1", "w2", "w3"]}, "export.merge": True}
    elif kind == "hybrid":
        layers = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 3 + ["full_attention"]}
        model = families.model("qwen3_next", vocab_size=49152, **layers)
        for layer in model.model.layers[
            :3
        ]:  # llama.cpp norms keys without transformers' epsilon, which small ones show
            layer.linear_attn.conv1d.weight.data *= 30
        shipped.save(model, smollms, base)
        settings |= {"model.overrides.rope_theta": 50.0}
    elif kind == "wrapped":
        layers = {"num_hidden_layers": 6, "layer_types": ["sliding_attention"] * 5 + ["full_attention"]}
        model = families.model("gemma3", query_pre_attn_scalar=8, bos_token_id=2, eos_token_id=1, **layers, **pieces)
        _name_the_tower_as_published(shipped.save(model, shipped.as_gemmas, base))
    else:
        shipped.save(tiny.model("bert", vocab_size=30522), partial(_tokenizer_of, BERT), base)
        scaled.edit(base / "tokenizer_config.json", cls_token="[CLS]", sep_token="[SEP]")  # or llama.cpp adds neither
        settings |= {"objective.name": "mlm"}
    return shipped.train(base, folder, settings, rows)


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return {kind: _export(kind, tmp_path_factory.mktemp(kind)) for kind in KINDS}


@pytest.fixture(scope="module")
def current(exports):
    return {kind: plain_reader.read(export, TEXT) for kind, export in exports.items()}


@pytest.fixture(scope="module")
def by_version_4(exports):
    return dict(zip(exports, read_with_4(TEXT, *exports.values()), strict=True))


@pytest.fixture(scope="module")
def converted(exports):
    readers.convert(exports.values())
    return exports


def read_with_4(text, *folders):
    output = f"{folders[0]}.pt"
    readers.python_with(["transformers4"], "-P", plain_reader.__file__, output, text, *folders)
    return torch.load(output)


def loss_of(read, first=0):
    return cross_entropy(read["logits"][first:-1], torch.tensor(read["tokens"][first + 1 :])).item()


@pytest.mark.slow
@needs_readers
@pytest.mark.parametrize("kind", ["moe", "dense", "hybrid", "wrapped"])
@pytest.mark.sample(1)
def test_current_transformers_gives_the_loss_of_the_runs_checkpoint(exports, current, kind):
    ours = unbroken.evaluate(exports[kind].parent, [{"input_ids": current[kind]["tokens"]}])
    assert ours["eval_loss"] == pytest.approx(loss_of(current[kind]), rel=1e-5)


@pytest.mark.slow
@needs_readers
@pytest.mark.parametrize("kind", KINDS)
def test_transformers_4_gives_the_same_tokens_and_logits(current, by_version_4, kind):
    theirs, ours = by_version_4[kind], current[kind]
    assert theirs["version"].startswith("4.57")
    for name in ("tokens", "stop", "chat"):
        assert theirs[name] == ours[name]
    torch.testing.assert_close(theirs["logits"], ours["logits"], rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@needs_readers
@pytest.mark.parametrize("kind", KINDS)
def test_llama_cpp_gives_the_same_tokens_and_logits(current, converted, kind):
    ours = current[kind]
    assert readers.tokens_by_llama_cpp(converted[kind], TEXT) == ours["tokens"]
    if kind == "encoder":  # of which it has no head
        values, expected = readers.states_by_llama_cpp(converted[kind], TEXT), ours["hidden"]
    else:
        values, expected = readers.logits_by_llama_cpp(converted[kind], TEXT.removesuffix("<new>")), ours["logits"][-2]
    has_gelu = kind in ("wrapped", "encoder")  # which llama.cpp looks up in a table of fp16
    torch.testing.assert_close(values, expected, rtol=0, atol=1e-3 if has_gelu else 1e-5)


@pytest.mark.thorough
@needs_readers
def test_a_real_models_export_has_one_perplexity_in_all_three(tmp_path):
    """llama.cpp scores the second half of each window, and needs two of them."""
    text = Path(tiny.public_data("tinyshakespeare.txt")).read_text()[:4000]
    window = 256
    settings = {"optimizer.lr": 1e-5, "export.dtype": "fp32"}
    export = shipped.train(SMOLLM, tmp_path, settings, [{"messages": CHAT}] * 2)
    tokenizer = AutoTokenizer.from_pretrained(export)
    tokens = tokenizer(text)["input_ids"]
    texts = [tokenizer.decode(tokens[first : first + window]) for first in (0, window)]
    (tmp_path / "text.txt").write_text(tokenizer.decode(tokens[: 2 * window + 9]))
    readers.convert([export])
    arguments = ["--file", tmp_path / "text.txt", "--ctx-size", window, "--chunks", 2]
    theirs = float(re.search(r"PPL = ([\d.]+)", readers.llama_cpp("llama-perplexity", export, *arguments))[1])
    new = [plain_reader.read(export, each) for each in texts]
    old = [read_with_4(each, export)[0] for each in texts]
    for reads in (new, old):
        assert [token for read in reads for token in read["tokens"]] == tokens[: 2 * window]
        perplexity = math.exp(sum(loss_of(read, window // 2) for read in reads) / 2)
        print(f"transformers {reads[0]['version']}: {perplexity:.4f}, llama.cpp: {theirs}")
        assert perplexity == pytest.approx(theirs, rel=1e-4)


WITH_MISTRALS_LIBRARY = """
import sys
from pathlib import Path
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from tests.support import shipped
from unbroken.data.load.dataset import Dataset
from unbroken.storage import Location

folder = Path(sys.argv[1])
export = shipped.train(folder / "base", folder, rows=[{"messages": shipped.CHAT}] * 2)
theirs = MistralTokenizer.from_file(export / "tekken.json")
prompt = theirs.encode_chat_completion(ChatCompletionRequest(messages=shipped.CHAT[:1])).tokens
reply = theirs.instruct_tokenizer.tokenizer.encode(shipped.CHAT[1]["content"], bos=False, eos=True)
(prepared,) = Location.of(folder / "cache/prepared").children()
print("ours", Dataset(prepared).read(0).tokens.tolist())
print("theirs", prompt + reply)
"""


@pytest.mark.thorough
@needs_readers
@pytest.mark.parametrize("has_other_files", [False, True])
def test_a_chat_under_tekken_has_the_tokens_that_mistrals_library_gives(tmp_path, has_other_files):
    base = shipped.save(tiny.model("mistral"), shipped.tekken, tmp_path / "base")
    if has_other_files:
        convert = "import sys, transformers.integrations.mistral as m; "
        convert += "m.convert_tekken_tokenizer(sys.argv[1] + '/tekken.json').save_pretrained(sys.argv[1])"
        readers.python_with(["mistral"], "-c", convert, base)
        assert (base / "tokenizer.json").exists()
    output = readers.python_with(["mistral"], "-c", WITH_MISTRALS_LIBRARY, tmp_path)
    ours, theirs = re.findall(r"^(?:ours|theirs) (.*)", output, re.MULTILINE)
    assert ours == theirs


def test_the_floors_that_are_tested_are_those_that_are_declared():
    declared = tomllib.loads((readers.ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    floors = {
        f"{requirement.name}=={bound.version}"
        for requirement in map(Requirement, declared)
        for bound in requirement.specifier
        if bound.operator == ">=" and requirement.name != "torch"
    }
    assert floors <= set((readers.ROOT / "tests/floors.txt").read_text().splitlines())


AT_THE_FLOORS = """
import sys, peft, transformers
from unbroken.cli import main
print("with", transformers.__version__, peft.__version__)
sys.argv = ["unbroken", "train", *sys.argv[1:]]
main()
"""


@pytest.mark.slow
@needs_readers
def test_a_job_at_the_floors_trains_the_same_adapter_of_experts(shop):
    base = shipped.save(families.model("qwen3_moe"), shipped.bytes_as_llama, shop.folder / "base")
    experts = "model.lora.target_parameters=[experts.gate_up_proj,experts.down_proj]"
    settings = [f"model.path={base}", experts, "train.max_steps=2", "data.workers=1"]
    old, new = shop.folder / "old", shop.folder / "new"
    apart = [f"run_dir={old}", f"data.cache={shop.folder / 'old-cache'}"]
    assert "with 5.17.0 0.22.0" in readers.python_with(["floors"], "-c", AT_THE_FLOORS, shop.file, *settings, *apart)
    unbroken.train(unbroken.load_config(shop.file, [*settings, f"run_dir={new}"]))
    ids = torch.tensor([[1, 40, 41, 300, 77]])
    models = [peft.PeftModel.from_pretrained(families.load("qwen3_moe", base), run / "export") for run in (old, new)]
    torch.testing.assert_close(*(model(ids).logits for model in models), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(models[0](ids).logits, families.load("qwen3_moe", base)(ids).logits, atol=1e-3)
