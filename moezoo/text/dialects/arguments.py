"""The grammar of a call's arguments, for the dialects that do not write them as one JSON object."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import ClassVar

from moezoo.text.grammar import Grammar, either, literal
from moezoo.text.schemas import ANNOTATIONS, TYPES, Case, Json, Resolver, constants, listed, mapped, types
from moezoo.text.strings import string_patterns

FOLLOWED = ANNOTATIONS | {"$ref", "allOf", "anyOf", "oneOf", "nullable"}  # these add nothing to a case
FREE_KEY = "/[A-Za-z0-9_.-]+/"  # where the schema lists no properties


class Arguments(ABC):
    """Those of one tool. Each is enforced by itself: a string is written bare, and anything else as JSON."""

    words: ClassVar[Mapping[str, Json]] = {}  # other spellings of true, false and null

    def __init__(self, grammar: Grammar, name: str) -> None:
        self.grammar = grammar
        self.name = name
        self.resolver = Resolver(grammar.functions[name], grammar.steps, name in grammar.constraints.strict)
        self._values: dict[tuple[int, ...], list[str]] = {}  # many arguments may refer to one large definition

    @abstractmethod
    def argument(self, key: str | None, values: list[str]) -> str:
        """With any key, if that is None. `values` are from `string` and `other`."""

    @abstractmethod
    def string(self, pattern: str | None) -> str:
        """A string with what closes it. `pattern` is a terminal that it must match."""

    @abstractmethod
    def other(self, expression: str) -> str:
        """Any other value with what closes it."""

    def expression(self) -> str:
        try:
            ways = self.ways()
        except ValueError as error:
            raise ValueError(f"the parameters of {self.name} cannot be enforced: {error}") from None
        self.grammar.steps = self.resolver.steps
        if self.resolver.is_strict:  # never written, but compiled: llguidance then refuses each keyword that it lacks
            ways.append(f"NOTHING {self.grammar.json_arguments(self.name, self.resolver.root)}")
        return either(ways)

    def ways(self) -> list[str]:
        ways = [self.arguments(case) for case in self.resolver.cases(self.resolver.root) if "object" in types(case)]
        if not ways:
            raise ValueError("no object fits them")
        return ways

    def arguments(self, case: Case) -> str:
        required = dict.fromkeys(key for part in case for key in listed(part.get("required")) if isinstance(key, str))
        keys = dict.fromkeys(key for part in case for key in mapped(part.get("properties"))) | required
        if not (keys or any(part.get("additionalProperties") is False for part in case)):
            values = self.fitting(self.resolver.member(case, ""))
            is_needed = bool(values) and any(part.get("minProperties") for part in case)
            self.check(case, is_needed, math.inf)
            return self.repeated(self.argument(None, values), is_needed) if values else '""'
        self.check(case, len(required), len(keys))
        written = {}
        for key in keys:
            if values := self.fitting(self.resolver.member(case, key)):
                written[key] = self.argument(key, values), key in required
            elif key in required:
                raise ValueError(f"no value fits the required argument {key!r}")
        return self.joined(written) if written else '""'

    def repeated(self, argument: str, is_needed: bool) -> str:
        return argument + ("+" if is_needed else "*")

    def joined(self, arguments: dict[str, tuple[str, bool]]) -> str:
        """For each key, its argument and whether that is required."""
        return self.grammar.rule(
            " ".join(own + ("" if is_required else "?") for own, is_required in arguments.values())
        )

    def check(self, case: Case, fewest: int, most: float) -> None:
        """Refuses the rules across arguments that llguidance would follow in JSON. `fewest` and `most` are written."""
        for part in case if self.resolver.is_strict else ():
            unmet: list[str] = [keyword for keyword in ("enum", "const", "patternProperties") if keyword in part]
            if isinstance(part.get("minProperties"), int) and part["minProperties"] > fewest:
                unmet.append("minProperties")
            if isinstance(part.get("maxProperties"), int) and part["maxProperties"] < most:
                unmet.append("maxProperties")
            if unmet:
                raise ValueError(f"this model writes each argument by itself, so {unmet[0]} cannot span them")

    def fitting(self, schema: Json) -> list[str]:
        """The ways to write a value that fits it."""
        values = []
        for way in self.resolver.cases(schema):
            parts = [part for part in way if part.keys() - FOLLOWED]
            identity = tuple(map(id, parts))
            if identity not in self._values:
                self._values[identity] = self.values(parts, types(parts))
            values += self._values[identity]
        return values

    def values(self, case: Case, allowed: set[str]) -> list[str]:
        """Those of the `allowed` types."""
        is_strict = self.resolver.is_strict
        listing = constants(case)
        ways = []
        if others := sorted(allowed - {"string"}):
            parts = [{key: value for key, value in part.items() if key not in FOLLOWED} for part in case]
            schema = self.resolver.standalone(dict(allOf=[*parts, dict(type=others)]))
            self.resolver.spend(len(repr(schema)) // 64)
            ways.append(self.other(self.grammar.json(schema, is_strict)))
        for word, value in self.words.items():
            if TYPES[type(value)] in allowed and (listing is None or any(own is value for own in listing)):
                ways.append(self.other(literal(word)))
        if "string" in allowed:
            patterns = [pattern for part in case for pattern in string_patterns(part, is_strict)]
            if listing is not None:
                patterns.append(either([literal(text) for text in listing if isinstance(text, str)]))
            ways.append(self.string(" & ".join(patterns) or None))
        return ways
