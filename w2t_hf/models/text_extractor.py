"""A frozen pretrained model that reads questions and options."""

from collections import OrderedDict
from itertools import groupby

import torch
from torch import Tensor, nn
from transformers import AutoModel, PreTrainedConfig

REMEMBERED_BYTES = 384 * 2**20
TOKENS_PER_PASS = 1024


class RememberedStates:
    """The most recently used token states. Epochs, folds and controls ask for the same texts again and again."""

    def __init__(self) -> None:
        self.states: OrderedDict[tuple, Tensor] = OrderedDict()
        self.size = 0

    def get(self, key: tuple) -> Tensor | None:
        if key in self.states:
            self.states.move_to_end(key)
        return self.states.get(key)

    def put(self, key: tuple, states: Tensor) -> None:
        self.states[key] = states
        self.size += states.nbytes
        while self.size > REMEMBERED_BYTES:
            self.size -= self.states.popitem(last=False)[1].nbytes


_remembered = RememberedStates()


class TextExtractor(nn.Module):
    def __init__(self, config: PreTrainedConfig) -> None:
        super().__init__()
        self.model = AutoModel.from_config(config)
        # Frozen means no dropout either, from the first call: what it reads is remembered.
        self.eval()

    def train(self, mode: bool = True) -> "TextExtractor":
        return super().train(False)

    def forward(self, ids: Tensor, mask: Tensor) -> list[Tensor]:
        """Each right-padded text's token states, without padding."""
        texts = [tuple(row[:length]) for row, length in zip(ids.tolist(), mask.sum(1).tolist(), strict=True)]
        parameters = dict(self.model.named_parameters())
        if any("lora_" in name for name in parameters):
            states = self.read(set(texts))
            return [states[text] for text in texts]

        sample = torch.cat([parameter.detach().flatten()[:4] for parameter in parameters.values()])
        weights = hash((sample.device, sample.dtype, *sample.tolist()))
        states = {text: known for text in texts if (known := _remembered.get((weights, text))) is not None}
        # Tensors made in inference mode could not be used in training later.
        with torch.inference_mode(False), torch.no_grad():
            for text, fresh in self.read(set(texts) - set(states)).items():
                states[text] = fresh.clone()
                _remembered.put((weights, text), states[text])
        return [states[text] for text in texts]

    def read(self, texts: set[tuple[int, ...]]) -> dict[tuple[int, ...], Tensor]:
        """Texts of one length share a pass, so nothing is padded."""
        states: dict[tuple[int, ...], Tensor] = {}
        for length, group in groupby(sorted(texts, key=lambda text: (len(text), text)), len):
            alike = list(group)
            batches = torch.tensor(alike, device=self.model.device).split(max(1, TOKENS_PER_PASS // length))
            read = torch.cat([self.model(input_ids=batch).last_hidden_state for batch in batches])
            states.update(zip(alike, read, strict=True))
        return states
