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


def cramped():
    """Where L2 is near the size of the working set, the two caches differ most."""
    works = [
        l2sim.Attention(heads=32, length=4096, causal=True),
        l2sim.Attention(heads=32, kv_heads=8, length=4096, kernel="tilelang"),
        l2sim.Attention(heads=16, length=4096, kernel="pto"),
        l2sim.Attention(heads=32, kv_heads=8, length=1, batch=32, kv_length=2048),
    ]
    chips = [l2sim.load_soc(l2_size=size) for size in ("8MiB", "32MiB", "64MiB")]
    pairs = [
        [l2sim.simulate(work, soc, cache=cache) for cache in ("line", "block")]
        for work in works
        for soc in chips
    ]
    for figure in ("time_us", "memory_read_bytes"):
        worst = max(abs(getattr(quick, figure) / getattr(exact, figure) - 1) for exact, quick in pairs)
        print(f"In {len(pairs)} cases with a small L2, {figure} differs by at most {worst:.1%}")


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
    cramped()


if __name__ == "__main__":
    main()
