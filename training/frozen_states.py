"""Token states of a frozen text model, computed once and kept on disk for every epoch, fold and later run."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import cached_assets_path
from safetensors.torch import load_file, save_file
from torch import Tensor
from tqdm import tqdm

from w2t_hf import processes
from w2t_hf.files import atomic_file

FORMAT_VERSION = 1


class FrozenStates:
    """One file for each text, named by the model's weights and the text's tokens, so nothing stale can be read."""

    def __init__(self, model: Any, texts: Sequence[Sequence[int]], *, quiet: bool) -> None:
        """Computes what the disk lacks of `texts`, which the processes share out."""
        self.model = model.eval()
        digest = hashlib.sha256(f"{FORMAT_VERSION} {model.config.model_type}".encode())
        for name, weight in sorted(model.named_parameters()):
            digest.update(name.encode())
            digest.update(weight.detach().cpu().reshape(-1).view(torch.uint8).numpy())
        self.folder = cached_assets_path("w2t", "frozen-states", digest.hexdigest()[:16])
        # The states give the text away.
        self.folder.chmod(0o700)
        missing = [ids for ids in processes.my_share(texts) if not self._path(ids).is_file()]
        for ids in tqdm(missing, "Reading captions", unit="caption", leave=False, disable=quiet or None):
            self._compute(ids)
        processes.wait_for_everyone()

    def __getitem__(self, ids: Sequence[int]) -> Tensor:
        """(tokens, width). Another machine's share, or a file that was cleared meanwhile, is computed now."""
        self._compute(ids)
        return load_file(self._path(ids))["states"].float()

    def _path(self, ids: Sequence[int]) -> Path:
        return self.folder / f"{hashlib.sha256(str(list(ids)).encode()).hexdigest()[:32]}.safetensors"

    @torch.no_grad()
    def _compute(self, ids: Sequence[int]) -> None:
        if not (path := self._path(ids)).is_file():
            states = self.model(input_ids=torch.tensor([ids], device=self.model.device)).last_hidden_state[0]
            with atomic_file(path) as partial:
                save_file({"states": states.half().cpu()}, partial)


def caption_meanings(model: Any, processor: Any, captions: Sequence[str], *, quiet: bool) -> Tensor:
    """What a captioner's `meanings` gives, through the disk."""
    encoded = processor.encode_texts(captions)
    if model.extractor is None:
        return model.meanings(**encoded)
    texts = [ids[mask].tolist() for ids, mask in zip(encoded["text_ids"], encoded["text_mask"], strict=True)]
    states = FrozenStates(model.extractor.model, texts, quiet=quiet)
    return torch.stack([model.pool_states(states[ids]) for ids in texts])
