"""Checkpoints that know no engine: ranges of flattened tensors in safetensors files, and a manifest written last."""
