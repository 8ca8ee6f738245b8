"""Run a back end's operations on seeded inputs and measure them against the reference.

`tp-engine doctor`, the tests and the kernel benchmark all build their cases here.
"""

from tp_engine.kernels.attention.cases import Layer, Span
from tp_engine.kernels.cases.case import Case
from tp_engine.kernels.cases.standard import Cases, standard_cases
from tp_engine.kernels.gemm.cases import GROUPED_FORMATS
from tp_engine.kernels.mla.cases import MLALayer
from tp_engine.kernels.moe.cases import Mixture

__all__ = ["GROUPED_FORMATS", "Case", "Cases", "Layer", "MLALayer", "Mixture", "Span", "standard_cases"]
