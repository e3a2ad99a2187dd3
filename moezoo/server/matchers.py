"""Grammars, compiled by llguidance for one vocabulary."""

from functools import cached_property, lru_cache

import llguidance.hf
from llguidance import LLMatcher, LLParserLimits, LLTokenizer
from transformers import PreTrainedTokenizerFast


class Matchers:
    """Compiles grammars for one vocabulary. Any thread may use it."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast, size: int, end_tokens: list[int]) -> None:
        self._tokenizer = tokenizer
        self._size = max(size, len(tokenizer))
        self._end_tokens = end_tokens
        self.compiled = lru_cache(32)(self._compile)

    @cached_property
    def _trie(self) -> LLTokenizer:
        if not self._end_tokens:
            raise ValueError("this model has no token that ends a turn, so its replies cannot be constrained")
        return llguidance.hf.from_tokenizer(self._tokenizer, self._size, self._end_tokens)

    def _compile(self, grammar: str) -> LLMatcher:
        matcher = LLMatcher(self._trie, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        if matcher.is_error():
            raise ValueError(f"the schema cannot be enforced: {matcher.get_error().splitlines()[0][:300]}")
        return matcher
