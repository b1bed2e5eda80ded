"""The real training step on fake CUDA tensors, which have shapes and no values. All that it reports is modelled."""
