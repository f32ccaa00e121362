"""What to run: a GEMM, a chain of them, or streams of reads and writes, on one chip."""
