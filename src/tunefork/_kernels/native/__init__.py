"""Kernels in C++ for x86-64 CPUs with AVX2 or AVX-512. In bf16 they need its bf16 instructions."""
