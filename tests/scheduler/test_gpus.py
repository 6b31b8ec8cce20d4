"""GPUs by name, and the tuning that each one gets from its own facts."""

from dataclasses import asdict
from types import SimpleNamespace

import pytest
import torch
from support import FACTS

from segment_gemm.cli import main
from segment_gemm.runtime import devices
from segment_gemm.scheduler import gpus, lora, moe
from segment_gemm.scheduler.formats import HALF
from segment_gemm.scheduler.tuning import DEQUANTIZING, H100, MIB

BY_MEMORY = {"memory_bytes_per_us", "prefetch_between_kernels", "prefetch_during_sort"}
FAST = {"persistent_waves", *DEQUANTIZING}


@pytest.fixture
def install(monkeypatch):
    """Makes torch report one GPU, and returns its facts."""

    def install(name, capability, sms, memory_mhz, bus_bits, l2_mib):
        reported = SimpleNamespace(
            name=name,
            major=capability // 10,
            minor=capability % 10,
            multi_processor_count=sms,
            shared_memory_per_block_optin=99 * 1024,
            memory_clock_rate=1000 * memory_mhz,
            memory_bus_width=bus_bits,
            L2_cache_size=int(l2_mib * MIB),
        )
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: reported)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(devices, "facts", facts)
        return facts(torch.device("cuda", 0))

    facts = devices.facts.__wrapped__  # without its cache
    return install


def changed(tuning):
    return {name for name, value in asdict(tuning).items() if value != getattr(H100, name)}


@pytest.mark.parametrize(
    ("given", "name", "capability"),
    [
        ("NVIDIA H100 80GB HBM3", "H100", 90),
        ("NVIDIA_H100_80GB_HBM3", "H100", 90),
        ("h100-sxm", "H100", 90),
        ("NVIDIA H100 PCIe", "H100 PCIe", 90),
        ("NVIDIA H100 NVL", "H100 NVL", 90),
        ("NVIDIA H800", "H800", 90),
        ("NVIDIA H200", "H200", 90),
        ("NVIDIA H20-3e", "H20", 90),
        ("NVIDIA GH200 480GB", "GH200", 90),
        ("NVIDIA GH200 144G HBM3e", "GH200", 90),
        ("NVIDIA A100-SXM4-80GB", "A100", 80),
        ("NVIDIA A100 80GB PCIe", "A100 PCIe", 80),
        ("A100-PCIE-40GB", "A100 PCIe", 80),
        ("NVIDIA A10G", "A10G", 86),
        ("NVIDIA RTX A6000", "RTX A6000", 86),
        ("NVIDIA GeForce RTX 4090", "RTX 4090", 89),
        ("rtx4090", "RTX 4090", 89),
        ("NVIDIA RTX 6000 Ada Generation", "RTX 6000 Ada", 89),
        ("NVIDIA GB200", "GB200", 100),
        ("NVIDIA B300 SXM6 AC", "B300", 103),
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition", "RTX PRO 6000", 120),
        ("sm_80", "A100", 80),
        ("sm_89", "L40S", 89),
        ("sm_90a", "H100", 90),
        ("SM120", "RTX 5090", 120),
    ],
)
def test_names(given, name, capability):
    gpu = gpus.named(given)
    assert (gpu.name, gpu.capability) == (name, capability)


def test_no_two_cards_share_a_name():
    assert all(gpus.named(gpu.name) is gpu for gpu in gpus.KNOWN)


@pytest.mark.parametrize(
    "name", ["", "Tesla T4", "sm_75", "RTX 4090 Laptop GPU", "A100-SXM4-40GB MIG 1g.5gb", "H1.*"]
)
def test_another_card_is_not_taken_for_one_with_a_similar_name(name):
    with pytest.raises(ValueError, match=r"should be one of A100, .* sm_89"):
        gpus.named(name)


def test_an_h100_keeps_its_tuning_and_an_h200_differs_only_by_its_memory(install):
    assert install("NVIDIA H100 80GB HBM3", 90, 132, 2619, 5120, 50).tuning == H100
    assert gpus.named("H100").tuning == H100
    h200 = install("NVIDIA H200", 90, 132, 3201, 6016, 60).tuning
    assert h200 == gpus.named("H200").tuning and changed(h200) == BY_MEMORY | FAST
    assert h200.memory_bytes_per_us == pytest.approx(4.3e6, rel=0.03)  # as a copy measures it


def test_an_h20_has_little_arithmetic(install):
    tuning = install("NVIDIA H20", 90, 78, 2619, 6144, 60).tuning
    assert tuning.flops_per_us == pytest.approx(0.15 * H100.flops_per_us, rel=0.01)
    assert tuning.memory_bytes_per_us == pytest.approx(1.2 * H100.memory_bytes_per_us)


def test_a_mig_slice_has_its_share_and_its_picks_follow(install):
    part = install("NVIDIA H100 80GB HBM3 MIG 1g.10gb", 90, 16, 2619, 640, 6.25)
    assert part.tuning.flops_per_us == pytest.approx(H100.flops_per_us * 16 / 132)
    assert part.tuning.l2_resident_bytes == H100.l2_resident_bytes // 8
    discards = [
        moe.combine(2048, 4096, 2, True, gpu, "sm90").discards for gpu in (gpus.named("H100"), part)
    ]
    assert discards == [True, False]


def test_a_shrink_splits_k_to_fill_the_cards_own_sms():
    problem = lora.LoraProblem(1024, 8, 16, 3, 8192, 0, HALF)
    assert [lora.shrink(problem, gpus.named(name)).splits for name in ("H100", "H20")] == [5, 3]


def test_an_unlisted_card_is_priced_by_its_capability(install):
    tuning = install("NVIDIA RTX 4500 Ada Generation", 89, 60, 9001, 192, 48).tuning
    assert tuning.flops_per_us == pytest.approx(gpus.named("sm_89").tuning.flops_per_us * 60 / 142)
    assert tuning.memory_bytes_per_us == pytest.approx(0.13 * H100.memory_bytes_per_us)
    assert install("A GPU to come", 130, 170, 0, 0, 0).tuning == gpus.named("sm_120").tuning


@pytest.mark.parametrize(
    ("name", "has"),
    [
        ("NVIDIA H100 80GB HBM3", "has"),
        ("NVIDIA H200", "has"),
        ("NVIDIA H100 PCIe", "has never"),
        ("NVIDIA GH200 480GB", "has never"),
        ("NVIDIA H20", "has never"),
    ],
)
def test_info_says_which_cards_have_run_the_tests(name, has, install, capsys):
    install(name, 90, 132, 2619, 5120, 50)
    assert main(["info"]) == 0
    assert f"this kind of card {has} run the project's tests" in capsys.readouterr().out


@pytest.mark.gpu
def test_the_table_agrees_with_a_card_that_has_run_the_tests():
    if not gpus.has_run_tests(FACTS.name):
        pytest.skip("the table has only its maker's figures for this card")
    listed = gpus.named(FACTS.name)
    assert (FACTS.sms, FACTS.shared_memory) == (listed.sms, listed.shared_memory)
    assert changed(FACTS.tuning) == changed(listed.tuning)
    speed = pytest.approx(listed.tuning.memory_bytes_per_us, rel=0.03)
    assert FACTS.tuning.memory_bytes_per_us == speed
