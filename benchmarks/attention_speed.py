"""How long attention takes to simulate, beside a GEMM in the same run, and how close the block cache comes.

python benchmarks/attention_speed.py
"""

import time

import l2sim

REFERENCE = l2sim.Gemm(m=4096, n=16384, k=16384)


def timed(work, cache):
    began = time.perf_counter()
    result = l2sim.simulate(work, cache=cache)
    return result, time.perf_counter() - began


def main():
    for cache in ("line", "block"):
        timed(l2sim.Attention(heads=2, length=128), cache)  # compiles
    reference_s = min(timed(REFERENCE, "line")[1] for _ in range(3))
    print(f"{REFERENCE}: {reference_s:.2f} s")
    for causal, kv_heads in ((True, 8), (True, 32), (False, 8), (False, 32)):
        work = l2sim.Attention(heads=32, kv_heads=kv_heads, length=32768, causal=causal)
        (exact, line_s), (quick, block_s) = timed(work, "line"), timed(work, "block")
        print(
            f"{work}: line {line_s:.1f} s ({line_s / reference_s:.1f} x the GEMM), "
            f"block {block_s:.1f} s ({block_s / reference_s:.1f} x), "
            f"whose time differs by {quick.time_us / exact.time_us - 1:+.2%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
