"""A user's prompt as the tokens that the model is given."""

from typing import Any

from transformers import PreTrainedTokenizerBase

from unbroken.data.chat import ChatTemplate
from unbroken.errors import UserError


def prompt_tokens(
    tokenizer: PreTrainedTokenizerBase,
    text: str,
    chat: bool,
    system: str | None = None,
    template_arguments: dict[str, Any] | None = None,
) -> list[int]:
    """Tokenise a prompt to be continued: as the user's turn of a chat, or as text with nothing to end it."""
    if chat:
        messages = [{"role": "user", "content": text}]
        if system:
            messages.insert(0, {"role": "system", "content": system})
        text = ChatTemplate(tokenizer).render(messages, template_arguments or {}, generation_prompt=True)
        return list(tokenizer(text, add_special_tokens=False)["input_ids"])
    tokens = list(tokenizer(text)["input_ids"])
    if tokens[-1:] == [tokenizer.eos_token_id]:
        tokens.pop()
    if tokens:
        return tokens
    for stand_in in (tokenizer.bos_token_id, tokenizer.eos_token_id):
        if stand_in is not None:
            return [stand_in]
    raise UserError("The prompt is empty, and the tokenizer has no token to stand in for it.")


def masked_tokens(tokenizer: PreTrainedTokenizerBase, text: str) -> tuple[list[int], list[int]]:
    """Return the tokens and the places of the masks. `[MASK]` stands for the tokenizer's own mask token."""
    tokens = list(tokenizer(text.replace("[MASK]", tokenizer.mask_token))["input_ids"])
    if not (places := [place for place, token in enumerate(tokens) if token == tokenizer.mask_token_id]):
        raise UserError(f"This model fills masks, and the prompt {text!r} has no [MASK].")
    return tokens, places
