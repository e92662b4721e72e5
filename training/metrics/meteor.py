"""METEOR 1.5. Its Java program aligns each distinct pair once, and any resample's score follows from the counts."""

import json
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from importlib.resources import files
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from training.metrics.statistic import Array, Statistic, Unavailable, ratio
from w2t_hf.files import write_text

# The program's parameters for English, and the weights of its exact, stem, synonym and paraphrase matches.
ALPHA, BETA, GAMMA, DELTA = 0.85, 0.2, 0.6, 0.75
MATCH_WEIGHTS = np.array([1.0, 0.6, 0.8, 0.6])
# Its counts for one pair. Each slice holds (prediction, reference); MATCHES is (matcher, content or function, side).
WORDS, FUNCTION_WORDS, MATCHES, CHUNKS, MATCHED_WORDS = slice(0, 2), slice(2, 4), slice(4, 20), 20, slice(21, 23)


class Meteor(ExitStack):
    """A metric to use in a `with` block. Java starts at the first pair that the `cache` file does not hold."""

    def __init__(self, *, cache: Path | None = None) -> None:
        super().__init__()
        self._java: subprocess.Popen[str] | None = None
        self._counts: dict[str, str] = json.loads(cache.read_bytes()) if cache and cache.exists() else {}
        self._cache = cache

    def __call__(self, predictions: Sequence[str], references: Sequence[str]) -> Statistic:
        counts = np.loadtxt([self._align(*pair) for pair in zip(predictions, references, strict=True)], ndmin=2)
        # A pair that matches whole, in one piece, adds no fragmentation.
        counts[(counts[:, WORDS] == counts[:, MATCHED_WORDS]).all(axis=1) & (counts[:, CHUNKS] == 1), CHUNKS] = 0
        return lambda weights: {"meteor": _score(weights @ counts)}

    def _align(self, prediction: str, reference: str) -> str:
        # Bars and line breaks belong to the program's protocol.
        request = " ||| ".join(" ".join(text.replace("|", " ").split()) for text in ("SCORE", reference, prediction))
        if request not in self._counts:
            self._java = self._java or self._start()
            assert self._java.stdin and self._java.stdout
            with suppress(BrokenPipeError):
                print(request, file=self._java.stdin, flush=True)
            reply = self._java.stdout.readline().strip()
            if len(reply.split()) != MATCHED_WORDS.stop:
                raise Unavailable("METEOR's Java program stopped. It needs a working Java and 2 GB of memory.")
            self._counts[request] = reply
        return self._counts[request]

    def _start(self) -> "subprocess.Popen[str]":
        if not find_spec("pycocoevalcap"):
            raise Unavailable("METEOR needs pycocoevalcap: pip install 'w2t-hf[meteor]'.")
        if not shutil.which("java"):
            raise Unavailable("METEOR needs Java, and there is no `java` on the PATH.")
        jar = str(files("pycocoevalcap").joinpath("meteor").joinpath("meteor-1.5.jar"))
        options = ["-Xmx2G", "-XX:+UseSerialGC", "-Dfile.encoding=UTF-8", "-Duser.language=en", "-Duser.country=US"]
        java = subprocess.Popen(
            ["java", *options, "-jar", jar, "-", "-", "-stdio", "-l", "en", "-norm"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            encoding="utf-8",
        )
        if cache := self._cache:
            self.callback(lambda: write_text(cache, json.dumps(self._counts)))
        self.callback(java.communicate)
        self.callback(java.kill)
        return java


def _score(counts: Array) -> Array:
    word_weights = np.array([DELTA, 1 - DELTA])
    matched = np.einsum("rmws,m,w->rs", counts[:, MATCHES].reshape(-1, 4, 2, 2), MATCH_WEIGHTS, word_weights)
    length = DELTA * (counts[:, WORDS] - counts[:, FUNCTION_WORDS]) + (1 - DELTA) * counts[:, FUNCTION_WORDS]
    precision, recall = ratio(matched, length, undefined=0).T
    f_mean = ratio(precision * recall, ALPHA * precision + (1 - ALPHA) * recall, undefined=0)
    fragmentation = ratio(counts[:, CHUNKS], counts[:, MATCHED_WORDS].mean(axis=1), undefined=0)
    return f_mean * (1 - GAMMA * fragmentation**BETA)
