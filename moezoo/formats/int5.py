"""int5: five bits for each weight, and a scale and a zero point for each group of a row's inputs."""

from moezoo.formats.panels import Narrow
from moezoo.formats.weights import register


class Int5(Narrow):
    name = "int5"
    bits = 5.75
    code_bits = 5
    zero_steps = 4
    overhang = 0.0
    foreign_error = 0.15


register(Int5())
