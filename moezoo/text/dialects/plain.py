"""A template that no dialect claims. It can chat and reason in <think>, and it refuses tools."""

from collections.abc import Sequence

from moezoo.text.dialects.base import Dialect


class Plain(Dialect):
    name = "plain"
    ends = ("<|im_end|>",)

    def end_tokens(self) -> Sequence[str]:
        return [end for end in self.ends if end in self.source]
