"""The plain PyTorch reference of each kernel: the CPU path, and what the kernels are held to."""
