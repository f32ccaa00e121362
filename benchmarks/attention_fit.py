"""Fit attention's constants for A2 and the 950 to published times, and cross-validate them.

VENDOR.csv has the times from aiconfigurator-npu, which are not shipped; validation/README.md credits them.
--store writes the constants into models/ and the cross-validation into
validation/cross_validation/attention.csv, and needs that file.

Each row is predicted twice on bare presets: by a fit without the row's origin, and by a fit without its fold.
A row that is not fitted needs no fold, and takes the fit to all the others.
Every fit uses the model's slopes at the stored constants, so run it again if they move far. The rows left
out are simulated in full.

A2's two constants of the vector cores can stand in for each other, so they move from one fit to the next. A
second fit changed A2's mean errors by up to 2 points, TileLang's to 7%, and the worst in decoding to +79%.
"""

from collections import defaultdict
from dataclasses import replace
from statistics import fmean

import numpy as np
from families import RECORDS, ROOT, descend, refit_without, shortest_rows
from family_fit import rewrite
from harness import parser_for, report_records

import l2sim
from l2sim.frameworks.cann.attention import with_cann_kernel
from l2sim.measuring.validation.fitting import HOST_US, Fitter, Quantity, folds_of
from l2sim.problems.attention import load_attention_kernel
from l2sim.readers.attention_times import read_attention_times
from l2sim.running import open_runner

BUNDLED = ROOT / "validation" / "attention"
# Each belief is a prior, its spread, the step for slopes, and the least and most. The priors are round
# numbers, and 256 B is the vector cores' documented peak.
OF_CHIP = {
    "vector_pass_bytes_per_cycle": (220, 60, 12, 64, 256),
    "vector_step_cycles": (200, 300, 50, 0, 3000),
}
SETUP = (5, 10, 1, 0, 50)
OF_KERNELS = {
    "a2": [
        (("cann-tnd", "cann-general"), "setup_us", SETUP),
        (("cann-tnd",), "task_cycles", (2000, 3000, 400, 0, 2e4)),
        (("cann-general",), "softmax_cycles", (2000, 3000, 400, 0, 2e4)),
        (("cann-general",), "mask_cycles", (2000, 3000, 500, 0, 2e4)),
        (("pto",), "setup_us", SETUP),
    ],
    "a5": [
        (("cann-950",), "setup_us", SETUP),
        (("cann-950",), "mask_cycles", (0, 1000, 150, 0, 2e4)),
    ],
}
# The vendor's rows were timed from the host. What that adds is fitted, but is stored in no preset.
VENDOR = "aiconfigurator-npu"
HOST_BELIEF = (10, 20, 1, 0, 100)
LONGEST_FITTED_US = 4000  # Longer rows are dear to simulate, and are only predicted.
VENDOR_STRIDE = 7  # Of the vendor's shorter rows, one in so many is fitted.
STEPS = 5


def read_rows(vendor_path):
    rows = [
        replace(row, origin="cann-bench") for row in read_attention_times(BUNDLED / "cannbench.csv", None)[0]
    ]
    rows = [replace(row, source="cannbench_attention") for row in rows]
    for row in read_attention_times(BUNDLED / "published.csv", None)[0]:
        rows.append(replace(row, origin="pto-isa" if row.source.startswith("ptoisa") else "tilelang-ascend"))
    for name in ("fia_950", "fia_mla_910b3"):
        for row in read_attention_times(BUNDLED / f"{name}.csv", None)[0]:
            rows.append(replace(row, source=name, origin="flash-attention-npu"))
    for row in read_attention_times(vendor_path, "warm")[0] if vendor_path else ():
        rows.append(replace(row, source="vendor_attention_910b", origin=VENDOR, soc="910B2"))
    return [row for row in rows if row.attention and not row.left_out]


def on_presets(fitter, values, rows):
    """Return predicted over measured time for each row, with nothing added for a harness."""
    bare = np.where([quantity.key == HOST_US for quantity in fitter.quantities], 0, values)
    return [1 + row.error for row in fitter.predict(bare, rows)]


def fitter_of(family, measurements, runner):
    """Return a Fitter of the family's rows, and the stored value of each of its quantities."""
    chips = {name: l2sim.load_soc(name) for name in {row.soc for row in measurements}}
    in_family = [row for row in measurements if chips[row.soc].family == family]
    socs = [chips[row.soc] for row in in_family]
    in_family = [
        replace(row, work=with_cann_kernel(row.attention, soc))
        for row, soc in zip(in_family, socs, strict=True)
    ]
    quantities = [Quantity(key, frozenset(range(len(in_family))), *belief) for key, belief in OF_CHIP.items()]
    stored = [socs[0].to_dict()[key] for key in OF_CHIP]
    for names, key, belief in OF_KERNELS[family]:
        rows = frozenset(place for place, row in enumerate(in_family) if row.attention.kernel.name in names)
        quantities.append(Quantity(f"kernel.{key}", rows, *belief, " ".join(names)))
        stored.append(getattr(load_attention_kernel(names[0]), key))
    if rows := frozenset(place for place, row in enumerate(in_family) if row.origin == VENDOR):
        quantities.append(Quantity(HOST_US, rows, *HOST_BELIEF, VENDOR))
        stored.append(HOST_BELIEF[0])
    return Fitter(in_family, socs, quantities, runner), np.array(stored, float)


def rows_to_fit(fitter):
    short = [row for row in fitter.rows if fitter.measurements[row].time_us < LONGEST_FITTED_US]
    vendors = [row for row in short if fitter.measurements[row].origin == VENDOR]
    return sorted({*short} - {*vendors} | {*vendors[::VENDOR_STRIDE]})


def cross_validate(fitter, fitted, slopes, rows):
    """Return a record of each row, as predicted by fits without its fold and without its origin."""
    unseen = sorted({*fitter.rows} - {*rows})
    left_out, preset = {}, dict(zip(unseen, on_presets(fitter, fitted, unseen), strict=True))
    for places in folds_of([fitter.measurements[row] for row in rows]):
        fold = [rows[place] for place in places]
        values = refit_without(fitter, fitted, rows, slopes, fold)
        preset |= zip(fold, on_presets(fitter, values, fold), strict=True)
    for origin in dict.fromkeys(row.origin for row in fitter.measurements):
        of_origin = [row for row in fitter.rows if fitter.measurements[row].origin == origin]
        values = (
            refit_without(fitter, fitted, rows, slopes, of_origin, STEPS)
            if {*of_origin} & {*rows}
            else fitted
        )
        left_out |= zip(of_origin, on_presets(fitter, values, of_origin), strict=True)
        print(f"  without {origin}: {', '.join(f'{value:.3g}' for value in values)}", flush=True)
    return [record_of(fitter, row, left_out[row], preset[row]) for row in fitter.rows]


def record_of(fitter, place, left_out_ratio, preset_ratio):
    """The duration is coarse, so that the record does not republish times that are not ours to ship."""
    row = fitter.measurements[place]
    return {
        "source": row.source,
        "line": row.line,
        "origin": row.origin,
        "soc": fitter.socs[place].name,
        "phase": row.case_on(fitter.socs[place]).describe().measured_as,
        "dtype": row.attention.dtype,
        "left_out_ratio": round(left_out_ratio, 3),
        "preset_ratio": round(preset_ratio, 3),
        "predicted_us": f"{float(f'{preset_ratio * row.time_us:.2g}'):g}",
    }


def report(records):
    groups = defaultdict(list)
    for record in records:
        groups[record["source"], record["soc"], record["phase"]].append(record)
    print("Mean and worst errors on bare presets, without the row's fold and without its origin:")
    for (source, soc, phase), group in groups.items():
        errors = ([record[key] - 1 for record in group] for key in ("preset_ratio", "left_out_ratio"))
        shown = "   ".join(f"{fmean(map(abs, kind)):6.1%} {max(kind, key=abs):+5.0%}" for kind in errors)
        print(f"  {source:22} {soc:17} {phase:8}{len(group):4} rows {shown}")


def store(family, fitter, values):
    for quantity, value in zip(fitter.quantities, values, strict=True):
        if quantity.key in OF_CHIP:
            rewrite(ROOT / f"models/socs/families/{family}.toml", quantity.key, value)
        elif quantity.key != HOST_US:
            for name in quantity.owner.split():
                rewrite(ROOT / f"models/attention/{name}.toml", quantity.key.removeprefix("kernel."), value)


def main(argv=None):
    parser = parser_for(__doc__)
    parser.add_argument("vendor", nargs="?", metavar="VENDOR.csv")
    parser.add_argument("--no-check", action="store_true", help="fit without cross-validating")
    parser.add_argument("--workers", type=int)
    arguments = parser.parse_args(argv)
    if arguments.store and not arguments.vendor:
        parser.error("--store needs VENDOR.csv, since no bundled row runs the kernel cann-tnd")
    measurements, records = read_rows(arguments.vendor), []
    if arguments.small:
        measurements = shortest_rows([row for row in measurements if "950" in row.soc])
    with open_runner(1 if arguments.small else arguments.workers, processes=True) as runner:
        for family in ["a5"] if arguments.small else OF_KERNELS:
            fitter, stored = fitter_of(family, measurements, runner)
            rows = rows_to_fit(fitter)
            slopes = fitter.slopes(stored, rows)
            values, cost = descend(fitter, stored, rows, slopes, STEPS)
            deviations = np.sqrt(np.diag(fitter.covariance(values, rows, slopes)))
            print(f"{family}: cost {cost:.1f} on {len(rows)} rows")
            for quantity, begun, value, deviation in zip(
                fitter.quantities, stored, values, deviations, strict=True
            ):
                print(
                    f"  {quantity.owner:22} {quantity.key:28} {begun:7.4g} -> {value:7.4g} +- {deviation:.2g}"
                )
            if not arguments.no_check:
                records += cross_validate(fitter, values, slopes, rows)
            if arguments.store:
                store(family, fitter, values)
    if records:
        report(records)
        report_records(arguments, RECORDS / "attention.csv", records)


if __name__ == "__main__":
    main()
