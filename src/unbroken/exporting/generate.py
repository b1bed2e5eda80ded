"""What `unbroken generate` does, through plain transformers and peft. A 4-bit base stays in 4 bits."""

import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    GenerationConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from unbroken.checkpoint.read import TrainedWeights
from unbroken.config.schema import ModelConfig
from unbroken.distributed import World
from unbroken.errors import UserError, summarise
from unbroken.exporting.folder import export
from unbroken.models import nf4
from unbroken.models.build.files import adapters_base, head_of, locate, read_config
from unbroken.models.build.head import has_a_head
from unbroken.models.build.meta_model import Architecture, materialise, move_buffers, position_limit, stored_buffers
from unbroken.models.build.start import StartingModel
from unbroken.models.build.tokenizer_files import has_tokenizer, read_tokenizer
from unbroken.models.build.vocabulary import masked_tokens, prompt_tokens, saved_eos_ids
from unbroken.models.nf4.formats import was_trained_over_nf4
from unbroken.models.transforms import Kernels, Recipe, group_experts, pack_quantized
from unbroken.models.weights.tensor_files import TensorFiles
from unbroken.runs.chain import checkpoint_at, rebuild
from unbroken.shards import TensorSource
from unbroken.storage import Location

_FILLS_SHOWN = 5


@dataclass(frozen=True)
class GenerateOptions:
    """A `temperature` of 0 is greedy. With `chat` None, the prompt is a chat if the model takes one."""

    prompt: str
    chat: bool | None = None
    system: str | None = None
    max_new_tokens: int = 128
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    seed: int = 0
    trust_remote_code: bool = False


def generate(name: str, request: GenerateOptions) -> str:
    with _loaded(name, request.trust_remote_code) as (model, tokenizer, masked, conversations):
        if masked and not has_a_head(model):
            return _fill(model, tokenizer, request.prompt)
        if (request.chat or request.system) and not tokenizer.chat_template:
            raise UserError(f"{name} has no chat template. Leave out --chat and --system.")
        chat = request.chat
        if chat is None:
            chat = bool(tokenizer.chat_template) and (conversations or bool(request.system))
        if has_a_head(model):
            return _scores(model, tokenizer, request, chat)
        tokens = prompt_tokens(tokenizer, request.prompt, chat, request.system)
        return _continue(model, tokenizer, tokens, request)


@contextmanager
def _loaded(name: str, trust: bool) -> Iterator[tuple[PreTrainedModel, PreTrainedTokenizerBase, bool, bool]]:
    """Yield the model, its tokenizer, whether it fills masks, and whether it may have been trained on chats."""
    if not (checkpoint := checkpoint_at(Location.of(name), "MODEL")):
        loaded = _load(locate(name, "MODEL", weights=True).folder, trust)
        yield *loaded, not loaded[0].config.problem_type  # a classifier seldom is
        return
    config, sources = rebuild(checkpoint, trust, "MODEL")
    start = sources.starting_model(config)
    if start.is_quantized:
        model = _as_trained(start, TrainedWeights(checkpoint, start.weights()), start.eos_ids)
        yield model, start.tokenizer, start.masked, sources.conversations
        return
    with tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:
        export(sources, config, [checkpoint], _dtype(), Location.of(scratch) / "model", True, {}, World.alone())
        yield *_load(Path(scratch, "model"), trust), sources.conversations


@torch.no_grad()
def _as_trained(start: StartingModel, weights: TensorSource, stops: list[int]) -> PreTrainedModel:
    """Build a quantized model as training does. transformers may lack its format, and in 16 bits it may not fit."""
    fused = torch.cuda.is_available() and nf4.fused_is_right(_device(), _dtype())
    model = start.meta_model()
    recipe = Recipe(fast=False, kernels=Kernels(fused_nf4=fused), dtype=_dtype())
    pack_quantized(model, recipe)
    group_experts(model, recipe)
    for parameter in model.parameters():
        materialise(parameter, _device(), _dtype())
    move_buffers(model, _device())
    for name, tensor in (dict(model.named_parameters()) | stored_buffers(model)).items():
        tensor.copy_(weights.read(name, 0, tensor.numel()).view(tensor.shape))
    if model.can_generate():
        if (start.folder / "generation_config.json").is_file():
            model.generation_config = GenerationConfig.from_pretrained(start.folder)
        model.generation_config.eos_token_id = stops
    return model.eval()


def _is_for_the_text_alone(adapter: Path) -> bool:
    """Return whether an adapter was made on a wrapper's language model, in a class of its own."""
    return any(key.startswith("base_model.model.model.layers.") for key in TensorFiles(adapter).shapes)


def _load(folder: Path, trust: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, bool]:
    base = adapters_base(str(folder))
    weights = locate(base[0], "the adapter's base model", base[1], weights=True).folder if base else folder
    config = read_config(weights, "MODEL", {}, trust)
    tokenizer_folder = folder if has_tokenizer(folder) else weights
    tokenizer = read_tokenizer(tokenizer_folder, "MODEL", trust)
    masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
    settings = ModelConfig(path=str(weights), trust_remote_code=trust)
    if was_trained_over_nf4(folder):
        settings = settings.model_copy(update={"adapter": str(folder), "quantize": "nf4"})
    adapter = folder if base else None
    start = StartingModel(
        settings, weights, tokenizer_folder, adapter, masked, False, seed=0, key="MODEL", head=head_of(weights)
    )
    if start.is_quantized or start.is_published_with_scales or start.head:
        start.check()
        return _as_trained(start, start.weights(), saved_eos_ids(folder, config)), tokenizer, masked
    family = Architecture(config, masked, knows_wrappers=not (base and _is_for_the_text_alone(folder))).family
    try:
        model = family.from_pretrained(weights, dtype=_dtype(), trust_remote_code=trust)
    except (OSError, ValueError) as error:
        raise UserError(f"MODEL: cannot load {weights} as a language model: {summarise(error)}") from error
    if base:
        from peft import PeftModel

        if len(tokenizer) > model.get_input_embeddings().num_embeddings:
            model.resize_token_embeddings(len(tokenizer))
        model = PeftModel.from_pretrained(model, folder).merge_and_unload()
    return model.to(_device()).eval(), tokenizer, masked


@torch.no_grad()
def _scores(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, request: GenerateOptions, chat: bool) -> str:
    """Give a classifier's likeliest labels for the prompt, or its one score."""
    inputs = tokenizer(request.prompt)["input_ids"]
    if chat:
        said = {"system": request.system, "user": request.prompt}
        messages = [{"role": role, "content": text} for role, text in said.items() if text is not None]
        inputs = tokenizer.apply_chat_template(messages)["input_ids"]
    _room(model, inputs)
    outputs = model(torch.tensor([inputs], device=model.device)).logits[0].float()
    if len(outputs) == 1:
        return f"{outputs.item():.6g}"
    best = outputs.softmax(-1).topk(min(_FILLS_SHOWN, len(outputs)))
    labels = [model.config.id2label[number] for number in best.indices.tolist()]
    return "  ".join(f"{label} {chance:.1%}" for label, chance in zip(labels, best.values.tolist(), strict=True))


@torch.no_grad()
def _fill(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: str) -> str:
    tokens, places = masked_tokens(tokenizer, prompt)
    _room(model, tokens)
    best = model(torch.tensor([tokens], device=model.device)).logits[0, places].float().softmax(-1).topk(_FILLS_SHOWN)
    lines = []
    for place, choices, chances in zip(places, best.indices.tolist(), best.values.tolist(), strict=True):
        tokens[place] = choices[0]
        lines.append(
            "  ".join(f"{tokenizer.decode([t]).strip()} {p:.1%}" for t, p in zip(choices, chances, strict=True))
        )
    return "\n".join([tokenizer.decode(tokens, skip_special_tokens=True), *(f"  {line}" for line in lines)])


def _continue(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, tokens: list[int], request: GenerateOptions
) -> str:
    torch.manual_seed(request.seed)
    inputs = torch.tensor([tokens], device=model.device)
    samples = request.temperature > 0
    sampling = {"temperature": request.temperature, "top_p": request.top_p, "top_k": request.top_k} if samples else {}
    stops = [*_listed(model.generation_config.eos_token_id), *_listed(tokenizer.eos_token_id)]
    output = model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=min(request.max_new_tokens, _room(model, tokens) or request.max_new_tokens),
        do_sample=samples,
        eos_token_id=stops or None,
        **sampling,
    )
    new = output[0, len(tokens) :].tolist()
    if len(new) == request.max_new_tokens and new[-1] not in stops:
        print(f"The text is cut off at --max-new-tokens {request.max_new_tokens}.", file=sys.stderr)
    return tokenizer.decode(new, skip_special_tokens=True)


def _room(model: PreTrainedModel, tokens: list[int]) -> int | None:
    """Return how many positions the prompt leaves, or None if there is no limit. Raise if it leaves none."""
    if (limit := position_limit(model)) and len(tokens) >= limit:
        raise UserError(f"The prompt has {len(tokens):,} tokens, and the model only {limit:,} positions.")
    return limit and limit - len(tokens)


def _listed(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    if isinstance(ids, int):
        return [ids]
    return ids


def _device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def _dtype() -> torch.dtype:
    if torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float32
