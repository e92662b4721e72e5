"""One client for a language model, local or behind an OpenAI-compatible endpoint. Every reply is cached on disk."""

import hashlib
import json
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlsplit

from tqdm import tqdm

from w2t_hf.files import claim_folder, write_text

API_KEY_VARIABLE = "W2T_API_KEY"
RETRY_SECONDS = (1, 2, 4, 8, 16, 32, 60, 60)
_TIMEOUT_SECONDS = 300
_LONGEST_WAIT_SECONDS = 300
_RESUME = "Replies so far are cached, so the same command resumes."

Item = TypeVar("Item")
Result = TypeVar("Result")


@dataclass(frozen=True)
class Prompt:
    messages: Sequence[dict[str, str]]
    # The rest guides a local model. It is given the start of each line, since small ones do not keep to a format.
    line_starts: Sequence[str]
    tokens_per_line: int
    temperature: float = 0
    # A second try at the same prompt is another reply, with its own place in the cache.
    attempt: int = 0


class PromptRefusedError(ValueError):
    """The model cannot take this prompt, though it may take others."""


class LanguageModel:
    """`name` is a Hub id or a folder, run on this machine. With `endpoint`, it is that server's name for a model."""

    def __init__(self, name: str, *, cache: str | Path, endpoint: str | None = None, workers: int = 4) -> None:
        if "://" in name:
            raise ValueError("--llm is a model's name. Give the server's address with --endpoint.")
        # The Hub's client takes anything else for a model id, and would send the text to a hosted provider.
        if endpoint is not None and not (endpoint.startswith(("http://", "https://")) and urlsplit(endpoint).hostname):
            raise ValueError(f"--endpoint is {endpoint!r}. Give a whole address, such as http://localhost:8000/v1.")
        self.name, self.endpoint, self.workers = name, endpoint, workers
        self.cache = claim_folder(cache, "cache of replies")
        self.counts: Counter[str] = Counter()
        self._lock, self._stop = threading.Lock(), threading.Event()
        self._pending: dict[str, threading.Lock] = {}

    @property
    def origin(self) -> str:
        """What a dataset may say of this model: no local path, and no address."""
        return f"model-written ({Path(self.name).resolve().name if Path(self.name).exists() else self.name})"

    def count(self, what: str) -> None:
        with self._lock:
            self.counts[what] += 1

    def reply(self, prompt: Prompt) -> str:
        key = hashlib.sha256(json.dumps([self.name, self.endpoint, asdict(prompt)]).encode()).hexdigest()
        path = self.cache / f"{key}.txt"
        with self._pending.setdefault(key, threading.Lock()):  # Two equal reports are paid for once.
            if path.exists():
                self.count("replies from the cache")
                return path.read_text(encoding="utf-8")
            text = self._request(prompt) if self.endpoint else self._local.fill(prompt, seed=int(key[:8], 16))
            text = re.sub(r"(?s)^.*</think>|<think>.*", "", text).encode(errors="replace").decode().strip()
            write_text(path, text)
        self.count("new replies")
        return text

    def map(self, work: Callable[[Item], Result], items: Sequence[Item], *, unit: str) -> list[Result]:
        """Run `work`, which calls `reply`, on each item: several at once when there is an endpoint."""
        if not self.endpoint:
            return [work(item) for item in tqdm(items, unit=unit, disable=None)]
        self._stop.clear()
        with _no_redirects(), ThreadPoolExecutor(self.workers) as pool:
            try:
                return list(tqdm(pool.map(work, items), total=len(items), unit=unit, disable=None))
            finally:
                self._stop.set()

    @cached_property
    def _local(self) -> Any:
        from dataset_builder.local_llm import LocalModel

        return LocalModel(self.name)

    def _request(self, prompt: Prompt) -> str:
        import httpx2
        from huggingface_hub import InferenceClient
        from huggingface_hub.errors import HfHubHTTPError, InferenceTimeoutError

        # Given no key, the client would send the user's Hub token to whatever server this is.
        key = os.environ.get(API_KEY_VARIABLE, "").strip() or "none"
        client = InferenceClient(base_url=self.endpoint, api_key=key, timeout=_TIMEOUT_SECONDS)
        for tries, wait in enumerate((*RETRY_SECONDS, None), 1):
            asked_wait = ""
            try:
                choice = client.chat_completion(list(prompt.messages), model=self.name).choices[0]
                text = str(choice.message.content or "")
                # The last line of a reply that ran out of tokens is cut short.
                return text.rpartition("\n")[0] if choice.finish_reason == "length" else text
            except HfHubHTTPError as error:
                status = error.response.status_code
                problem = f"answered {status}: {error.response.text[:300]}"
                if status in (400, 413, 422):
                    raise PromptRefusedError(f"The endpoint {problem}") from None
                if status < 500 and status not in (408, 429):
                    fix = f"Set {API_KEY_VARIABLE} to its key" if status in (401, 403) else "Check --endpoint and --llm"
                    raise OSError(f"The endpoint {problem}\n{fix}. {_RESUME}") from None
                kind = "rate limits" if status == 429 else "server errors"
                asked_wait = error.response.headers.get("retry-after", "")
            except (httpx2.TransportError, InferenceTimeoutError) as error:
                problem, kind = f"could not be reached ({error})", "connection errors"
            except (ValueError, TypeError, LookupError, AttributeError):
                problem, kind = "sent a redirect, or something that is not a chat completion", "unreadable responses"
            self.count(kind)
            # A server that has never answered is most likely a wrong address.
            is_hopeless = tries > 1 and not self.counts["new replies"] and kind not in ("rate limits", "server errors")
            if wait is None or is_hopeless:
                break
            if self._stop.wait(min(int(asked_wait), _LONGEST_WAIT_SECONDS) if asked_wait.isdecimal() else wait):
                break
        raise OSError(f"After {tries} tries the endpoint {problem}. Check --endpoint, or try later. {_RESUME}")


@contextmanager
def _no_redirects() -> Iterator[None]:
    """A redirect would carry a report to an address that the user did not name."""
    from huggingface_hub import get_session

    session = get_session()
    followed, session.follow_redirects = session.follow_redirects, False
    try:
        yield
    finally:
        session.follow_redirects = followed
