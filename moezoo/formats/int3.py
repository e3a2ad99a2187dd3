"""int3: three bits for each weight, and a scale and a zero point for each group of a row's inputs."""

from moezoo.formats.panels import Narrow
from moezoo.formats.weights import register


class Int3(Narrow):
    name = "int3"
    bits = 3.75
    code_bits = 3
    zero_steps = 16
    overhang = 0.25
    foreign_error = 0.45


register(Int3())
