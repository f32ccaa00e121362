"""Does the predicted ranking hold on a GPU, and the predicted traffic?

    python benchmarks/cuda_confirmation.py record FILE    needs a GPU, and Nsight Compute for the bytes
    python benchmarks/cuda_confirmation.py report FILE    needs neither

No preset was fitted to these shapes. The run is taken once and kept whatever it shows.
"""

import csv
import subprocess
import sys
from dataclasses import replace
from itertools import groupby

import l2sim
from l2sim.devices import device_class
from l2sim.readers.measurements import read_measurements, write_measurements

SHAPES = [
    l2sim.Gemm(m=4096, n=14336, k=4096),
    l2sim.Gemm(m=6144, n=12288, k=12288),
    l2sim.Gemm(m=12288, n=8192, k=2048),
    l2sim.Gemm(m=2048, n=16384, k=16384),
]
WIDTHS = (1, 2, 3, 4, 6, 8, 11, 16, 22, 32)
METRIC = "dram__bytes_read.sum"
# Left to itself, the profiler would fix the clocks and flush the cache.
NCU = "ncu --clock-control none --cache-control none --csv --page raw --print-units base -k table_gemm"


def by_shape(path):
    return [list(rows) for _, rows in groupby(read_measurements(path), lambda row: row.gemm)]


def launch_each(path):
    device = device_class("cuda")()
    for rows in by_shape(path):
        bench = device.load(rows[0].gemm, rows[0].start, 0)
        for row in rows:
            bench.time_us(bench.prepare(row.case_on(l2sim.load_soc(row.soc)).plan))


def record(path):
    schedules = [f"n-group:width={width}" for width in WIDTHS]
    soc = l2sim.confirm(SHAPES, device="cuda", schedules=schedules, save=path).soc
    command = [*NCU.split(), "--metrics", METRIC, sys.executable, __file__, "launch_each", path]
    said = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    _units, *counted = csv.DictReader(line for line in said.splitlines() if line.startswith('"'))
    rows = [
        replace(row, memory_read_bytes=int(float(count[METRIC].replace(",", ""))))
        for row, count in zip(read_measurements(path), counted, strict=True)
    ]
    write_measurements(path, rows, soc)


if __name__ == "__main__":
    {"record": record, "launch_each": launch_each}[sys.argv[1]](sys.argv[2])
