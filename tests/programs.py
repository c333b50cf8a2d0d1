"""Reads facts off the StableHLO text of a lowered program."""

import math
import re


def most_look_ups(program):
    """The most places that any one gather or scatter visits. A TPU visits them one at a time."""
    gathers = re.findall(r'"stablehlo\.gather".*: \(tensor<.*?>, tensor<(.*?)>\) ->', program)
    scatters = re.findall(
        r'"stablehlo\.scatter".*?\}\) : \(tensor<.*?>, tensor<(.*?)>,', program, re.DOTALL
    )
    assert len(gathers) == program.count('"stablehlo.gather"')
    assert len(scatters) == program.count('"stablehlo.scatter"')
    # The last axis of the indices holds the coordinates of one place.
    return max((math.prod(map(int, i.split("x")[:-2])) for i in gathers + scatters), default=0)


def products(program):
    """The lines of the matrix products and convolutions."""
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)


def is_exact(product):
    return product.count("HIGHEST") == 2
