"""Tile orders, which the code calls schedules, and the Plan that an order makes.

`schedule.py` defines what a schedule is given and what it returns. `families.py` finds a schedule by name,
and `plan.py` deals its tiles to the cores. The families of orders are in `bands.py`, `l2_blocks.py`,
`aswt.py`, `spmd.py`, `tilelang.py`, `k_splits.py` and `tasks.py`.

Adding a tile order
-------------------
To try an order, pass a plain function as `schedule`; docs/guides/own-kernel.md shows how. To give it a name
and parameters, and to let `tune` search it:

1. Subclass `Schedule` in a module of this folder. Each field becomes a key of `--schedule`::

       @dataclass(frozen=True)
       class Rotated(Schedule):
           family = "rotated"
           shift: int = setting(EXTENT, "Each row starts this many columns further right.", 1)

           def order(self, grid: Grid) -> Order:
               m, n = row_major(grid.tiles_m, grid.tiles_n)
               return Order(m, (n + m * self.shift) % grid.tiles_n)

2. Add the class to `_REGISTERED` in `families.py`.

`--schedule rotated:shift=2` then works in every command, and each Plan is checked to cover C exactly once.
Override `variants` to list the values that `tune --schedules rotated` should try, and `in_words` to describe
the order in its answer. Add the family to `SCHEDULES` in tests/support.py, so that the property tests run it.
docs/reference/tile-orders.md is generated from each family's docstring, its settings and its `sources`, so
write those for users.
"""
