"""The weight formats. Each is one file here, which calls `register`; `weights.Format` says what it must declare."""

from importlib import import_module
from pkgutil import iter_modules

from moezoo.formats.floats import FLOAT_FORMATS
from moezoo.formats.weights import FORMATS, GROUP, Codes, Weight, allocate, dtype_name

for _file in iter_modules(__path__):
    if _file.name not in ("quantize", "editing", "feedback"):  # which read the finished table
        import_module(f"{__name__}.{_file.name}")

__all__ = ["FLOAT_FORMATS", "FORMATS", "GROUP", "Codes", "Weight", "allocate", "dtype_name"]
