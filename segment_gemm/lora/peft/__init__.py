"""Reads PEFT's adapter files: the config, the keys and the tensors."""
