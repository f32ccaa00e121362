"""What the cores share: L2 and the memory behind it.

Everything here is written twice, in plain Python for the SimPy engine and compiled for the event engine, and
the two agree exactly. `interface.py` has the types that they share. Read the plain version first.

    Job                     Plain          Compiled
    timing a transfer       plain.py       compiled.py
    hits and evictions      plain_l2.py    block_cache.py, line_cache.py, general_cache.py, scripted.py
    replacement policies    policies.py    compiled_policies.py, own_policy.py
"""
