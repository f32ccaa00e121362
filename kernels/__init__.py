"""This package has the devices on which `l2sim confirm` times kernels. It is installed as l2sim_kernels.

`host.py`, `cuda.py` and `npu.py` each define one device. All their kernels read the order of tiles from a
table (`table.py`), so any schedule runs without new kernel code. The cuda and npu devices share one Triton
kernel (`triton_gemm.py`), and the code that launches it through torch.
"""
