"""The engines, which work out how long a kernel takes on a chip and what it moves through L2.

`machine.py` is the way in to the two event engines, which follow a Program transfer by transfer.
`reference.py` states their model as SimPy processes, and is the place to start reading. `event.py` is the
same model compiled, and agrees with it to the tick. Both pass each transfer to `memory/`. The third engine,
`analytic/`, times a GEMM in closed form. All three take the cost of a step from `costs.py`.

The presets of GPUs run on the same model, with an SM as a core and the stages of shared memory as slots of
L1.
"""
