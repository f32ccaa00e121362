"""What is computed (Gemm) and how one core computes a tile of it (Kernel)."""
