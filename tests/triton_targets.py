"""Compiling a Triton kernel ahead of time, for each architecture on which Triton's kernels are offered."""

import pytest

NO_TRITON = "Triton has no build for this platform"
# Each with its kind of binary and its kilobytes of shared memory. The sm_80 build also runs on consumer cards, which
# have less shared memory than an A100.
TARGETS = {
    "sm_80": (("cuda", 80, 32), "cubin", 99),
    "sm_90": (("cuda", 90, 32), "cubin", 227),
    "sm_100": (("cuda", 100, 32), "cubin", 227),
    "sm_120": (("cuda", 120, 32), "cubin", 99),
    "gfx90a": (("hip", "gfx90a", 64), "hsaco", 64),
    "gfx942": (("hip", "gfx942", 64), "hsaco", 64),
    "gfx1100": (("hip", "gfx1100", 32), "hsaco", 64),
}
TARGETS_FOR_DECODING = {"sm_75": (("cuda", 75, 32), "cubin", 64), **TARGETS}


def assert_compiles_and_fits(function, signature, constants, launch, architecture):
    triton = pytest.importorskip("triton", reason=NO_TRITON)
    target, binary, shared_kilobytes = TARGETS_FOR_DECODING[architecture]
    signature = {name: "constexpr" if name in constants else signature[name] for name in function.arg_names}
    # As a launch finds torch's tensors aligned, which lets the loads be pipelined through shared memory.
    aligned = {(n,): [["tt.divisibility", 16]] for n, each in enumerate(signature.values()) if each.startswith("*")}
    source = triton.compiler.ASTSource(function, signature, constants, aligned)
    built = triton.compile(source, triton.backends.compiler.GPUTarget(*target), launch)
    assert built.asm[binary].startswith(b"\x7fELF")
    assert built.metadata.shared <= shared_kilobytes * 1024
