"""Kernels in C++ for x86-64 CPUs with AVX-512 and its bf16 instructions."""
