"""Between text and token ids: each token's bytes, and an encoding in which people's text stays text."""

import json
import re
from functools import cached_property

from tokenizers import Tokenizer, normalizers
from transformers import PreTrainedTokenizerFast

from moezoo.text.schemas import Json

# Put inside a control token's spelling, it keeps the tokenizer from seeing one, and is then dropped.
# Unicode reserves these code points for a program's internal use.
BREAK = "\ufdd0\ufdd1"

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_OTHERS = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(256 + i): byte for i, byte in enumerate(_OTHERS)}


class Vocabulary:
    """Any thread may use it."""

    def __init__(self, tokenizer: PreTrainedTokenizerFast) -> None:
        added = tokenizer.added_tokens_decoder
        self.added = {index: token.content for index, token in added.items()}
        self.special = {index for index, token in added.items() if token.special}
        # GLM's <think> and <tool_call> steer the model, although they are not marked as special.
        self.controls = {
            text: index for index, text in self.added.items() if index in self.special or re.fullmatch("<.+>", text)
        }
        fields = json.loads(tokenizer.backend_tokenizer.to_str())
        for token in fields["added_tokens"]:
            token["normalized"] &= token["content"] not in self.controls  # so they are sought before BREAK is dropped
        self._decoder = json.dumps(fields["decoder"])
        self._core = Tokenizer.from_str(json.dumps(fields | dict(padding=None, truncation=None)))
        steps = [normalizers.Replace(BREAK, ""), self._core.normalizer]
        self._core.normalizer = normalizers.Sequence([step for step in steps if step is not None])
        self._bytes: dict[int, bytes] = {}

    def quoted(self, value: Json) -> Json:
        """The same text or JSON, in which `encode` will find no control token."""
        if isinstance(value, str):
            return self._starts_of_controls.sub(rf"\g<0>{BREAK}", value)
        if isinstance(value, dict):
            return {self.quoted(key): self.quoted(member) for key, member in value.items()}
        return [self.quoted(member) for member in value] if isinstance(value, list) else value

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise ValueError("the prompt is not valid UTF-8 text") from None
        # Only the batch form lets go of the GIL.
        return self._core.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids

    def bytes_of(self, token: int) -> bytes:
        """Empty for an id that only pads the model's table."""
        if token not in self._bytes:
            self._bytes[token] = self._spell(token)
        return self._bytes[token]

    def decode(self, tokens: list[int]) -> str:
        return self._core.decode_batch([tokens], skip_special_tokens=False)[0]

    @cached_property
    def _starts_of_controls(self) -> re.Pattern[str]:
        rests: dict[str, list[str]] = {}
        for text in (BREAK, *self.controls):
            rests.setdefault(text[0], []).append(re.escape(text[1:]))
        return re.compile("|".join(f"{re.escape(first)}(?={'|'.join(own)})" for first, own in rests.items()))

    def _spell(self, token: int) -> bytes:
        name = self._core.id_to_token(token)
        if name is None or token in self.added:
            return self.added.get(token, "").encode()
        if "ByteLevel" in self._decoder and all(character in BYTE_OF for character in name):
            return bytes(BYTE_OF[character] for character in name)
        if "ByteFallback" in self._decoder and re.fullmatch("<0x[0-9A-F]{2}>", name):
            return bytes.fromhex(name[3:5])
        # A decoder may drop the space that starts a text, so the token is read in second place.
        return self.decode([token, token])[len(self.decode([token])) :].encode()
