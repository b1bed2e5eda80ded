"""The other programs that read an export, as `make readers` installs them. Each runs in a process of its own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

ROOT = Path(__file__).parents[2]
READERS = Path(os.environ.get("TEST_READERS", ROOT / ".venv/readers"))
LLAMA_CPP = READERS / "llama.cpp/bin"
needs_readers = pytest.mark.skipif(not (READERS / ".installed").exists(), reason="`make readers` has not been run")

# The converter takes one folder, and its imports take longer than its work.
_CONVERT = """
import runpy, sys
main = runpy.run_path(sys.argv[1])["main"]
for folder in sys.argv[2:]:
    sys.argv = ["convert_hf_to_gguf.py", folder, "--outtype", "f32", "--outfile", f"{folder}.gguf"]
    main()
"""
# llama.cpp would otherwise hold keys and values in 16 bits.
_IN_FP32 = ["--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off", "--threads", "2"]


def _run(command, **variables):
    result = subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, timeout=280)
    output = (result.stdout + result.stderr).decode(errors="replace")
    assert result.returncode == 0, output[-3000:]
    return output


def python_with(libraries, *arguments):
    """Run Python with these folders of `READERS` before its own libraries, and return what it prints."""
    path = os.pathsep.join(map(str, [*(READERS / name for name in libraries), ROOT / "src", ROOT]))
    return _run([sys.executable, *arguments], PYTHONPATH=path, HF_HUB_OFFLINE="1")


def convert(folders):
    """Write each folder as a GGUF beside it."""
    python_with(["gguf", "transformers4"], "-c", _CONVERT, LLAMA_CPP / "convert_hf_to_gguf.py", *folders)


def llama_cpp(program, folder, *arguments):
    return _run([LLAMA_CPP / program, "--model", f"{folder}.gguf", *_IN_FP32, *arguments])


def tokens_by_llama_cpp(folder, text):
    output = _run([LLAMA_CPP / "llama-tokenize", "--model", f"{folder}.gguf", "--prompt", text, "--ids"])
    return json.loads(output.partition("\n")[0])


def logits_by_llama_cpp(folder, text):
    """Return those after the last token. This program takes special tokens as text."""
    output = Path(f"{folder}-logits")
    llama_cpp("llama-debug", folder, "--prompt", text, "--save-logits", "--logits-output-dir", output)
    return torch.from_numpy(np.fromfile(output / f"llamacpp-{folder.name}.bin", np.float32))


def states_by_llama_cpp(folder, text):
    """Return an encoder's last hidden states."""
    options = ["--pooling", "none", "--embd-normalize", "-1", "--embd-output-format", "array"]
    output = llama_cpp("llama-embedding", folder, "--prompt", text, *options)
    return torch.tensor(json.loads(re.search(r"^\[\[.*?\]\]", output, re.MULTILINE | re.DOTALL)[0]))
