"""The benchmark behind `segment-gemm bench`. A new job is one module and one entry in `JOBS`."""

from segment_gemm.bench import gemm, lora, moe

JOBS = {job.name: job for job in (gemm.JOB, lora.JOB, moe.JOB)}
