"""Shortens the list of configs that a framework's autotuner compiles and times, and saves what it measured.

triton.py, tilelang.py    turn one call of an autotuner into a workload for each config
shortlists.py             decides which of any such workloads to keep
pruner.py                 what both share: never failing, warning once, and saving the times
"""
