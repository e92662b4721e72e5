"""Runs an instruction-tuned transformers model, and has it complete a reply line by line."""

from collections.abc import Sequence
from copy import deepcopy
from functools import lru_cache, partial
from os.path import commonprefix
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache, StoppingCriteriaList

from dataset_builder.llm import Prompt, PromptRefusedError

# A line that has held its last characters, this many of them, three times is taken to be endless.
LOOP_LENGTH = 60


class LocalModel:
    def __init__(self, name: str) -> None:
        try:
            self.tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        except (OSError, ValueError) as error:
            raise OSError(
                f"Could not load {name} as a local model. For a model on a server, add --endpoint.\n{error}"
            ) from None
        if not self.tokenizer.chat_template:
            raise ValueError(f"{name} has no chat template. Name an instruction-tuned model with --llm.")
        device = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
        dtype = torch.float32 if device.type == "cpu" else "auto"  # Most processors only emulate bfloat16.
        self.model = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, trust_remote_code=False).to(device)
        self._cache_of = lru_cache(maxsize=2)(self._read)

    def fill(self, prompt: Prompt, *, seed: int) -> str:
        """Each of the prompt's line starts, with what the model writes after it. An endless line is left bare."""
        ids = self._encode_chat(prompt.messages)
        needed = len(ids) + sum(len(self._encode(start)) + 2 + prompt.tokens_per_line for start in prompt.line_starts)
        limit = getattr(self.model.config.get_text_config(), "max_position_embeddings", needed)
        if needed > limit:
            raise PromptRefusedError(f"The text and its reply need {needed} tokens, and the model takes {limit}.")
        sampling = (
            {"do_sample": True, "temperature": prompt.temperature} if prompt.temperature else {"do_sample": False}
        )
        # The instruction and the examples are most of a prompt, and the same in each, so they are read once.
        opening = commonprefix([ids[:-1], self._encode_chat([*prompt.messages[:-1], {"role": "user", "content": ""}])])
        cache, lines, pending = deepcopy(self._cache_of(tuple(opening))), [], ""
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            for start in prompt.line_starts:
                ids += self._encode(pending + start)
                inputs = torch.tensor([ids], device=self.model.device)
                *body, last = self.model.generate(
                    inputs,
                    attention_mask=torch.ones_like(inputs),
                    cache=cache,
                    max_new_tokens=prompt.tokens_per_line,
                    stopping_criteria=StoppingCriteriaList([partial(self._is_over, len(ids))]),
                    **sampling,
                )[0, len(ids) :].tolist()
                written = self._decode([*body, last])
                has_ended = "\n" in written or (len(body) + 1 < prompt.tokens_per_line and not _loops(written))
                lines.append(start + (written.partition("\n")[0] if has_ended else ""))
                # The cache stops short of the last token, so that one can give way to a plain line break.
                ids += body
                pending = self._decode([last]).partition("\n")[0] + "\n"
        return "\n".join(lines)

    @torch.no_grad()
    def _read(self, ids: tuple[int, ...]) -> DynamicCache:
        cache = DynamicCache(config=self.model.config)
        self.model.base_model(input_ids=torch.tensor([ids], device=self.model.device), cache=cache, use_cache=True)
        return cache

    def _is_over(self, start: int, ids: torch.Tensor, scores: Any, **_: Any) -> torch.Tensor:
        line = self._decode(ids[0, start:].tolist())
        return torch.tensor(["\n" in line or _loops(line)], device=ids.device)

    def _encode_chat(self, messages: Sequence[dict[str, str]]) -> list[int]:
        options = {"add_generation_prompt": True, "tokenize": False, "enable_thinking": False}
        return self._encode(self.tokenizer.apply_chat_template(list(messages), **options))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False)

    def _decode(self, ids: list[int]) -> str:
        return self.tokenizer.decode(ids, skip_special_tokens=True)


def _loops(line: str) -> bool:
    return len(line) > LOOP_LENGTH and line.count(line[-LOOP_LENGTH:]) >= 3
