"""A cache of keys and values for captions, which are long and differ in length. The stock one is slow at that."""

from typing import Any

import torch
from torch import Tensor
from transformers import Cache
from transformers.cache_utils import DynamicLayer

SPARE_TOKENS = 16


class RoomyLayer(DynamicLayer):
    """Keeps spare room, where `DynamicLayer` copies all that it holds at every token."""

    keys: Tensor
    values: Tensor
    room: Any = None

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(keys, values)
        past = self.get_seq_length()
        end = past + keys.shape[2]
        # Selecting or reordering rows moves them out of the room.
        if not past or end > self.room[0].shape[2] or self.keys.data_ptr() != self.room[0].data_ptr():
            self.room = [new.new_empty(*new.shape[:2], end + SPARE_TOKENS, new.shape[3]) for new in (keys, values)]
            for room, old in zip(self.room, (self.keys, self.values), strict=True) if past else ():
                room[:, :, :past] = old
        for room, new in zip(self.room, (keys, values), strict=True):
            room[:, :, past:end] = new
        self.keys, self.values = (room[:, :, :end] for room in self.room)
        return self.keys, self.values


class CaptionCache(Cache):
    """The language model's layers and then the decoder's, so that beam search reorders both.

    Given `end_token_id`, it forgets the rows that have ended. Beam search moves rows, and so must not give it.
    """

    def __init__(self, layers: list[Any], *, end_token_id: int | None) -> None:
        super().__init__(layers=[RoomyLayer() if type(layer) is DynamicLayer else layer for layer in layers])
        self.end_token_id = end_token_id if all(isinstance(layer, DynamicLayer) for layer in layers) else None
        self.rows: Any = None

    def live_rows(self, input_ids: Tensor) -> Tensor:
        if not self.get_seq_length():
            self.rows = torch.arange(len(input_ids), device=input_ids.device)
        elif self.end_token_id is not None:
            is_live = input_ids[self.rows, -1] != self.end_token_id
            # Dropping rows copies the cache, so it waits until there are enough to pay for that.
            if 0 < is_live.sum() <= 0.9 * len(is_live):
                self.batch_select_indices(is_live)
                self.rows = self.rows[is_live]
        return self.rows
