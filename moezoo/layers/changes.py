"""How a replay learns that some layer has changed, without looking at every layer before each step."""

from collections.abc import Callable
from typing import Any


class Changes:
    latest = object()  # another object after each change to any layer's attributes, parameters, buffers or children


def reporting(method: Callable[..., Any]) -> Callable[..., Any]:
    def change(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            Changes.latest = object()

    return change


class ReportingDict(dict):
    """For a module's tables, to which `register_buffer` and `torch.func.functional_call` write directly."""

    def __reduce__(self) -> tuple:
        return dict, (), None, None, iter(self.items())


for _name in ("__setitem__", "__delitem__", "__ior__", "clear", "pop", "popitem", "setdefault", "update"):
    setattr(ReportingDict, _name, reporting(getattr(dict, _name)))
