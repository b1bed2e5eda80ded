"""What `unbroken generate` does, through plain transformers and peft."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import (
    MODEL_FOR_MASKED_LM_MAPPING,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)

from unbroken.distributed import World
from unbroken.errors import UserError, summarise
from unbroken.exporting.folder import export
from unbroken.models.files import adapters_base, has_tokenizer, locate, read_config, read_tokenizer
from unbroken.models.prompts import masked_tokens, prompt_tokens
from unbroken.models.skeleton import Architecture, position_limit
from unbroken.models.tensor_files import TensorFiles
from unbroken.runs.chain import checkpoint_at, rebuild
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
    with _as_files(name, request.trust_remote_code) as (folder, conversations):
        model, tokenizer, masked = _load(folder, request.trust_remote_code)
        if masked:
            return _fill(model, tokenizer, request.prompt)
        if (request.chat or request.system) and not tokenizer.chat_template:
            raise UserError(f"{name} has no chat template. Leave out --chat and --system.")
        usual = bool(tokenizer.chat_template) and (conversations or bool(request.system))
        tokens = prompt_tokens(
            tokenizer, request.prompt, usual if request.chat is None else request.chat, request.system
        )
        return _continue(model, tokenizer, tokens, request)


@contextmanager
def _as_files(name: str, trust_remote_code: bool) -> Iterator[tuple[Path, bool]]:
    """The model's folder, and whether it may have been trained on conversations."""
    if not (checkpoint := checkpoint_at(Location.of(name), "MODEL")):
        yield locate(name, "MODEL", weights=True).folder, True
        return
    config, sources = rebuild(checkpoint, trust_remote_code, "MODEL")
    with tempfile.TemporaryDirectory(prefix="unbroken-") as scratch:
        export(sources, config, checkpoint, _dtype(), Location.of(scratch) / "model", True, {}, World.alone())
        yield Path(scratch, "model"), sources.conversations


def _is_for_the_text_alone(adapter: Path) -> bool:
    """Return whether an adapter was made on a wrapper's language model, in a class of its own."""
    return any(key.startswith("base_model.model.model.layers.") for key in TensorFiles(adapter).shapes)


def _load(folder: Path, trust: bool) -> tuple[PreTrainedModel, PreTrainedTokenizerBase, bool]:
    base = adapters_base(str(folder))
    weights = locate(base[0], "the adapter's base model", base[1], weights=True).folder if base else folder
    config = read_config(weights, "MODEL", {}, trust)
    tokenizer = read_tokenizer(folder if has_tokenizer(folder) else weights, "MODEL", trust)
    masked = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not getattr(config, "is_decoder", False)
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
    return model.to("cuda" if torch.cuda.is_available() else "cpu").eval(), tokenizer, masked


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
    return tokenizer.decode(output[0, len(tokens) :], skip_special_tokens=True)


def _room(model: PreTrainedModel, tokens: list[int]) -> int | None:
    if (limit := position_limit(model)) and len(tokens) >= limit:
        raise UserError(f"The prompt has {len(tokens):,} tokens, and the model only {limit:,} positions.")
    return limit and limit - len(tokens)


def _listed(ids: int | list[int] | None) -> list[int]:
    if ids is None:
        return []
    if isinstance(ids, int):
        return [ids]
    return ids


def _dtype() -> torch.dtype:
    if torch.cuda.is_available() and torch.cuda.is_bf16_supported():
        return torch.bfloat16
    return torch.float32
