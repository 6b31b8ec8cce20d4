"""A program written for FlashInfer's SegmentGEMMWrapper, moved over by changing its import.

    python examples/from_flashinfer.py

It runs on the GPU if there is one, and on the CPU otherwise.
"""

import torch
from torch import Tensor

import segment_gemm as flashinfer  # was: import flashinfer


def check(label: str, y: Tensor, x: Tensor, lens: list[int], matrices: Tensor) -> None:
    """Compare with one fp32 product per segment; `matrices` is [segments, d_in, d_out]."""
    pairs = zip(x.split(lens), matrices, strict=True)
    expected = torch.cat([rows.float() @ matrix.float() for rows, matrix in pairs])
    torch.testing.assert_close(y.float(), expected, rtol=1e-3, atol=2e-3)
    print(f"{label}: {list(y.shape)}, largest error {(y.float() - expected).abs().max():.1e}")


def main() -> None:
    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    lens, d_in, d_out = [257, 3, 0, 40], 128, 256
    x = torch.randn(sum(lens), d_in, device=device).half()
    weights = (torch.randn(len(lens), d_out, d_in, device=device) * d_in**-0.5).half()

    # segment_gemm accepts the workspace and never uses it, so these 128 MB can go.
    workspace = torch.empty(128 << 20, dtype=torch.int8, device=device)
    wrapper = flashinfer.SegmentGEMMWrapper(workspace)

    # Segment i uses weights[i]. Column-major weights are [d_out, d_in], as in nn.Linear.
    y = wrapper.run(x, weights, len(lens), weight_column_major=True, seg_lens=torch.tensor(lens))
    check("seg_lens", y, x, lens, weights.mT)

    # Offsets on the device, row-major weights that segments share, and a given output.
    bank = weights.mT.contiguous()
    seg_indptr = torch.tensor([0, *lens], device=device).cumsum(0)
    weight_indices = torch.tensor([2, 0, 1, 2], device=device)
    wrapper.run(
        x,
        bank,
        len(lens),
        weight_column_major=False,
        out=y,
        seg_indptr=seg_indptr,
        weight_indices=weight_indices,
    )
    check("seg_indptr and weight_indices", y, x, lens, bank[weight_indices])


if __name__ == "__main__":
    main()
