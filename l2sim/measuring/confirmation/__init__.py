"""This package is `confirm`: it times candidates on a device, and compares the times with the prediction.

A candidate is a kernel and a tile order on one shape. Each travels through the package as a `Measurement`,
which is one row of a measurements file. `confirmation.py` takes these steps:

- It chooses the candidates (`candidates.py`, `telling.py`), or reads them from a file (`row_files.py`).
- It times them on a device (`harness.py`), or hands them to a framework's timing program (`scripts.py`).
- It predicts their times (`judging.py`), and says whether the two rankings agree (`agreement.py`).
"""
