"""int4: half a byte for each weight, and a scale and a zero point for each group of a row's inputs."""

from moezoo.formats.panels import Narrow
from moezoo.formats.weights import register


class Int4(Narrow):
    name = "int4"
    bits = 4.75
    code_bits = 4
    zero_steps = 8
    overhang = 0.125
    foreign_error = 0.3


register(Int4())
