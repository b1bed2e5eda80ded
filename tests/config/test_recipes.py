import json
import re
import subprocess
import sys
import tomllib

import jsonschema
import pytest
import yaml

from unbroken import UserError, load_config
from unbroken.config.describe import json_schema
from unbroken.config.documents import bundled_configs, read_document
from unbroken.gpus import GPUS
from unbroken.planning.forecast import Cluster, forecast
from unbroken.recipes import LAUNCHERS, recipes, write_recipe


def llama(width, inner, layers, heads, key_heads, vocabulary, tied):
    shape = {"hidden_size": width, "intermediate_size": inner, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return "llama", shape | {
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "tie_word_embeddings": tied,
    }


# The published shapes, since some of these models are gated.
SHAPES = {
    "HuggingFaceTB/SmolLM2-135M": llama(576, 1536, 30, 9, 3, 49152, True),
    "HuggingFaceTB/SmolLM3-3B": llama(2048, 11008, 36, 16, 4, 128256, True),
    "meta-llama/Llama-3.1-8B-Instruct": llama(4096, 14336, 32, 32, 8, 128256, False),
    "meta-llama/Llama-3.1-70B-Instruct": llama(8192, 28672, 80, 64, 8, 128256, False),
    "meta-llama/Llama-3.3-70B-Instruct": llama(8192, 28672, 80, 64, 8, 128256, False),
    "Qwen/Qwen3.5-9B": ("qwen3_5", {}),
    "Qwen/Qwen3-30B-A3B-Instruct-2507": ("qwen3_moe", {"num_hidden_layers": 48, "head_dim": 128}),
    "zai-org/GLM-4.5-Air": ("glm4_moe", {"head_dim": 128}),
    "google-bert/bert-base-uncased": ("bert", {}),
}
PLANNED = {
    file.stem: (GPUS[named[2]], int(named[1]))
    for file in bundled_configs().glob("*.yaml")
    if (named := re.search(r"unbroken plan \S+ --gpus (\d+) --gpu (\S+)", file.read_text()))
}


@pytest.mark.parametrize("name", sorted(PLANNED))
@pytest.mark.sample(3)
@pytest.mark.slow
def test_a_cluster_recipe_fits_the_hardware_that_it_names(tmp_path, name, tokenizer):
    from transformers import AutoConfig

    file, (gpu, gpus) = bundled_configs() / f"{name}.yaml", PLANNED[name]
    kind, shape = SHAPES[load_config(file).model.path]
    AutoConfig.for_model(kind, **shape).save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    elsewhere = {"model.path": tmp_path, "run_dir": tmp_path / "run", "data.train": "none.jsonl", "data.eval": None}
    planned = forecast(load_config(file, elsewhere), Cluster(gpus, gpu, 4, 2e9, 300))
    assert sum(planned.memory[planned.engine].values()) < gpu.memory_gib * 2**30
    billions = re.search(r"(\d+)b|lm(3)", name)
    assert planned.size.total / 1e9 == pytest.approx(int(billions[1] or billions[2]) if billions else 0.11, rel=0.1)


@pytest.mark.parametrize("name", [name for name in recipes() if name not in ("demo", *LAUNCHERS)])
def test_a_recipe_is_written_out_whole_and_fits_the_schema(tmp_path, name):
    file = write_recipe(name, tmp_path)
    assert load_config(file) == load_config(bundled_configs() / file.name)
    jsonschema.validate(read_document(file), json.loads((tmp_path / "unbroken.schema.json").read_text()))
    with pytest.raises(UserError, match="exists already"):
        write_recipe(name, tmp_path)


def test_the_schema_describes_keys_and_rejects_unknown_ones():
    assert "Hub id" in json_schema()["$defs"]["ModelConfig"]["properties"]["path"]["description"]
    with pytest.raises(jsonschema.ValidationError, match="batchsize"):
        jsonschema.validate(yaml.safe_load("train: {batchsize: 2}"), json_schema())
    assert len(PLANNED) == 13


@pytest.mark.slow
def test_the_demo_trains_from_a_wheel_away_from_the_checkout(tmp_path):
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"]
    subprocess.run([*pip, "--target", tmp_path / "site", bundled_configs().parent], check=True)
    environment = {
        "PYTHONPATH": str(tmp_path / "site"),
        "HF_HUB_OFFLINE": "1",
        "HOME": str(tmp_path),
        "PATH": "/usr/bin",
    }

    def run(*arguments):
        return subprocess.check_output(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, text=True, timeout=200
        )

    assert str(tmp_path) in run("-c", "import unbroken; print(unbroken.__file__)")
    project = tomllib.loads((bundled_configs().parent / "pyproject.toml").read_text())["project"]
    assert run("-m", "unbroken", "--version") == f"unbroken {project['version']}\n"
    run("-m", "unbroken", "init", "demo")
    output = run(
        "-m", "unbroken", "train", "demo.yaml", "train.max_steps=3", "engine.name=deepspeed", "engine.config=zero2"
    )
    assert "Finished at step 3" in output
    run("-m", "unbroken", "report", "demo/run")
