import re

import pytest

from tests.config import manual
from tests.config.manual import MANUAL, up_to_date
from unbroken import Config, UserError, load_config
from unbroken.config import dump_config, explain
from unbroken.config.describe import WRITTEN_BY_THE_RUN
from unbroken.config.documents import bundled_configs
from unbroken.config.explain import keys_of
from unbroken.storage import checksummed_json, parse_checksummed

MINIMAL = "run_dir: out\nmodel:\n  path: m\ndata:\n  train: d.jsonl\n"


@pytest.fixture
def file(tmp_path):
    (tmp_path / "job.yaml").write_text(MINIMAL)
    return tmp_path / "job.yaml"


def test_three_keys_are_enough(file):
    config = load_config(file)
    assert (config.batch_size, config.optimizer.lr, config.engine.name, config.checkpoint.every_minutes) == (
        16,
        "auto",
        "fsdp",
        15,
    )


@pytest.mark.parametrize("needs_it", [{"eval.patience": 2}, {"checkpoint.keep_best": "eval_loss"}])
def test_a_mapping_may_leave_the_evaluation_data_to_be_passed_in_memory(needs_it):
    assert load_config({"run_dir": "a", **needs_it}).best_metric == "eval_loss"


def test_overrides_beat_the_file_which_beats_its_base(file, tmp_path):
    (tmp_path / "sub").mkdir()
    child = tmp_path / "sub/child.yaml"
    child.write_text("extends: ../job.yaml\nseed: 1\nmodel:\n  init: scratch\noptimizer:\n  lr: 3e-4\ntrain:\n")
    config = load_config(child, ["seed=2", "optimizer.betas=[0.8, 0.9]", "model.overrides.rms_norm_eps=1e-6"])
    assert (config.seed, config.model.path, config.model.init, config.optimizer.lr) == (2, "m", "scratch", 3e-4)
    assert (config.optimizer.betas, config.model.overrides) == ((0.8, 0.9), {"rms_norm_eps": 1e-6})


@pytest.mark.parametrize("text", ["007", "no", "2026-01-01", "*.jsonl", "run #2", "a: b", "a=b", "$HOME/é"])
def test_text_stays_text_through_an_override_and_the_saved_config(file, text):
    config = load_config(file, [f"run_dir={text}"])
    assert config.run_dir == text
    file.write_text(dump_config(config), encoding="utf-8")
    assert load_config(file) == config


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_reads_the_same(file, encoding):
    clean = load_config(file)
    file.write_bytes(MINIMAL.replace("\n", "\r\n").encode(encoding))
    assert load_config(file) == clean


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["train.batchsize=4"], "train.batchsize: unknown key. Did you mean train.batch_size?"),
        (["train.lr=1"], "Did you mean optimizer.lr?"),
        (["optimizer.learning_rate=1"], "Here that is optimizer.lr,"),
        (["lora_r=8"], "lora_r: unknown key. Here that is model.lora.r."),
        (["report_to=wandb"], "Here that is tracking.wandb,"),
        (["train.micro_batch_size=2"], "which is a device's batch times the accumulation steps"),
        (["cutoff_len=2048"], "Here that is data.max_length."),
        (["train.batch_size=1000000000"], "train.batch_size: got 1000000000, but it should be less than or equal to"),
        ([f"train.batch_tokens={10**30}"], "train.batch_tokens: got 1000"),
        ([f"train.max_steps={10**30}"], "train.max_steps: got 1000"),
        (["train.epochs=1e30"], "train.epochs: got 1e+30"),
        ([f"data.skip=[[0, {10**30}]]"], "data.skip: got 1000"),
        (["model.lora.r=100000000"], "model.lora.r: got 100000000"),
        (["optimiser.lr=1"], "Did you mean optimizer?"),
        (["train.batch_size=0"], "train.batch_size: got 0, but it should be greater than 0."),
        (["train.batch_size=true"], "train.batch_size: "),
        (["train.micro_batch_tokens=lots"], "should be a valid integer, or should be 'auto'."),
        (["engine=fsdp"], "engine: this is a section"),
        (["model=null"], "model.path: this key is required."),
        (["train.batch_size=4", "train.batch_tokens=2048"], "both set"),
        (["train.compile=true", "train.activation_checkpointing=selective"], "set that to true"),
        (["seed"], "key=value"),
    ],
)
def test_a_wrong_setting_is_named(file, overrides, message):
    with pytest.raises(UserError, match=re.escape(message)):
        load_config(file, overrides)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MINIMAL + "model:\n  path: other\n", "line 6: not valid YAML: the key model appears twice"),
        ("run_dir: a\n\tseed: 1\n", "line 2: not valid YAML"),
        ("", "expected settings"),
        ("extends: job.yaml\n", "extends itself"),
        ("extends: gone.yaml\n", "gone.yaml: No such file"),
    ],
)
def test_a_broken_file_is_named(file, text, message):
    file.write_text(text)
    with pytest.raises(UserError, match=message):
        load_config(file)


def test_every_shipped_recipe_is_valid():
    recipes = list(bundled_configs().glob("*.yaml"))
    assert recipes
    assert all(isinstance(load_config(recipe), Config) for recipe in recipes)


def test_every_key_is_documented():
    manual = MANUAL.read_text()
    assert manual == up_to_date(manual), "run `make docs`"
    keys = set(keys_of(Config))
    # A source's keys are listed once, for data.train and data.eval alike.
    keys = {re.sub(r"^data\.(train|eval)\.", "", key) for key in keys}
    leaves = {key for key in keys if not any(other.startswith(f"{key}.") for other in keys)}
    leaves -= {key for key in leaves if key.startswith(WRITTEN_BY_THE_RUN) or f"data.{key}" in leaves}
    assert leaves - set(re.findall(r"^\| `([\w.]+)", manual, re.MULTILINE)) == set()


@pytest.mark.parametrize("key", ["model.overrides.limits", "model.lora.alpha_pattern"])
def test_infinity_in_a_key_of_no_fixed_type_is_saved_as_it_is(shop, key):
    config = load_config(shop.file, {key: {"upper": [0.0, float("inf")]}})
    (shop.folder / "saved.yaml").write_text(dump_config(config))
    assert load_config(shop.folder / "saved.yaml") == config
    assert parse_checksummed(checksummed_json(config.public())) == config.public() == config.model_dump(mode="json")


def test_an_evaluation_set_loses_its_credentials_whatever_its_name():
    link = "https://user:secret@example.com/rows.jsonl"
    data = {"train": "a.txt", "eval": {"prompts": link}}
    config = Config.model_validate({"model": {"path": "m"}, "data": data, "run_dir": "r", "eval": {"prompts": [link]}})
    assert "secret" not in str(config.public()["data"])
    assert config.public()["eval"]["prompts"] == [link]


def test_the_table_of_other_trainers_keys_names_real_ones_and_is_in_the_manual():
    named = {key for row in explain.ROWS for key in re.findall(r"`([\w.]+)", row.here)}
    assert named - set(keys_of(Config)) == set()
    assert manual.with_peer_keys(text := manual.PEERS.read_text()) == text
