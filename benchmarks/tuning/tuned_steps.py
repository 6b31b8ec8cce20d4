"""A tuning file's choices beside the rules' and our best, at batch sizes that `tune` never timed.

    python benchmarks/tuning/tuned_steps.py FILE --model MODEL [--tokens N ...] [--json FILE]

A step is one call of each of the model's layers. The best comes from a new search at that very
size, over every option. All three are then timed again, in turn.
"""

import json
import statistics
import sys
from pathlib import Path
from typing import NamedTuple

sys.path.append(str(Path(__file__).parents[1]))  # for what the benchmarks share

import script
import torch
from tabulate import tabulate

from segment_gemm.bench import measure, model_config
from segment_gemm.bench.model_jobs import Setup
from segment_gemm.runtime import devices, tuning_file
from segment_gemm.scheduler.decisions import Choices
from segment_gemm.tune import cases, search
from segment_gemm.tune.trials import Trials, compile_all

GPU = torch.device("cuda", 0)
TOKENS = (5, 40, 110, 300, 600, 900, 1100, 2300)


class Times(NamedTuple):
    """In microseconds."""

    rules: float
    tuned: float
    best: float
    best_choices: Choices


def times(trials: Trials, file: tuning_file.TuningFile) -> Times:
    rows, layer = trials.case.step.tokens, trials.rehearse({})[0].layer
    tuned = next((s.choices for s in file.layers[layer] if s.first <= rows <= s.last), {})
    finalists = sorted(search.explore(trials), key=lambda each: each.us)[:3]
    distinct = [{}]
    for choices in (tuned, *(each.choices for each in finalists)):
        distinct += [dict(choices)] * (choices not in distinct)
    passes = trials.times(*distinct, passes=search.PASSES)
    us = [round(statistics.median(each), 2) for each in zip(*passes, strict=True)]
    return Times(us[0], us[distinct.index(dict(tuned))], min(us), distinct[us.index(min(us))])


def main() -> None:
    parser = script.parser(__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--tokens", type=int, nargs="+", default=TOKENS)
    args = script.parse(parser, None)
    setup = Setup(args.model, model_config.load(args.model))
    layers = [*dict.fromkeys(cases.layers_of(setup, devices.facts(GPU)))]
    called = {rows: [c.at(rows) for c in layers] for rows in args.tokens}
    compile_all((Trials(c, GPU, every=True) for own in called.values() for c in own), GPU)
    file, steps, table = tuning_file.read(args.file), {}, []
    with measure.side_stream(GPU), torch.no_grad():
        for rows, own in called.items():
            found = [times(Trials(layer, GPU, every=True), file) for layer in own]
            steps[rows] = [each._asdict() for each in found]
            rules, tuned, best = (sum(each[nth] for each in found) for nth in range(3))
            table.append([rows, rules, tuned, best, tuned / rules, tuned / best])
    print(
        tabulate(table, ["tokens", *Times._fields[:3], "over rules", "over best"], floatfmt=".3f")
    )
    if args.json:
        results = script.about(GPU) | {"config": setup.config, "steps": steps}
        args.json.write_text(json.dumps(results) + "\n")


if __name__ == "__main__":
    main()
