"""Time the simulation of attention, and see how close the block cache comes to the line cache.

The line cache's time follows its misses. A large GEMM is timed too, as a yardstick for the machine.
"""

import time

from harness import parser_for, report

import l2sim

REFERENCE = l2sim.Gemm(m=4096, n=16384, k=16384)


def timed(work, cache):
    began = time.perf_counter()
    result = l2sim.simulate(work, cache=cache)
    return result, time.perf_counter() - began


def cramped(small):
    """Yield the worst differences where L2 is near the size of the working set, which is the hardest case."""
    works = [
        l2sim.Attention(heads=32, length=4096, causal=True),
        l2sim.Attention(heads=32, kv_heads=8, length=4096, kernel="tilelang"),
        l2sim.Attention(heads=16, length=4096, kernel="pto"),
        l2sim.Attention(heads=32, kv_heads=8, length=1, batch=32, kv_length=2048),
    ]
    works = [l2sim.Attention(heads=2, length=256)] if small else works
    chips = [l2sim.load_soc(l2_size=size) for size in ("8MiB", "32MiB", "64MiB")]
    pairs = [
        [l2sim.simulate(work, soc, cache=cache) for cache in ("line", "block")]
        for work in works
        for soc in chips
    ]
    for key, words in (("time_us", "time"), ("memory_read_bytes", "bytes read from memory")):
        worst = max(abs(getattr(quick, key) / getattr(exact, key) - 1) for exact, quick in pairs)
        yield words, len(pairs), f"{worst:.1%}"


def speeds(small):
    for cache in ("line", "block"):
        timed(l2sim.Attention(heads=2, length=128), cache)  # compiles
    gemm = REFERENCE.replace(m=128, n=256) if small else REFERENCE
    print(f"{gemm}: {min(timed(gemm, 'line')[1] for _ in range(3)):.2f} s")
    for kv_heads in (8, 32):
        for causal in (True, False):
            work = l2sim.Attention(heads=32, kv_heads=kv_heads, length=128 if small else 32768, causal=causal)
            (exact, line_s), (quick, block_s) = timed(work, "line"), timed(work, "block")
            gap = f"{quick.time_us / exact.time_us - 1:+.2%}"
            yield kv_heads, "yes" if causal else "no", f"{line_s:.1f}", f"{block_s:.1f}", gap


def main(argv=None):
    options, command = parser_for(__doc__).parse_args(argv), "attention_speed.py"
    headers = ("KV heads", "Causal", "Line cache, seconds", "Block cache, seconds", "Predictions differ by")
    report(options, "attention_speed", command, headers, speeds(options.small), timed=True)
    headers = ("Attention with 8 to 64 MiB of L2", "Cases", "Worst error of the block cache")
    report(options, "attention_agreement", command, headers, cramped(options.small))


if __name__ == "__main__":
    main()
