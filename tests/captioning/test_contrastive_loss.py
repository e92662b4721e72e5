import subprocess
import sys

import pytest
import torch
from torch.nn.functional import cross_entropy

from w2t_hf.models.embedding_captioner import contrastive_loss

# It forks, so that the imports are paid for once.
TWO_PROCESSES = """
import os, sys, torch
from w2t_hf.models.embedding_captioner import contrastive_loss
folder, rank = sys.argv[1], int(os.fork() == 0)
torch.distributed.init_process_group("gloo", f"file://{folder}/store", rank=rank, world_size=2)
pairs, ids = (part.chunk(2)[rank] for part in torch.load(f"{folder}/batch.pt"))
loss = contrastive_loss(*pairs.requires_grad_().unbind(1), ids, gather=True)
loss.backward()
torch.save((loss.detach(), pairs.grad), f"{folder}/{rank}.pt")
torch.distributed.barrier()
os._exit(0)
"""


def test_it_is_clips_loss_and_identical_captions_are_not_negatives():
    slides, captions = torch.randn(2, 4, 3, generator=torch.Generator().manual_seed(0))
    scores, own = slides @ captions.T, torch.arange(4)
    clip = (cross_entropy(scores, own) + cross_entropy(scores.T, own)) / 2
    assert contrastive_loss(slides, captions, own, gather=False) / 4 == pytest.approx(clip)
    assert contrastive_loss(slides, captions, own * 0, gather=False) == 0
    assert 0 < contrastive_loss(slides, captions, own // 2, gather=False) / 4 < clip


@pytest.mark.skipif(sys.platform != "linux", reason="It forks, and names Linux's loopback interface")
def test_two_processes_give_the_loss_and_gradients_of_one_whole_batch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    pairs, ids = torch.randn(6, 2, 3), torch.tensor([0, 1, 2, 3, 1, 4])
    torch.save((pairs, ids), tmp_path / "batch.pt")
    subprocess.run([sys.executable, "-c", TWO_PROCESSES, tmp_path], check=True, timeout=300)
    losses, gradients = zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True)
    whole = contrastive_loss(*pairs.requires_grad_().unbind(1), ids, gather=False)
    whole.backward()
    torch.testing.assert_close(sum(losses), whole.detach())
    torch.testing.assert_close(torch.cat(gradients), pairs.grad)
