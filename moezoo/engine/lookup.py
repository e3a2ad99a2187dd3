"""Prompt lookup: where a sequence's last tokens have come before, what followed them then is drafted.

How far to trust a match is learnt from the sequence itself. Every token shows whether the match at hand predicted it,
drafted or not, so a text in which drafts lose stops getting them, and one that starts to copy gets them again.
"""

from torch import Tensor

from moezoo.engine.prompt import Prompt

# With its own token that makes a pass of 16, which gives each token the same bits as decoding it alone.
LOOKUP_DRAFTS = 15
DRAFT_COST = 0.4  # of a plain step, for one more draft: it brings experts of its own
DRAFT_COUNTS = 1, 2, 3, 7, 15  # each size of a pass needs a capture of its own, so there are few
SHORTEST_MATCH, LONGEST_MATCH = 2, 32
# The chance that a match goes on for one more token, by the bits of its length: 2 to 3, 4 to 7, and so on up to 32.
PRIOR_CHANCES = {2: 0.3, 3: 0.55, 4: 0.75, 5: 0.88, 6: 0.96}
# A long copy that breaks off, as at a changed name, usually goes on within so many tokens, here and in its source.
COPY_LENGTH, LONGEST_CHANGE = 16, 10
LAST_CHARACTER = 0xFFFFF  # a later token passes for an earlier one, which can only spoil a guess
PRIOR_WEIGHT = 4  # in tokens seen
MEMORY = 0.97  # the weight of what a token has shown, after another with a match of the same class


class Lookup:
    def __init__(self, most: int = LOOKUP_DRAFTS) -> None:
        self.counts = [count for count in DRAFT_COUNTS if count < most] + [most]
        self.text = ""  # a character for each token, since Python searches a string at the speed of C
        self.source = 0  # the place after the earlier copy of the last `matched` tokens
        self.matched = 0
        self.broken_source = 0  # where the last long copy broke off
        self.broken_at = -LONGEST_CHANGE  # and the length of the text then
        self.hits = {bits: PRIOR_WEIGHT * chance for bits, chance in PRIOR_CHANCES.items()}
        self.tries = dict.fromkeys(PRIOR_CHANCES, float(PRIOR_WEIGHT))

    def __call__(self, prompt: Prompt, ids: Tensor, *_: object) -> list[int]:
        new = "".join([chr(token & LAST_CHARACTER) for token in ids[0, len(self.text) :].tolist()])
        for character in new if self.text else [new]:
            self._add(character)
        if not self.matched:
            return []
        count = self._best_count()
        following = self.text[self.source : self.source + count]
        return list(map(ord, (following * count)[:count]))  # a source that runs into the end repeats

    def _add(self, new: str) -> None:
        """The whole prompt, or one token."""
        if self.matched:
            bits = self.matched.bit_length()
            is_hit = self.text[self.source : self.source + 1] == new
            self.hits[bits] = MEMORY * self.hits[bits] + (1 - MEMORY) * PRIOR_WEIGHT * PRIOR_CHANCES[bits] + is_hit
            self.tries[bits] = MEMORY * self.tries[bits] + (1 - MEMORY) * PRIOR_WEIGHT + 1
            if self.matched > COPY_LENGTH + 1 and not is_hit:
                self.broken_source, self.broken_at = self.source, len(self.text)
            self.matched = min(self.matched + 1, LONGEST_MATCH) if is_hit else 0
            self.source += 1
        self.text += new
        if self.matched < COPY_LENGTH and len(self.text) < self.broken_at + LONGEST_CHANGE:
            self._resume_copy()
        self._find_longer_match()

    def _resume_copy(self) -> None:
        """The last two tokens, or one, just after the break count as a long match."""
        stop = min(self.broken_source + LONGEST_CHANGE, len(self.text) - 1)
        for length in (2, 1):
            if (start := self.text.find(self.text[-length:], self.broken_source, stop)) >= 0:
                self.source, self.matched = start + length, COPY_LENGTH
                return

    def _find_longer_match(self) -> None:
        """The latest of the longest."""
        text = self.text
        end = len(text) - 1
        length = max(self.matched + 1, SHORTEST_MATCH)
        while length <= LONGEST_MATCH and (start := text.rfind(text[-length:], 0, end)) >= 0:
            end = start + length
            self.source, self.matched = end, length
            length += 1

    def _best_count(self) -> int:
        """The number of drafts with the most accepted tokens to expect, less their cost."""
        gains = [0.0]
        chance = 1.0
        for matched in range(self.matched, self.matched + min(self.counts[-1], len(self.text))):
            bits = min(matched, LONGEST_MATCH).bit_length()
            chance *= self.hits[bits] / self.tries[bits]
            gains.append(gains[-1] + chance - DRAFT_COST)
            if chance < DRAFT_COST / 2:
                break
        return max([0, *(count for count in self.counts if count < len(gains))], key=gains.__getitem__)
