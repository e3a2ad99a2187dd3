"""The weight formats."""

from moezoo.formats.weights import FLOAT_FORMATS, GROUP, Codes, Weight, allocate, dtype_name

__all__ = ["FLOAT_FORMATS", "GROUP", "Codes", "Weight", "allocate", "dtype_name"]
