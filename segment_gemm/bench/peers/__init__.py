"""Other libraries' kernels, as contenders. Each is imported only when it runs."""
