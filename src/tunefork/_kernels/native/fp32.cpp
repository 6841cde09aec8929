// The attention and the products once more, for operands in fp32. They need no more than AVX2.
#define IN_FP32
#include "attention.cpp"
#include "product.cpp"
