"""Run a back end's operations on seeded inputs and measure them against the reference.

`tp-engine doctor`, the tests and the kernel benchmark all build their cases here.
"""

from tp_engine.kernels.checks.attention import Layer, Span
from tp_engine.kernels.checks.case import Case
from tp_engine.kernels.checks.experts import Mixture
from tp_engine.kernels.checks.latent_attention import LatentLayer
from tp_engine.kernels.checks.matrices import GROUPED_FORMATS
from tp_engine.kernels.checks.standard import Cases, standard_cases

__all__ = ["GROUPED_FORMATS", "Case", "Cases", "LatentLayer", "Layer", "Mixture", "Span", "standard_cases"]
