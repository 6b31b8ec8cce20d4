"""The `segment-gemm` command."""

import argparse
import importlib.metadata
import json
import os
import platform
import re
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

import segment_gemm as sg
from segment_gemm import scheduler
from segment_gemm.bench import JOBS, measure, model_config, model_jobs, report, runner
from segment_gemm.bench.jobs import gemm
from segment_gemm.bench.model_jobs import Setup, Suite
from segment_gemm.bench.workloads import Gemm
from segment_gemm.check import runner as checker
from segment_gemm.check.cases import cases_for
from segment_gemm.runtime import devices, tuning_file
from segment_gemm.scheduler.gpus import has_run_tests

BACKENDS = ("auto", "sm90", "sm80", "torch")


def _device(requested: str | None) -> torch.device:
    """The device asked for, or else the GPU if the kernels can run on it."""
    has_gpu = torch.cuda.is_available()
    if requested == "cuda" and not has_gpu:
        raise ValueError(f"--device cuda was given, but torch {torch.__version__} sees no GPU")
    if requested == "cuda" or (
        requested is None and has_gpu and torch.cuda.get_device_capability() >= (8, 0)
    ):
        return torch.device("cuda", torch.cuda.current_device())
    return torch.device("cpu")


def _versions() -> dict[str, str]:
    triton = next(iter(importlib.metadata.distributions(name="triton")), None)
    return {
        "segment_gemm": sg.__version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "triton": triton.version if triton else "not installed",
        "cuda": torch.version.cuda or "not in this build of torch",
    }


def _info(args: argparse.Namespace) -> int:
    for name, version in _versions().items():
        print(f"{name:<13} {version}")
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    for device in [*gpus, torch.device("cpu")]:
        facts = devices.facts(device)
        parts = [facts.name]
        if facts.capability:
            parts.append(f"sm{facts.capability}, {facts.sms} SMs")
            parts.append(f"{facts.shared_memory // 1024} KiB of shared memory a CTA")
            parts.append(f"Gluon kernel {'usable' if facts.gluon else 'not usable'}")
        print(f"{device!s:<13} {', '.join(parts)}")
        print(f"{'  paths':<13} {', '.join(scheduler.usable_paths(facts))}")
        if facts.cuda:
            has = "has" if has_run_tests(facts.name) else "has never"
            print(f"{'  tested':<13} this kind of card {has} run the project's tests")
    return 0


def _check_folder(path: Path | None) -> None:
    if path and not path.parent.is_dir():
        raise ValueError(f"cannot write {path}: the folder {path.parent} does not exist")
    if path and path.is_dir():
        raise ValueError(f"cannot write {path}: it is a folder")


def _check(args: argparse.Namespace) -> int:
    _check_folder(args.json)
    device, workers = _device(args.device), min(os.cpu_count() or 1, 16)
    facts = devices.facts(device)
    scheduler.path_for("auto", facts)  # raises for a GPU that has no kernels
    if facts.cuda:  # each worker has a CUDA context
        workers = min(workers, torch.cuda.get_device_properties(device).total_memory // 2**32 + 1)
    results = checker.run(cases_for(facts), str(device), args.workers or workers)
    print(checker.report(results), end="\n\n")
    _info(args)
    if args.json:
        saved = {"device": facts.name, "versions": _versions()}
        cases = [result._asdict() for result in results]
        args.json.write_text(json.dumps({**saved, "cases": cases}, indent=1) + "\n")
    return int(any(result.fault for result in results))


def _tune(args: argparse.Namespace) -> int:
    _check_folder(out := args.out.resolve())
    if not os.access(out.parent, os.W_OK) or (out.exists() and not out.is_file()):
        raise ValueError(f"cannot write {out}: it should be a plain file, in a writable folder")
    setup = Setup(args.model, model_config.load(args.model), **_model_options(args))
    if not (facts := devices.facts(device := _device(None))).cuda:
        raise ValueError("tune times the kernels, so it needs a GPU of compute capability 8.0 up")
    if facts.invariant:
        raise ValueError("batch-invariant calls take no tuned choices; turn that mode off")
    from segment_gemm.tune import cases, search  # they import Triton

    results = search.tune([*cases.layers_of(setup, facts)], device, setup.tokens)
    layers = {name: [each.steps for each in results[name] if each.steps] for name in results}
    tuning_file.write(out, tuning_file.TuningFile(facts.name, facts.sms, layers))
    print(search.report(results))
    print(f"To use it, set SEGMENT_GEMM_TUNING={shlex.quote(str(out))}")
    return int(any(each.fault for own in results.values() for each in own))


def _demo(args: argparse.Namespace) -> int:
    device = _device(args.device)
    rows, width = (4096, 2048) if device.type == "cuda" else (512, 256)
    load = Gemm("demo", "compute", rows, groups=8, d_in=width, d_out=width, skew=1.5)
    with measure.side_stream(device):
        inputs = gemm.inputs(load, device)
        x, weights = inputs.copies[0][:2]
        choice = sg.explain(x, weights, load.groups, True, backend=args.backend)
        print(f"device    {devices.facts(device).name}")
        print(f"problem   x {list(x.shape)}, weights {list(weights.shape)}, {x.dtype}")
        print(f"segments  {load.seg_lens()}")
        print(f"path      {choice}", flush=True)

        calls = [gemm.ours(*operands, backend=args.backend) for operands in inputs.copies]
        calls[0].run()
        error = measure.worst_row_error(calls[0].output(), inputs.reference)
        correct = error <= measure.TOLERANCE
        print(
            f"error     {error:.1e} in the worst row, against fp32: {'ok' if correct else 'WRONG'}"
        )
        if not correct:
            return 1
        us = measure.call_us([call.run for call in calls], device)
    print(f"time      {us:.1f} us a call, {load.flops() / us / 1e6:.3g} TFLOP/s")
    return 0


def _model_options(args: argparse.Namespace) -> dict[str, Any]:
    names = *model_jobs.LIMITS, "experts"
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def _saved_results(args: argparse.Namespace, path: Path) -> tuple[dict[str, Any], Suite]:
    if (
        args.device
        or args.backend != "auto"
        or args.passes != 1
        or args.spacer
        or args.batch_invariant
        or args.model is not None
    ):
        raise ValueError(
            "--from runs nothing, so it takes no --device, --backend, --passes, --spacer, "
            "--batch-invariant or --model"
        )
    results = report.load(path)
    cases = results["cases"]
    results["cases"] = {name: cases[name] for name in cases if args.only.search(name)}
    jobs, notes = [JOBS[name] for name in dict.fromkeys(args.job or JOBS)], list[str]()
    if "model" in results:
        try:
            setup = Setup(**results["model"])
        except TypeError as error:
            raise ValueError(f"{path}: 'model' is malformed: {error}") from None
        jobs, notes = model_jobs.suite(setup, results["device"] == report.CPU, args.job)
    if not args.job:
        held = {name.partition("/")[0] for name in results["cases"]}
        jobs = [job for job in jobs if job.name in held] or jobs
    return results, Suite(jobs, notes)


def _new_results(args: argparse.Namespace) -> tuple[dict[str, Any], Suite]:
    device, setup = _device(args.device), None
    on_gpu = device.type == "cuda"
    if args.spacer and not (on_gpu and args.passes):
        raise ValueError("--spacer changes how a GPU is timed, and this run times nothing on a GPU")
    jobs, notes = [JOBS[name] for name in dict.fromkeys(args.job or ["gemm"])], list[str]()
    if args.model is not None:
        config = model_config.load(args.model)
        setup = Setup(args.model, config, args.job or (), **_model_options(args))
        jobs, notes = model_jobs.suite(setup, not on_gpu)
    selected = runner.select(jobs, device, args.backend, args.only)
    if args.batch_invariant:
        selected = runner.in_both_modes(selected)
    jobs = [job for job in jobs if any(case.job is job for case in selected)]
    if setup:
        adapted = {job.name for job in jobs} & {*model_jobs.ADAPTED, "moe-lora"}
        if (args.rank or args.adapters) and not adapted:
            raise ValueError("--rank and --adapters are for the jobs with adapters; none runs")
        if args.experts and len(adapted) == len(jobs):
            raise ValueError("--experts is for the moe job, which does not run")
        for case in selected:
            model_jobs.check_fits(case.name.rpartition("/")[0], case.workload, device)
    results = {
        "device": torch.cuda.get_device_name(device) if on_gpu else report.CPU,
        "torch": str(torch.__version__),
        "versions": _versions() | (runner.library_versions(jobs) if on_gpu else {}),
        "backend": args.backend,
        **({"model": vars(setup)} if setup else {}),
        "cases": {},
    }
    for cases in runner.run(selected, device, args.passes, spacer=args.spacer):
        results["cases"] = cases
        if args.json:  # after every case, so that an interrupted run keeps what it measured
            args.json.write_text(json.dumps(results, indent=1) + "\n")
    return results, Suite(jobs, notes)


def _bench(args: argparse.Namespace) -> int:
    _check_folder(args.json)
    _check_folder(args.plot)
    if args.plot:
        # Imported before the run, so that a missing matplotlib does not cost a whole benchmark.
        from segment_gemm.bench import plot

        plot.check_format(args.plot)
    if args.model is None and (given := _model_options(args)):
        raise ValueError(f"--{next(iter(given))} is an option of --model, which was not given")
    runs = [(path.name, *_saved_results(args, path)) for path in args.saved or ()]
    runs, tables = runs or [("", *_new_results(args))], []
    for at, (name, results, (jobs, notes)) in enumerate(runs):
        print("\n" * bool(at) + report.document(results, jobs, notes, name if runs[1:] else None))
        title = f"on {results['device']}"
        tables += [(f"segment_gemm, job {j.name}, {title}", report.rows(results, j)) for j in jobs]
    if args.plot:
        plot.draw(tables, args.plot)
    failed = (report.any_of_ours_failed(each, job) for _, each, suite in runs for job in suite.jobs)
    return int(any(failed))


def _regex(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


def _whole(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"must be a whole number from 0 up, not {text!r}")
    return int(text)


def _add_model(add: Callable[..., object], tokens: str, required: bool) -> None:
    source, tokens = "a folder, its config.json, or a Hub id", f"batch sizes; default: {tokens}"
    add("--model", metavar="FOLDER_OR_HUB_ID", required=required, help=source)
    add("--tokens", type=_whole, nargs="+", action="extend", metavar="N", help=tokens)
    add("--tp", type=_whole, metavar="N", help="time one of N tensor-parallel ranks; default: 1")
    add("--rank", type=_whole, metavar="R", help=f"of each slot; default: {Setup.rank}")
    add("--adapters", type=_whole, metavar="N", help=f"slots; default: {Setup.adapters}")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="segment-gemm", description="Grouped GEMM for PyTorch.")
    parser.add_argument("--version", action="version", version=f"%(prog)s {sg.__version__}")
    commands = parser.add_subparsers(dest="command", required=True)
    demo = commands.add_parser("demo", help="run a ragged batch, check it and time it")
    info = commands.add_parser("info", help="print versions, devices and usable paths")
    check = commands.add_parser("check", help="compare every kernel and format with fp32")
    bench = commands.add_parser("bench", help="time the kernels beside the installed peers")
    tune = commands.add_parser("tune", help="find a model's fastest choices on this GPU")
    handlers = {demo: _demo, info: _info, check: _check, bench: _bench, tune: _tune}
    for command, handler in handlers.items():
        command.set_defaults(handler=handler)
    for command in (demo, check, bench):
        command.add_argument("--device", choices=("cuda", "cpu"), help="default: the best present")
    for command in (demo, bench):
        command.add_argument("--backend", choices=BACKENDS, default="auto", help="default: auto")
    check.add_argument("--json", type=Path, metavar="FILE", help="save the results")
    check.add_argument("--workers", type=_whole, metavar="N", help="processes at once")

    add = bench.add_argument
    jobs = f"any of {', '.join(JOBS)}; default: gemm, or with --from every job in the file"
    add("--job", choices=list(JOBS), nargs="+", action="extend", metavar="JOB", help=jobs)
    add("--only", type=_regex, default="", metavar="REGEX", help="filter job/workload/contender")
    add("--passes", type=_whole, default=1, metavar="N", help="time N times; 0 only checks")
    add("--spacer", action="store_true", help="time with a tiny kernel after each call")
    add("--batch-invariant", action="store_true", help="also time our calls in that mode")
    add("--plot", type=Path, metavar="FILE", help="draw a .png, .svg or .pdf (the `bench` extra)")
    add = bench.add_mutually_exclusive_group().add_argument
    add("--json", type=Path, metavar="FILE", help="save the raw results")
    saved = "report saved results, with a section for each file; run nothing"
    add("--from", dest="saved", type=Path, nargs="+", metavar="FILE", help=saved)

    parts = f"{', '.join(model_jobs.PARTS)}, and on request moe-lora"
    about = f"Times a model's own shapes, from its config.json. Jobs: {parts}."
    add = bench.add_argument_group("your model", about).add_argument
    _add_model(add, f"{model_jobs.TOKENS}, or on a CPU {model_jobs.CPU_TOKENS}", required=False)
    add("--experts", choices=model_jobs.FORMATS, help="the moe job's format; default: the model's")
    _add_model(tune.add_argument, "all, up to 8192", required=True)
    tune.add_argument("--out", type=Path, required=True, metavar="FILE", help="the file to write")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Return 0 on success, 1 if our own result was wrong or failed, and 2 for bad input."""
    args = _parser().parse_args(argv)
    try:
        return args.handler(args)
    except (ValueError, OSError) as error:
        print(f"segment-gemm: error: {error}", file=sys.stderr)
        return 2
