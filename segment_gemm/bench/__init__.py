"""The benchmark behind `segment-gemm bench`. A new job is one module and one entry in `JOBS`."""

from segment_gemm.bench.jobs import (
    contiguous,
    gemm,
    linear,
    lora,
    masked,
    moe,
    moe4,
    moe_lora,
    training,
    weight_list,
)

JOBS = {
    job.name: job
    for job in (
        gemm.JOB,
        gemm.FP8_JOB,
        masked.JOB,
        masked.FP8_JOB,
        contiguous.JOB,
        contiguous.FP8_JOB,
        training.JOB,
        weight_list.JOB,
        lora.JOB,
        linear.JOB,
        linear.PADDED_JOB,
        linear.QUANTIZED_JOB,
        moe.JOB,
        moe.FP8_JOB,
        moe4.JOB,
        moe4.FP8_ROWS_JOB,
        moe_lora.JOB,
    )
}
