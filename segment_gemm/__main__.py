"""`python -m segment_gemm`."""

import sys

from segment_gemm.cli import main

if __name__ == "__main__":
    sys.exit(main())
