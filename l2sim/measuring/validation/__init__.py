"""Compare the model with measured times.

`scoring.py` defines `validate`, `calibration.py` defines `calibrate`, and `profiles.py` defines
`compare_profile`. The other modules serve those three.
"""
