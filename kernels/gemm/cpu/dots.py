"""The integer dot-product instructions of each kind of CPU: AVX2, VNNI and Arm's `sdot`.

Every operand is a vector of 32-bit words. A word of codes or inputs holds a pair of int16 or a quad of bytes,
and the products within a word are added to that lane's sum.
"""

import ctypes
import math
import platform
from typing import Any

from llvmlite import binding, ir
from numba.extending import models, register_model

from tp_engine.kernels.runtime.cpu.intrinsics import CPU_FEATURES, I32, LANES, WORDS, Numbers, every

ZEROS = every(WORDS, 0)
# The entry of Linux's auxiliary vector that lists a processor's features, and its bit for `sdot`.
AT_HWCAP = 16
HWCAP_ASIMDDP = 1 << 20

binding.initialize_native_asmparser()


class Dots:
    """A processor with no integer dot products, and the interface of those that have some."""

    has_pairs = False
    has_quads = False
    takes_signed_codes = False  # Whether the codes in a quad may be signed. Inputs always are.
    largest_quad_sum = math.inf  # The largest sum that `add_quads` can hold for each two bytes of a word.

    def add_pairs(self, b: Any, sums: Any, codes: Any, inputs: Any) -> Any:
        """Add the products of int16 pairs to the sums.

        Without `has_pairs` it is never called, since `Packing` then chooses float tiles.
        """
        raise TypeError(f"{type(self).__name__} has no dot product of pairs")

    def add_quads(self, b: Any, sums: Any, codes: Any, inputs: Any) -> Any:
        """Add the products of byte quads to the sums.

        Without `has_quads` it is never called, since `Packing` then chooses float tiles.
        """
        raise TypeError(f"{type(self).__name__} has no dot product of quads")

    def total_of_quads(self, b: Any, sums: Any) -> Any:
        """Convert the sums that `add_quads` has accumulated to int32."""
        return sums

    def constant(self, b: Any, word: int) -> Any:
        """Return a vector filled with this word, for use within a tile."""
        return every(WORDS, word)


class X86(Dots):
    """The base of the x86 dot products, which are written in inline assembly.

    A tile has no register to spare, and LLVM would reorder its sums and spill.
    """

    has_pairs = True
    has_quads = True

    def constant(self, b: Any, word: int) -> Any:
        """Load the vector from memory at each use, so that it holds no register in between."""
        return _assembly(b, "vmovups $1, $0", "m", every(WORDS, word))


class Avx2(X86):
    """AVX2, and AVX-512 without VNNI. Quads are summed as two int16, so only small products fit."""

    largest_quad_sum = 2**15 - 1

    def add_pairs(self, b: Any, sums: Any, codes: Any, inputs: Any) -> Any:
        products = _assembly(b, "vpmaddwd $2, $1, $0", "v,v", codes, inputs)
        return products if sums is ZEROS else _assembly(b, "vpaddd $2, $0, $0", "0,v", sums, products)

    def add_quads(self, b: Any, sums: Any, codes: Any, inputs: Any) -> Any:
        products = self.pairs_of(b, codes, inputs)
        return products if sums is ZEROS else _assembly(b, "vpaddw $2, $0, $0", "0,v", sums, products)

    def total_of_quads(self, b: Any, sums: Any) -> Any:
        return _assembly(b, "vpmaddwd $2, $1, $0", "v,m", sums, every(WORDS, 0x00010001))

    def pairs_of(self, b: Any, codes: Any, inputs: Any) -> Any:
        """Multiply the bytes, and sum each two neighbouring products into a saturating int16."""
        return _assembly(b, "vpmaddubsw $2, $1, $0", "v,v", codes, inputs)


class Vnni(X86):
    """AVX-VNNI and AVX-512 VNNI, which differ only in width and encoding."""

    prefix = "" if LANES == 16 else "{vex} "

    def add_pairs(self, b: Any, sums: Any, codes: Any, inputs: Any) -> Any:
        return _assembly(b, f"{self.prefix}vpdpwssd $3, $2, $0", "0,v,v", sums, codes, inputs)

    def add_quads(self, b: Any, sums: Any, codes: Any, inputs: Any) -> Any:
        return _assembly(b, f"{self.prefix}vpdpbusd $3, $2, $0", "0,v,v", sums, codes, inputs)


class ArmDotProduct(Dots):
    """NEON with `sdot`. It multiplies int16 no faster than float32, so it has no pairs."""

    has_quads = True
    takes_signed_codes = True

    def add_quads(self, b: Any, sums: Any, codes: Any, inputs: Any) -> Any:
        register = ir.VectorType(I32, 4)
        kind = ir.FunctionType(register, [register] * 3)
        # LLVM's own intrinsic would compile only for a processor that LLVM knows by name.
        sdot = ".arch_extension dotprod\nsdot $0.4s, $2.16b, $3.16b"
        halves = []
        for first in (0, 4):
            lanes = register(list(range(first, first + 4)))
            operands = [b.shuffle_vector(words, words, lanes) for words in (sums, codes, inputs)]
            halves.append(b.asm(kind, sdot, "=w,0,w,w", operands, side_effect=False))
        return b.shuffle_vector(*halves, WORDS(list(range(LANES))))


class Int16Pairs(Numbers):
    """The Numba type of a pointer to words of two int16, which a tile multiplies with these dot products.

    Anything else reads and writes the words as if they were float32.
    """

    def __init__(self, dots: Dots) -> None:
        super().__init__("float32")
        self.dots = dots
        self.name = f"int16_pairs_{type(dots).__name__}"


register_model(Int16Pairs)(models.PointerModel)


def _assembly(b: Any, instruction: str, constraints: str, *operands: Any) -> Any:
    """Emit one x86 instruction, which LLVM may not reorder with the others or with loads."""
    kind = ir.FunctionType(WORDS, [WORDS] * len(operands))
    return b.asm(kind, instruction, f"=v,{constraints},~{{memory}}", operands, side_effect=True)


def _of_this_processor() -> Dots:
    if platform.machine() == "aarch64":  # LLVM's list of the host's features leaves out the dot products.
        return ArmDotProduct() if ctypes.CDLL(None).getauxval(AT_HWCAP) & HWCAP_ASIMDDP else Dots()
    vnni, plain = ("+avx512vnni", "+avx512bw") if LANES == 16 else ("+avxvnni", "+avx2")
    if vnni in CPU_FEATURES:
        return Vnni()
    return Avx2() if plain in CPU_FEATURES else Dots()


HOST_DOTS = _of_this_processor()
NO_DOTS = Dots()
