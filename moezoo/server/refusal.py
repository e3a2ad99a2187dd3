"""Errors, in the shapes that OpenAI's and Anthropic's clients parse."""

from moezoo.server.log import cause_of, printable
from moezoo.text.schemas import Schema

OVERFLOW = "context_length_exceeded"
KINDS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
    503: "overloaded_error",
}


class Refusal(Exception):
    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.param = param
        self.code = code

    @property
    def cause(self) -> str:
        """For the log, which has none of a client's text."""
        if self.code == OVERFLOW:
            return str(self)
        if self.param:
            return f"{printable(self.param)}: {cause_of(str(self).removeprefix(f'{self.param}: '))}"
        return cause_of(str(self))

    @property
    def body(self) -> Schema:
        """One shape serves both: each client ignores the fields of the other."""
        kind = KINDS.get(self.status, "invalid_request_error")
        return dict(type="error", error=dict(type=kind, message=str(self), param=self.param, code=self.code))
