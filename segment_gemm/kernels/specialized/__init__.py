"""The warp-specialised Gluon kernel. Imported only on Triton releases known to compile it."""
