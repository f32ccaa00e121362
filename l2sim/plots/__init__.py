"""Draws pictures of results, and writes the timeline of a run for Perfetto.

`drawing.plot` looks up a result's class in the `PICTURES` of the modules `launches`, `tuning`, `studies`,
`measurements` and `reuse`, and calls the function that it finds there. `style` has what all pictures share.
`perfetto` needs no Matplotlib.
"""
