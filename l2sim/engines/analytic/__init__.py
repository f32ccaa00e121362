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

tests/test_worked_examples.py checks these numbers. The modules are, in the order in which to read them:

    model.py     sets up the tables, and runs the launches
    strips.py    cuts the tensors into strips
    waves.py     walks over the Plan, wave by wave
    reuse.py     finds which of a wave's strips miss
    sharing.py   decides which core pays for a miss, and how long the others wait
    paces.py     times one tile on one core
    records.py   holds the state of the walk
"""
