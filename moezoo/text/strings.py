"""What a schema demands of a string, as regular expressions in Lark. Some dialects write strings bare."""

from llguidance import regex_to_lark

from moezoo.text.schemas import Schema

_DAY = "(0[1-9]|1[0-9]|2[0-8])"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = "([1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9])"
_DATE = f"({_YEAR}-((0[1-9]|1[0-2])-{_DAY}|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOURS = "T([0-9]+H([0-9]+M([0-9]+S)?)?|[0-9]+M([0-9]+S)?|[0-9]+S)"
_LABEL = "[A-Za-z0-9]([A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOST = rf"{_LABEL}(\.{_LABEL})*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_HEX = "[0-9A-Fa-f]"
_GROUP = f"{_HEX}{{1,4}}"
_SHORTENED = [  # with so many groups before the "::"
    ":".join([_GROUP] * before) + "::" + (f"({_GROUP}(:{_GROUP}){{0,{6 - before}}})?" if before < 7 else "")
    for before in range(8)
]
_PATH = f"([A-Za-z0-9._~!$&'()*+,;=:@/?-]|%{_HEX}{{2}})*"

# Every text that one of these matches has the format. A few rare spellings, such as a leap second, are not offered.
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "duration": f"P(([0-9]+Y([0-9]+M([0-9]+D)?)?|[0-9]+M([0-9]+D)?|[0-9]+D)({_HOURS})?|{_HOURS}|[0-9]+W)",
    "email": rf"[\w%+'-]+(\.[\w%+'-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": "|".join([f"{_GROUP}(:{_GROUP}){{7}}", *_SHORTENED]),
    "uuid": "-".join(f"{_HEX}{{{digits}}}" for digits in (8, 4, 4, 4, 12)),
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:{_PATH}(#{_PATH})?",
}


def string_patterns(part: Schema, is_strict: bool) -> list[str]:
    """A string fits this part of a schema if it matches them all."""
    patterns = []
    shortest, longest = (part[key] if type(part.get(key)) is int else None for key in ("minLength", "maxLength"))
    if shortest or longest is not None:
        patterns.append(f"(?s:.{{{shortest or 0},{'' if longest is None else longest}}})")
    if isinstance(pattern := part.get("pattern"), str):
        # A schema's pattern may match anywhere, and a grammar's must match all.
        before = "" if "^" in pattern.replace("[^", "") else "(?s:.*)"
        after = "" if "$" in pattern.replace("\\$", "") else "(?s:.*)"
        body = pattern.removeprefix("^") if after else pattern.removeprefix("^").removesuffix("$")
        patterns.append(f"{before}({body}){after}")
    if isinstance(name := part.get("format"), str):
        if name in FORMATS:
            patterns.append(FORMATS[name])
        elif is_strict:
            raise ValueError(f"the format {name!r} cannot be enforced")
    return [f"/{regex_to_lark(text, 'dw')}/" for text in patterns]
