"""The analytic engine, which times a GEMM in closed form, one wave of tiles at a time.

Take M=256, N=512 and K=1024 in fp16, in tiles of 128 x 256, row by row on two cores. Lines have 512 bytes. A
*strip* is what a tile reads of an operand over all of K: 512 lines of A, or 1,024 lines of B. A tile stores
128 lines of C. A *wave* is the tiles that run side by side, and here there are two:

    Wave   Tiles           Loads      Lines loaded   Lines stored
    1      (0, 0) (0, 1)   A0 B0 B1   2,560          256
    2      (1, 0) (1, 1)   A1 B0 B1   2,560          256

Only B's strips are used again. Between two uses of one of their lines, the cores touch one wave's worth of
lines, so the *reuse distance* is 2,560 + 256 = 2,816. An L2 of 4,096 lines keeps B, and memory supplies 3,072
lines in all. An L2 of 2,048 lines loses B, and memory supplies 5,120.

A tile's time is a roofline. Suppose that each of its 4 panels loads in 1,536 cycles, that each of its 16 K
steps takes 320 cycles on MTE1 and 512 on the cube, and that its store takes 1,024. The cube is then the
slowest, so the first wave takes 1,536 + 320 + 16 x 512 + 1,024 = 11,072 cycles. The second wave loads while
the first one multiplies, and adds only 16 x 512 + 1,024 = 9,216. On a real chip, misses lengthen the loads.
tests/test_worked_examples.py checks these numbers.

Where it fails
--------------

The engine uses the chip's constants, and has no fitted ones besides. It has no jitter, and it charges the
misses of a shared strip to one core. benchmarks/agreement.py compares it with the event engine. The two
differ most in these cases:

- The working set is within about two ways of the size of L2. Which lines survive then depends on how the
  cores interleave. The time can be off by 25% either way, and the width at which reuse is lost by one or two.
- L2 is smaller than one wave. Cores that share a strip in a wave are taken to hit, however far drift or
  ShuffleK has set them apart. The time can be about half of what it should be.
- A modulo index has conflicts under a pitch that is not whole lines, or in split-K's workspace. These are not
  modelled, so the time can be over 30% too short.
- Rows that miss are unaligned, or shorter than a line. The engine uses an average for how far neighbours stay
  in step, and can be off by 20% either way, or by more with a small L2.
- `l2_merging` is `run-ahead`. The cores that share a strip are taken to split its misses evenly, which is off
  by about 10%.
- The tiles differ greatly in length, or have only one or two panels. The waves then blur and the pipeline
  never reaches a steady state. The error is about 10%, and more if there are few tiles.
- Partitions keep copies, or lines with sectors are partly filled. The engine takes an average number of
  copies and ignores the wasted room, which misses about 12% of the traffic on an H100.
- Split-K on one core refills a single L1 buffer only once it is empty. The engine overlaps that load with
  the multiply before it, and can be 15% too fast.
- An order has two steady states, because cores of different waves may or may not fall into step on the same
  strips. For 8192 cubed, row by row on a 910B4 with a modulo index, the line cache hits 32% of the time, the
  block cache 67% and this engine 65%. No model is reliable there.

It always assumes LRU, and it treats `l2_merging=refetch` as `wait`. A note on the result says so.

The modules
-----------

Read them in this order:

    model.py     sets up the tables, and runs the launches
    strips.py    cuts the tensors into strips
    k_splits.py  does so for stream-K and for split-K on one core
    waves.py     walks over the Plan, wave by wave
    reuse.py     finds which of a wave's strips miss
    sharing.py   decides which core pays for a miss, and how long the others wait
    paces.py     times one tile on one core
    records.py   holds the state of the walk
"""
