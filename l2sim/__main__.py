"""Lets `python -m l2sim` stand for the `l2sim` command."""

from l2sim.cli.main import main

main()
