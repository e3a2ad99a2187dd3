"""Grammars, compiled by llguidance for one vocabulary."""

import re
import subprocess
import sys
import threading
import time
from collections import deque
from functools import cached_property
from weakref import WeakValueDictionary

import llguidance.hf
from llguidance import LLMatcher, LLTokenizer
from transformers import PreTrainedTokenizerFast

from moezoo.server import trial

KEPT_GRAMMARS = 8  # beside those that requests hold
MASK_SECONDS = 0.03  # on average. An ordinary schema takes about a millisecond, and an ambiguous one far more
MOST_OVERTIME = 2.0


class Compiled:
    """While someone holds it, its grammar is not compiled again."""

    def __init__(self, matcher: LLMatcher) -> None:
        self._matcher = matcher
        self.overtime = 0.0  # seconds that its latest masks took beyond MASK_SECONDS each

    def deep_copy(self) -> "Matcher":
        return Matcher(self._matcher.deep_copy(), self)


class Matcher:
    """One sequence's place in a grammar. Every other sequence waits for its masks, so they are timed."""

    def __init__(self, matcher: LLMatcher, compiled: Compiled) -> None:
        self._matcher = matcher
        self._compiled = compiled
        self.consume_token = matcher.consume_token
        self.is_error = matcher.is_error
        self.get_error = matcher.get_error

    def compute_logit_bias(self) -> bytes:
        start = time.thread_time()
        allowed = self._matcher.compute_logit_bias()
        self._compiled.overtime = max(0, self._compiled.overtime + time.thread_time() - start - MASK_SECONDS)
        return allowed


class Matchers:
    """Compiles grammars for one vocabulary. Any thread may use it."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, size: int, end_tokens: list[int]) -> None:
        self._tokenizer = tokenizer
        self._size = max(size, len(tokenizer))
        self._end_tokens = end_tokens
        self._held = WeakValueDictionary[str, Compiled]()
        self._latest = deque[Compiled](maxlen=KEPT_GRAMMARS)
        threading.stack_size(4 * trial.STACK)  # of every later thread: what passed the trial must fit here

    def checked(self, grammar: str) -> Compiled:
        """For a client's grammar, which is first tried in a process of its own. It may take seconds."""
        if grammar not in self._held:
            command = [sys.executable, "-P", trial.__file__]
            # In its own session, a Ctrl-C that is meant for the server does not reach it.
            result = subprocess.run(command, input=grammar.encode(), capture_output=True, start_new_session=True)
            if result.returncode < 0:
                raise ValueError(
                    f"the schema cannot be enforced: it is too complex to compile within {trial.SECONDS} s, "
                    f"{trial.MEMORY >> 20} MiB of memory and {trial.STACK >> 20} MiB of stack"
                )
            if not result.stdout:
                raise RuntimeError(f"the trial of a grammar failed: {result.stderr.decode(errors='replace')[-300:]}")
            if result.stdout != b"ok":
                raise _refusal(result.stdout.decode())
        return self.compiled(grammar)

    def compiled(self, grammar: str) -> Compiled:
        """For a grammar that has been checked, here or on the first rank."""
        if compiled := self._held.get(grammar):
            return compiled
        matcher = LLMatcher(self._trie, grammar, log_level=0, limits=trial.LIMITS)
        if matcher.is_error():
            raise _refusal(matcher.get_error())
        compiled = self._held.setdefault(grammar, Compiled(matcher))
        self._latest.append(compiled)
        return compiled

    @cached_property
    def _trie(self) -> LLTokenizer:
        if not self._end_tokens:
            raise ValueError("this model has no token that ends a turn, so its replies cannot be constrained")
        return llguidance.hf.from_tokenizer(self._tokenizer, self._size, self._end_tokens)


def _refusal(error: str) -> ValueError:
    cause = re.sub(r"^at \d+\(\d+\): ", "", error.splitlines()[0])  # a place in our grammar means nothing to a client
    return ValueError(f"the schema cannot be enforced: {cause[:300]}")
