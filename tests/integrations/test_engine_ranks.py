"""Start-up stops unless every rank runs a plug-in alike."""

from datetime import timedelta

import pytest
import torch.distributed as dist

from segment_gemm.integrations.engine import ranks


@pytest.fixture
def store(monkeypatch):
    """That of three ranks, as rank 1 sees it. Rank 0 has chosen `lora`."""
    store = dist.HashStore()
    monkeypatch.setattr(dist.distributed_c10d, "_get_default_store", lambda: store)
    monkeypatch.setattr(dist, "get_world_size", lambda: 3)
    monkeypatch.setattr(dist, "get_rank", lambda: 1)
    monkeypatch.setattr(ranks, "PATIENCE", timedelta(milliseconds=10))
    store.set("SWITCH/0", "lora")
    return store


def test_ranks_that_agree(store):
    store.set("SWITCH/2", "lora")
    ranks.agree("SWITCH", "lora")
    assert store.get("SWITCH/1") == b"lora"


def test_a_rank_with_another_value(store):
    with pytest.raises(RuntimeError, match=r"rank 1 has moe, but rank 0 has lora;.* give SWITCH"):
        ranks.agree("SWITCH", "moe")


def test_a_rank_without_the_plug_in(store):
    with pytest.raises(RuntimeError, match="rank 2 has no sign of the plug-in"):
        ranks.agree("SWITCH", "lora")
