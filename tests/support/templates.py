"""Chat templates to test with: those that TRL ships, and small ones that each have one real template's quirk."""

import re
from importlib.util import find_spec
from pathlib import Path

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

_MARKER = re.compile(
    r"<\|[\w/:]+\|>|<\uff5c[^\uff5c]+\uff5c>|<\|\w+>|<\w+\|>|</?[a-z]+(?:[_:][a-z]+)*>|\[/?[A-Z][A-Z_]+\]"
)
# What the families' tokenizers name as EOS, where a template writes `eos_token` in place of a marker.
_EOS = "<|eos|>"
_ASKS = "{% if add_generation_prompt %}<|assistant|>{% endif %}"
_CALLS = "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}"


def each_turn(body, after=_ASKS):
    return "{% for m in messages %}" + body + "{% endfor %}" + after


QUIRKS = {
    "role_stops": each_turn("<|{{ m.role }}|>{{ m.content }}" + _CALLS),
    "checks_order": each_turn(
        "{% if m.role == 'tool' and not loop.previtem.tool_calls %}{{ raise_exception('no call') }}{% endif %}"
        "<|{{ m.role }}|>{{ m.content }}" + _CALLS + "<|end|>"
    ),
    "text_arguments": each_turn(
        "<|{{ m.role }}|>{{ m.content }}"
        "{% for call in m.tool_calls or [] %}{{ call.function.name + ' ' + call.function.arguments }}{% endfor %}"
        "<|end|>"
    ),
    "results_in_turn": each_turn(
        "{% if m.role == 'tool' %}{{ m.content }}<|/result|>"
        "{% elif m.role != 'assistant' %}<|user|>{{ m.content }}<|end|>"
        "{% else %}{% if loop.previtem.role != 'tool' %}<|assistant|>{% endif %}{{ m.content }}"
        + _CALLS
        + "{{ '<|result|>' if m.tool_calls else '<|end|>' }}{% endif %}",
        "{% if add_generation_prompt and messages[-1].role != 'tool' %}<|assistant|><think></think>{% endif %}",
    ),
    "cuts_thoughts": each_turn(
        "<|{{ m.role }}|>{{ m.content.split('</think>')[-1] }}<|end|>",
        "{% if add_generation_prompt %}<|assistant|><think>{% endif %}",
    ),
    "last_thought": each_turn(
        "<|{{ m.role }}|>{% if m.reasoning_content and loop.last %}<think>{{ m.reasoning_content }}</think>{% endif %}"
        "{{ m.content }}<|end|>"
    ),
    "system_last": each_turn(
        "{% if m.role != 'system' %}<|{{ m.role }}|>"
        "{% if loop.last and m.role == 'user' and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}"
        "{{ m.content }}<|end|>{% endif %}"
    ),
    "parts_only": each_turn("<|{{ m.role }}|>{% for part in m.content %}{{ part.text }}{% endfor %}<|end|>"),
    "documents": "{% for d in documents or [] %}<|system|>{{ d.text }}<|end|>{% endfor %}"
    + each_turn("<|{{ m.role }}|>{{ m.content }}<|end|>{% if enable_thinking is false %}!{% endif %}"),
    "no_markers": each_turn("{{ m.role }}: {{ m.content }}\n\n", "{% if add_generation_prompt %}assistant:{% endif %}"),
    "tagged": each_turn(
        "{% if m.role == 'assistant' %}{% generation %}<|assistant|>{{ m.content }}<|end|>\n{% endgeneration %}"
        "{% else %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endif %}"
    ),
}


def real_templates():
    folder = Path(find_spec("trl").origin).parent / "chat_templates"
    return {file.stem: file.read_text() for file in sorted(folder.glob("*.jinja"))}


def tokenizer_for(template):
    """A tokenizer of bytes, in which whatever looks like one of the template's markers is a token."""
    core = Tokenizer(models.BPE({c: n for n, c in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    core.decoder = decoders.ByteLevel()
    roles = [f"<|{role}|>" for role in ("system", "user", "assistant", "tool", "end")]
    core.add_special_tokens(sorted({"<|bos|>", _EOS, *roles, *_MARKER.findall(template or "")}))
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<|bos|>", eos_token=_EOS, chat_template=template)
