"""Huawei's TileSim on the published rows that it can describe, recorded for the accuracy page.

It installs TileSim in a throwaway environment, or in --venv, which is kept. The model is the "classic
engineering" one, which TileSim's own tests hold to profiles of MatMulV3. Each chip is its 910B1 with the
preset's cores, clock and L2 size. Each row gives it the shape, the types and, unless --shape-only, the tile
and the order. Its only banded order is m-group, so for MatMulV3 the bands are as high as the L2 blocks. It
cannot be told of those blocks' width, of panels of two depths, of a bypass or of a warm start.

--store writes validation/cross_validation/tilesim.csv. A --small run installs TileSim too.
"""

import json
import logging
import os
import subprocess
import sys
import venv
from importlib.metadata import distribution
from pathlib import Path
from statistics import mean
from tempfile import TemporaryDirectory

PACKAGE, VERSION = "msopmodeling", "1.0.9"
RECORD = Path(__file__).resolve().parents[1] / "validation" / "cross_validation" / "tilesim.csv"
TYPES = {"fp16": "FLOAT16", "bf16": "DT_BF16", "fp32": "FLOAT"}
BAND_HEIGHTS = {"m-group": "width", "matmulv3": "block_m"}


def job_for(row, shape_only):
    """The chip's figures and TileSim's request, or None if it cannot describe the row."""
    # TileSim's environment runs this file too, and has no l2sim.
    import l2sim

    gemm, kernel = row.gemm, row.kernel
    if not (gemm and row.time_us and row.soc.startswith("Ascend910B")) or row.left_out or row.reason:
        return None
    soc = l2sim.load_soc(row.soc)
    schedule = row.case_on(soc).plan.schedule
    is_plain = gemm.is_plain and gemm.b_layout != "nz" and kernel.split_k == 1
    if schedule.family not in BAND_HEIGHTS or not is_plain or not {gemm.dtype, gemm.out_dtype} <= set(TYPES):
        return None
    cores, band = kernel.block_dim or soc.cores, getattr(schedule, BAND_HEIGHTS[schedule.family])
    tiling = ["CATLASS", kernel.tile_m, kernel.tile_n, kernel.l0_depth, kernel.tile_k, cores, band, 0]
    request = {
        "op_name": "MatMul",
        "input_shapes": [[gemm.m, gemm.k], [gemm.k, gemm.n]],
        "output_shapes": [[gemm.m, gemm.n]],
        "input_precision": [TYPES[gemm.dtype]] * 2,
        "output_precision": [TYPES[gemm.out_dtype]],
        "core_num": cores,
        "tiling_config": None if shape_only else [[tiling]],
    }
    return soc.cores, round(soc.clock_hz / 1e6), soc.l2_size_bytes // 1024, request


def serve():
    """In TileSim's environment: jobs from standard input, and their times to standard output."""
    import yaml

    package = Path(distribution(PACKAGE).locate_file("tilesim"))
    sys.path.insert(0, str(package))
    from api.operator_api.op_latency_predict_engineering import op_latency_predict

    logging.disable()
    folder, path = package / "core/config/arc_config/910B1", Path("910B.yaml").absolute()
    chip = yaml.safe_load((folder / "910B1.yaml").read_text(encoding="utf-8"))
    chip |= {key: str(folder / name) for key, name in chip.items() if str(name).endswith(".csv")}
    for cores, clock_mhz, l2_kib, request in json.load(sys.stdin):
        chip |= {"clock_freq": clock_mhz, "share_mem": {"L2": l2_kib}}
        chip["core_config"] |= {"cube_core_num": cores, "vec_core_num": 2 * cores}
        path.write_text(yaml.safe_dump(chip))
        answer = op_latency_predict(request | {"accelerator": str(path)})
        if "error" in answer:
            raise SystemExit(f"TileSim fails on {request}: {answer['error']}")
        print(answer["latency"])


def predict(jobs, folder):
    """Each job's time in microseconds. TileSim is installed in `folder`, if there is one."""
    with TemporaryDirectory() as scratch:
        folder = Path(folder or scratch).absolute()
        python = folder / ("Scripts" if os.name == "nt" else "bin") / "python"
        if not (folder / "pyvenv.cfg").exists():
            venv.create(folder, with_pip=True)
        subprocess.run([python, "-I", "-m", "pip", "install", "-q", f"{PACKAGE}=={VERSION}"], check=True)
        # -I keeps this folder off the import path, where this file would hide the package of its name.
        command = [python, "-I", Path(__file__).resolve(), "--serve"]
        # TileSim leaves files where it runs.
        printed = subprocess.check_output(command, input=json.dumps(jobs), text=True, cwd=scratch)
    return list(map(float, printed.split()))


def main(argv=None):
    from harness import parser_for, report_records

    from l2sim.base.files.outputs import write_table
    from l2sim.readers.published import bundled_measurements

    parser = parser_for(__doc__)
    parser.add_argument("--venv", metavar="FOLDER")
    parser.add_argument("--shape-only", action="store_true", help="let TileSim choose the tile and the order")
    parser.add_argument("--output", metavar="FILE", help="write the times to this file")
    arguments = parser.parse_args(argv)
    if arguments.store and arguments.shape_only:
        parser.error("the stored times are those with each row's tile, so use --output with --shape-only")
    taken = [(row, job) for row in bundled_measurements() if (job := job_for(row, arguments.shape_only))]
    rows, jobs = zip(*(taken[:2] if arguments.small else taken), strict=True)
    records, errors = [], {}
    for row, time_us in zip(rows, predict(jobs, arguments.venv), strict=True):
        records.append({"source": row.source, "line": row.line, "tilesim_us": round(time_us, 2)})
        for dtype in (row.gemm.dtype, "all"):
            errors.setdefault((row.source, dtype), []).append(time_us / row.time_us - 1)
    report_records(arguments, RECORD, records)
    if arguments.output:
        write_table(arguments.output, records)
    for (source, dtype), signed in sorted(errors.items()):
        sizes = list(map(abs, signed))
        figures = f"mean error {mean(sizes):.1%}, worst {max(sizes):.0%}, bias {mean(signed):+.1%}"
        print(f"{source:24} {dtype:5} {len(sizes):4} rows: {figures}")


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        main()
