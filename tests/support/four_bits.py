"""bitsandbytes as the oracle for NF4."""

import sys

import pytest
import torch

from tests.support import tiny

with pytest.MonkeyPatch.context() as offline:
    offline.setitem(sys.modules, "kernels", None)  # or, on some CPUs, importing it asks the Hub for a kernel
    from bitsandbytes import functional as bnb

from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.pytorch_utils import Conv1D


def rounded(weight):
    codes, state = bnb.quantize_4bit(weight.detach().flatten(), blocksize=64, quant_type="nf4")
    return bnb.dequantize_4bit(codes, state).view(weight.shape)


@torch.no_grad()
def round_blocks(model):
    """Round the linear layers and the experts of the language model's blocks."""
    for path, module in model.named_modules():
        if (".layers." in path or ".h." in path) and not any(word in path for word in ("vis", "audio")):
            for parameter in module.parameters(recurse=False):
                if isinstance(module, Conv1D) and parameter.ndim == 2:
                    parameter.copy_(rounded(parameter.T).T)
                elif parameter.ndim == (2 if type(module) is torch.nn.Linear else path.endswith("experts") * 3):
                    parameter.copy_(rounded(parameter))
    return model


def save_rounded(base, folder):
    round_blocks(AutoModelForCausalLM.from_pretrained(base)).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder


def load(folder, **settings):
    """It is left in training mode: in evaluation, some CPUs repack the weights for good, and round to bf16."""
    usual = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "float32"}
    config = BitsAndBytesConfig(**usual | settings)
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=config, device_map="cpu").train()


def publish(base, folder, **settings):
    load(base, **settings).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return folder
