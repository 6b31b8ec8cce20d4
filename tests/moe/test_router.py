"""The router chooses and weighs as plain Python does, on every back end and GPU."""

import dataclasses
import math

import machine_code
import pytest
import torch
from support import DEVICE, GPUS, HALF, KERNEL_PATHS, captured, randn

import segment_gemm as sg
from segment_gemm import kernels
from segment_gemm.moe.routing import Rule, route
from segment_gemm.runtime import calls
from segment_gemm.runtime.operands import Operand
from segment_gemm.runtime.program import Program

# One kernel serves every architecture path.
KERNEL = [pytest.param(path, marks=pytest.mark.kernels) for path in KERNEL_PATHS[:1]]
each_backend = pytest.mark.parametrize("backend", ["torch", *KERNEL])
RULES = {  # name: (rule, whether it has a correction bias)
    "mixtral": (Rule(8, 2), False),
    "qwen2": (Rule(60, 4, renormalize=False), False),
    "sigmoid": (Rule(5, 5, "sigmoid", False, 0.5), False),
    "one expert": (Rule(1, 1), False),
    "corrected softmax": (Rule(33, 3), True),
    "deepseek-v3": (Rule(256, 8, "sigmoid", True, 2.5, 8, 4), True),
    "deepseek-v2": (Rule(160, 6, "softmax", False, 16.0, 8, 3, "max"), False),
    "odd groups": (Rule(15, 6, "sigmoid", num_groups=5, top_groups=2), False),
    "widest": (Rule(4096, 3), False),
}
each_rule = pytest.mark.parametrize("name", RULES)


def problem(name, tokens=5):
    rule, corrected = RULES[name]
    bias = randn(rule.num_experts, dtype=torch.float32, scale=0.3) - 1 if corrected else None
    return randn(tokens, rule.num_experts), rule, bias


def by_hand(row, rule, bias):
    powers = [math.exp(value) for value in row]
    total = sum(powers)
    scores = [p / (1 + p if rule.scoring == "sigmoid" else total) for p in powers]
    merit = scores if bias is None else [s + b for s, b in zip(scores, bias.tolist(), strict=True)]
    size, best = len(row) // rule.num_groups, 2 if rule.group_score == "top2" else 1
    groups = [range(start, start + size) for start in range(0, len(row), size)]
    groups.sort(key=lambda group: -sum(sorted(merit[e] for e in group)[-best:]))
    allowed = [e for group in groups[: rule.top_groups] for e in group]
    ids = sorted(allowed, key=lambda e: (-merit[e], e))[: rule.top_k]
    total = sum(scores[e] for e in ids) if rule.renormalize else 1
    return ids, [scores[e] / total * rule.routed_scale for e in ids]


@each_backend
@each_rule
def test_ids_and_weights(name, backend):
    logits, rule, bias = problem(name)
    logits[3] = 0  # all tied
    logits[4] = logits[4].round().clamp(max=0)  # many ties, and zeros of both signs
    logits = logits.T.contiguous().T
    ids, weights = route(logits, rule, correction_bias=bias, backend=backend)
    want = [by_hand(row, rule, bias) for row in logits.tolist()]
    assert ids.dtype == torch.int32 and ids.tolist() == [row[0] for row in want]
    torch.testing.assert_close(weights.cpu(), torch.tensor([row[1] for row in want]))


@each_backend
@pytest.mark.parametrize("name", ["qwen2", "deepseek-v3", "deepseek-v2", "odd groups"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rows_that_are_not_finite_get_valid_ids_and_disturb_no_other(name, backend):
    logits, rule, bias = problem(name, 6)
    clean = route(logits, rule, correction_bias=bias, backend=backend)
    logits[1], logits[2, -1], logits[3], logits[4] = torch.nan, torch.nan, -torch.inf, torch.inf
    ids, weights = route(logits, rule, correction_bias=bias, backend=backend)
    assert torch.equal(ids[::5], clean[0][::5]) and torch.equal(weights[::5], clean[1][::5])
    assert weights[1].isnan().all() and weights[2].isnan().any()
    for row in ids.tolist():
        assert len(set(row) & set(range(rule.num_experts))) == rule.top_k


@each_backend
def test_scores_that_underflow_keep_their_order_and_no_tokens_is_no_error(backend):
    logits = torch.tensor([[-300, 500, -torch.inf, -200]], dtype=HALF, device=DEVICE)
    ids, weights = route(logits, Rule(4, 4), backend=backend)
    assert ids.tolist() == [[1, 3, 0, 2]] and weights[0].tolist() == pytest.approx([1, 0, 0, 0])
    assert [t.shape for t in route(logits[:0], Rule(4, 2), backend=backend)] == [(0, 2)] * 2


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"top_k": 9}, "top_k is 9; it should be from 1 to 8"),
        ({"num_experts": 5000}, "from 1 to 4096"),
        ({"num_experts": 4}, "logits has shape"),
        ({"scoring": "tanh"}, "scoring is 'tanh'"),
        ({"routed_scale": math.nan}, "finite"),
        ({"num_groups": 3}, "should divide"),
        ({"num_groups": 2}, "pass top_groups"),
        ({"num_groups": 2, "top_groups": 3}, "top_groups is 3"),
        ({"num_groups": 8, "top_groups": 3}, "a group has one expert"),
        ({"num_groups": 4, "top_groups": 1, "top_k": 3}, "top_k is 3; it should be from 1 to 2"),
    ],
)
def test_bad_rules_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        route(randn(2, 8), dataclasses.replace(Rule(8, 2), **change))


@pytest.mark.gpu
@each_rule
def test_a_graph_replays_many_new_logits_as_the_twin_routes_them(name):
    logits, rule, bias = problem(name, 3001)
    graph, (ids, weights) = captured(lambda: route(logits, rule, correction_bias=bias))
    logits.normal_()
    graph.replay()
    want = route(logits, rule, correction_bias=bias, backend="torch")
    same = (ids == want[0]).all(1)
    rounded = bias is not None or name == "odd groups"  # sums of scores can tie within rounding
    assert (~same).sum() <= (3 if rounded else 0)
    torch.testing.assert_close(weights[same], want[1][same])


def compile_router():
    for capability, gpu in GPUS.items():
        for name in RULES if capability == 90 else ("mixtral", "deepseek-v3"):
            (rule, corrected), dense, codes = RULES[name], Operand.dense, set()
            for tokens in (1, 16, 70001):
                program, experts = Program(gpu), rule.num_experts
                call = calls.Route(
                    weights=dense(0, torch.float32, tokens, rule.top_k),
                    ids=dense(1, torch.int32, tokens, rule.top_k),
                    logits=dense(2, torch.bfloat16, tokens, experts),
                    bias=dense(3, torch.float32, experts) if corrected else None,
                    sigmoid=rule.scoring == "sigmoid",
                    renormalize=rule.renormalize,
                    scale=rule.routed_scale,
                    groups=rule.num_groups,
                    top_groups=rule.top_groups or 1,
                    best_two=rule.num_groups > 1 and rule.group_score == "top2",
                    backend="auto",
                )
                kernels.moe.route(program, call)
                codes.update(map(id, program.compile()))
            assert len(codes) == len(machine_code.check(program, f"{name} on {gpu.name}")) == 1
    return len(sg.runtime.compiler.compiled)


@pytest.mark.compiles
def test_the_router_compiles_for_every_gpu_once_for_all_token_counts():
    pytest.importorskip("triton")
    assert int(machine_code.in_compiler(compile_router)) >= 2 * len(GPUS)
