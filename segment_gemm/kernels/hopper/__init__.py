"""The warp-specialised Gluon kernel.

Import `kernel` only where the scheduler has chosen it: Gluon's names differ between Triton
releases.
"""
