"""The CPU kernel: numba functions whose inner loops are explicit LLVM vector code."""
