"""What plain transformers, in any version, makes of some folders: plain_reader.py OUTPUT TEXT FOLDER..."""

import sys

import torch
import transformers

CHAT = [{"role": "user", "content": "the red stone"}]


@torch.no_grad()
def read(folder, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    (name,) = transformers.AutoConfig.from_pretrained(folder).architectures
    options = {"dtype": torch.float32, "attn_implementation": "eager", "output_loading_info": True}
    model, loading = getattr(transformers, name).from_pretrained(folder, **options)
    assert not loading["missing_keys"], loading
    tokens = tokenizer(text)["input_ids"]
    outputs = model(input_ids=torch.tensor([tokens]), output_hidden_states=True)
    return {
        "version": transformers.__version__,
        "tokens": tokens,
        "stop": tokenizer.eos_token_id,
        "chat": tokenizer.chat_template and tokenizer.apply_chat_template(CHAT, tokenize=False),
        "logits": outputs.logits[0],
        "hidden": outputs.hidden_states[-1][0],
    }


if __name__ == "__main__":
    output, text, *folders = sys.argv[1:]
    torch.save([read(folder, text) for folder in folders], output)
