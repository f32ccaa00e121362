"""Searches for a faster order or kernel than the one that the user has, which is called the baseline.

Every search goes through the same five stages. This is `tune` on a GEMM that has 32 widths:

    1. List      The work lists its candidates: the same case in each of the 32 orders.
    2. Screen    The analytic engine estimates them all, and an event engine runs the best 24 again.
    3. Simulate  The best 8 are the finalists. The engine and the cache that the user asked for run them.
    4. Compare   Those that are clearly faster than the baseline are timed on every plausible board.
    5. Choose    The goal takes the simplest of those that beat the baseline, or else keeps the baseline.

A search of tiles has too many candidates to list, so it climbs to its finalists in place of stages 1 and 2.
Afterwards the report runs the finalists under each open assumption, the widths beside the cliff, and any
other orders that the screen puts close to the answer.

There is only this one search. So a shape gets the same answer alone, in a list, from `advise`, and from
`tune_tiles` with every other axis pinned, on any host and with any number of workers.

The calls that users make:
    tune.py           `tune`, for the orders of any work; and `retuned`, for a point of a study
    tile_search.py    `tune_tiles`, with tile_space.py (the moves), climb.py and tile_limits.py (what fits)
    tilings.py        the same call for work that lists its own tiles, such as attention
    shapes.py         `tune_shapes`, for a list of GEMMs
    dispatch.py       its tables over ranges of M, with variants.py (which kernels) and ranges.py (which M)

The search itself:
    setups.py         sets up the search for each purpose: its engine, chips, goal and effort
    search.py         `Search`, which times the candidates and runs stages 2 to 5
    chips.py          the versions of a chip on which candidates are compared
    goals.py          the rules of stage 5; neighbours.py breaks the ties that they leave
    baseline.py       what the user has, which takes some care if that is CANN's own matmul

What is reported:
    choices.py        `Choice`, the record of one kernel and order, on which all the results build
    ranking.py        the results of `tune` and `tune_tiles`, which report.py fills in
    tunings.py        the results of `tune_shapes`, which exports.py writes to files
    causes.py, cliffs.py, headroom.py, other_gains.py, torch_matmul.py, flags.py, notes.py
                      one part of a report each
"""
