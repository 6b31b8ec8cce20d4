"""Expert and tensor parallelism on torch.distributed."""
