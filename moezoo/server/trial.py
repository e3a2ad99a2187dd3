"""A program that compiles the grammar on its standard input, and prints what is wrong with it.

Some schemas make llguidance overflow its stack, or take all memory or hours. Here they end only this process.
It imports nothing of moezoo, and so starts at once.
"""

import re
import resource
import sys
import threading

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

SECONDS = 3  # of the processor, so a busy machine refuses no more than an idle one
MEMORY = 512 << 20
STACK = 4 << 20
# These count work, so every rank stops at the same token. A row holds four items for each optional property.
LIMITS = LLParserLimits(max_items_in_row=10_000, verbose_errors=False)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_CPU, (SECONDS, SECONDS))
    if sys.platform == "linux":  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    # The model's vocabulary takes a second to load, so bytes stand in for it, and one of them for each control token.
    grammar = re.sub(r"^(\w+): <\[\d+\]>$", r"\1: <[1]>", sys.stdin.buffer.read().decode(), flags=re.MULTILINE)

    def compile_grammar() -> None:
        matcher = LLMatcher(LLTokenizer("byte"), grammar, log_level=0, limits=LIMITS)
        matcher.compute_logit_bias()
        sys.stdout.buffer.write((matcher.get_error() or "ok")[:1000].encode())

    threading.stack_size(STACK)
    threading.Thread(target=compile_grammar).start()


if __name__ == "__main__":
    main()
