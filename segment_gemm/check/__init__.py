"""Checks the kernels on the device that is present, for `segment-gemm check` and the plug-ins."""
