"""`Soc`, the description of a chip, and the variants of a chip that published data cannot rule out.

docs/model.md explains how the engines use each setting.
"""

from collections.abc import Mapping
from copy import copy
from dataclasses import dataclass, field

from l2sim.base.errors import InputError
from l2sim.base.migrations import refuse_removed
from l2sim.base.settings import values
from l2sim.base.settings.fields import Setting, Settings, setting
from l2sim.base.settings.presets import Origin, SourcedSettings, SourcedValue, values_of
from l2sim.base.settings.values import choice, either, integer, number, optional, several, size
from l2sim.hardware.replacement import REPLACEMENT

MAX_CORES = 1024
MAX_WAYS = 2**14
MAX_L2_LINES = 2**25
MAX_SECTORS = 32  # in one line
MAX_LOADS_IN_FLIGHT = 8
MERGING = ("wait", "run-ahead", "no-wait", "refetch")
UNSETTLED = ("safe-capacity", "hashed-index", "run-ahead", "no-wait", "other-memory")

_BUFFER = size(0, 2**40)
_RATE = number(0.01, 1e9)
_CYCLES = number(0, 1e6)
_MACS = integer(0, 2**30)
_FACTOR = number(0.1, 100)
_REQUEST = optional(size(16, 2**12))
_BY_USER = Origin("assumed", "set by the user")
_DEFAULT_ORIGIN = Origin("assumed", "l2sim's default")
_MADE_TO_FIT = Origin("assumed", "the nearest that fits the chip's other settings")
_GEOMETRY = ("line_size", "sector_size", "l2_partitions", "cores", "l2_size", "l2_ways")
DEFAULT = "default"  # This names the assumption that a chip is just as its settings say.
ASSUMPTION = choice(DEFAULT, *UNSETTLED)
# `assume` handles other-memory apart, because its value depends on the chip.
_ASSUMED_SETTINGS = {
    "safe-capacity": {"l2_capacity": "safe"},
    "hashed-index": {"l2_index": "hashed"},
    "run-ahead": {"l2_merging": "run-ahead"},
    "no-wait": {"l2_merging": "no-wait"},
}
# Stating one of these keys switches off the inherited setting that it replaces, so that nothing counts twice.
_SWITCHES_OFF: dict[str, tuple[str, object]] = {
    "memory_bandwidth": ("other_memory_bandwidth", None),
    "miss_cycles": ("memory_latency", 0),
}


@dataclass(frozen=True, kw_only=True)
class Soc(Settings):
    """A chip, or one board that has that chip: its cores, buffers, L2, memory and rates.

    Get one from `load_soc`, and vary it with `replace`, as in `load_soc("910B4").replace(l2_size="48MiB")`. A
    Soc never changes, and two are equal if all their settings are.

    Each setting carries its description where it is declared below. `l2sim socs NAME` lists them all.

    Attributes:
        origins: The status and the source of each setting's value, by key.

    Raises:
        InputError: A setting is out of range, or the sizes of L2, its lines, its sectors and its partitions
            do not fit together.
    """

    name: str = setting(values.TEXT, "name in reports")
    caution: str = setting(values.TEXT, "a warning to print with every result", "")
    family: str = setting(values.TEXT, "the family whose plausible boards apply, such as a2", "")

    cores: int = setting(integer(1, MAX_CORES), "cube cores")
    clock_hz: float = setting(values.CLOCK, "core clock", key="clock")
    launch_us: float = setting(number(0, 1e6), "fixed cost of one launch")
    tiling_read_us: float = setting(
        number(0, 1e3), "added to CANN's matmuls for each core, which must read its tiling", 0
    )
    group_list_us: float = setting(
        number(0, 1e3), "added to CANN's GroupedMatmul, which first reads its groups' sizes and addresses", 0
    )
    core_launch_us: float = setting(number(0, 1e3), "added to a launch for each cube core that it starts", 0)
    memory_bandwidth_bytes_per_s: float = setting(
        values.BANDWIDTH, "memory's rate for the whole chip, reads plus writes", key="memory_bandwidth"
    )
    other_memory_bandwidth_bytes_per_s: float | None = setting(
        optional(values.BANDWIDTH),
        "that rate on a board with the other vendor's memory",
        None,
        key="other_memory_bandwidth",
    )
    memory_latency_ns: float = setting(
        values.LATENCY, "how much longer a miss takes than a hit", 0, key="memory_latency"
    )
    memory_channels: float | None = setting(
        optional(number(1, 1024)), "memory channels that a load is spread over", None
    )
    miss_cycles: float = setting(_CYCLES, "added for each line fetched, in place of a latency", 0)
    burst_size_bytes: int | None = setting(
        _REQUEST, "smallest piece that L2 or memory moves; a sector if none", None, key="burst_size"
    )

    l2_size_bytes: int = setting(size(1, 2**34), "size of the shared L2", key="l2_size")
    l2_ways: int = setting(integer(1, MAX_WAYS), "ways in a set")
    line_size_bytes: int = setting(size(16, 2**16), "L2 line, a power of two", key="line_size")
    l2_index: str = setting(choice("modulo", "hashed"), "how a line finds its set")
    l2_replacement: str = setting(REPLACEMENT, "which line a full set drops")
    l2_write_policy: str = setting(choice("allocate", "fetch", "around"), "what a write miss does")
    l2_merging: str = setting(choice(*MERGING), "what a read does if its line is still in flight")
    l2_capacity: str | float = setting(
        either(choice("full", "safe"), number(0.001, 1)), "share of L2 that the kernel gets", "full"
    )
    l2_bypass: bool = setting(values.SWITCH, "whether a tensor can be marked as uncached")
    l2_bandwidth_bytes_per_s: float | None = setting(
        optional(values.BANDWIDTH),
        "L2's rate for the whole chip, reads plus writes",
        None,
        key="l2_bandwidth",
    )
    l2_contention: float = setting(number(0, 1), "share of other cores' time in L2 that a load waits for", 0)
    slice_bytes_per_cycle: float | None = setting(optional(_RATE), "rate of one slice of L2", None)
    l2_latency_cycles: float = setting(_CYCLES, "time from a request that hits to its data", 0)
    sector_size_bytes: int | None = setting(
        optional(size(16, 2**16)), "part of a line that is fetched on its own", None, key="sector_size"
    )
    l2_partitions: int = setting(integer(1, 16), "dies or partitions, which share out L2 and the cores", 1)
    l2_placement: str = setting(choice("home", "copy"), "copy: a reader's partition keeps a copy", "home")
    partition_bandwidth_bytes_per_s: float | None = setting(
        optional(values.BANDWIDTH), "rate of the link between partitions", None, key="partition_bandwidth"
    )

    l1_size_bytes: int = setting(_BUFFER, "operand panels, per core", key="l1_size")
    l0a_size_bytes: int = setting(_BUFFER, "A staging, per core", key="l0a_size")
    l0b_size_bytes: int = setting(_BUFFER, "B staging, per core", key="l0b_size")
    l0c_size_bytes: int = setting(_BUFFER, "accumulators, per core", key="l0c_size")
    ub_size_bytes: int = setting(_BUFFER, "vector buffer, per core", key="ub_size")

    macs_fp32: int = setting(_MACS, "fp32 MACs per cycle per core; 0 if the type is absent", 0)
    macs_hf32: int = setting(_MACS, "hf32 MACs per cycle per core", 0)
    macs_fp16: int = setting(_MACS, "fp16 MACs per cycle per core", 0)
    macs_bf16: int = setting(_MACS, "bf16 MACs per cycle per core", 0)
    macs_fp8: int = setting(_MACS, "fp8 MACs per cycle per core", 0)
    macs_int8: int = setting(_MACS, "int8 MACs per cycle per core", 0)
    macs_int4: int = setting(_MACS, "int4 MACs per cycle per core", 0)
    macs_mxfp8: int = setting(_MACS, "mxfp8 MACs per cycle per core", 0)
    macs_mxfp4: int = setting(_MACS, "mxfp4 MACs per cycle per core", 0)
    cube_edge: int = setting(integer(1, 256), "tile sides are padded to a multiple of this")
    cube_overhead_cycles: float = setting(_CYCLES, "added to each K step on the cube")

    l0a_bytes_per_cycle: float = setting(_RATE, "L1 to L0A")
    l0b_bytes_per_cycle: float = setting(_RATE, "L1 to L0B")
    mte1_overhead_cycles: float = setting(_CYCLES, "added to each K step on MTE1")
    store_bytes_per_cycle: float = setting(_RATE, "Fixpipe, L0C to L2")
    store_latency_cycles: float = setting(_CYCLES, "added to each store", 0)
    partial_write_cost: float = setting(
        number(0, 1000), "bursts added to a store for each 32 B block that it covers only in part", 0
    )
    unit_flag_overlap: float = setting(number(0, 1), "share of a store that the next tile may overlap")

    load_bytes_per_cycle: float = setting(_RATE, "MTE2, L2 to L1, on hits")
    loads_in_flight: int = setting(
        integer(1, MAX_LOADS_IN_FLIGHT), "most loads that one pipe has under way", 1
    )
    requests_in_flight: float | None = setting(
        optional(_RATE), "most requests that one pipe has under way", None
    )
    plain_copy_gain: float = setting(
        _FACTOR, "factor on the misses under way, for a copy that does not convert to NZ", 1
    )
    request_size_bytes: int | None = setting(
        _REQUEST, "largest request; a line if none", None, key="request_size"
    )
    smallest_request_bytes: int | None = setting(
        _REQUEST, "unaligned rows are cut into powers of two down to this", None, key="smallest_request"
    )
    conflict_pitch_bytes: int = setting(
        _BUFFER, "rows at this pitch reach only two slices; 0 if none", 0, key="conflict_pitch"
    )
    max_pitch_elements: int = setting(integer(1, 2**62), "longest pitch of one copy instruction")
    row_copy_cycles: float = setting(_CYCLES, "cost of a row copied by its own instruction")
    jitter: float = setting(number(0, 0.9), "each load's time varies by up to this share")
    seed: int = setting(integer(0, 2**31), "seed of the jitter and of random replacement", 0)

    vectors_per_core: int = setting(integer(0, 16), "vector cores beside each cube core", 2)
    vector_bytes_per_cycle: float = setting(
        _RATE, "rate at which one vector core loads, works on and stores data", 16
    )
    vector_row_cycles: float = setting(
        _CYCLES, "added for each row that a vector core reduces to one number", 400
    )
    vector_launch_us: float = setting(
        number(0, 1e3), "added to a launch for each vector core that it starts", 0.13
    )
    vector_pass_bytes_per_cycle: float | None = setting(
        optional(_RATE),
        "one vector core's rate in a simple pass over its buffer; none makes such work free",
        None,
    )
    vector_step_cycles: float = setting(_CYCLES, "added to each step of the vector cores' work", 0)
    direct_vector_path: bool = setting(
        values.SWITCH, "cube and vector cores exchange data on the core (L0C to UB, UB to L1)", False
    )

    unsettled: tuple[str, ...] = setting(
        several(choice(*UNSETTLED)), "assumptions that may hold in place of the default", UNSETTLED
    )
    ruled_out: tuple[str, ...] = setting(
        several(values.TEXT), "plausible boards that `calibrate` found to fit decisively worse", ()
    )
    origins: Mapping[str, Origin] = field(default_factory=dict, compare=False, repr=False)

    def __post_init__(self) -> None:
        super().__post_init__()
        self._check_geometry()

    def _check_geometry(self) -> None:
        for key in ("line_size", "request_size", "smallest_request", "burst_size"):
            if (size_bytes := getattr(self, f"{key}_bytes")) and size_bytes.bit_count() != 1:
                raise InputError(f"{key} is {size_bytes}; it must be a power of two")
        if self.l2_sets < 1 or self.l2_sets * self.l2_ways > MAX_L2_LINES:
            raise InputError(
                f"l2_size is {self.l2_size_bytes:,} B; it must hold from one set of {self.l2_ways} ways "
                f"to {MAX_L2_LINES:,} lines, of {self.line_size_bytes} B each"
            )
        if self.sector_bytes.bit_count() != 1 or not 1 <= self.sectors_per_line <= MAX_SECTORS:
            raise InputError(
                f"sector_size is {self.sector_bytes}; it must be none, or a power of two that cuts "
                f"a line of {self.line_size_bytes} B into 1 to {MAX_SECTORS} sectors"
            )
        if self.l2_partitions > min(self.cores, self.l2_sets):
            raise InputError(
                f"l2_partitions is {self.l2_partitions}; each needs a core and a set of L2, "
                f"and the chip has {self.cores} and {self.l2_sets:,}"
            )

    @property
    def sector_bytes(self) -> int:
        """The unit in which hits, misses and traffic are counted. A line without sectors is one sector."""
        return self.sector_size_bytes or self.line_size_bytes

    @property
    def burst_bytes(self) -> int:
        """The unit in which a transfer that bypasses L2 moves."""
        return min(self.burst_size_bytes or self.sector_bytes, self.sector_bytes)

    @property
    def sectors_per_line(self) -> int:
        return self.line_size_bytes // self.sector_bytes

    @property
    def l2_copies(self) -> int:
        """The number of partitions that can hold a line at once."""
        return self.l2_partitions if self.l2_placement == "copy" else 1

    @property
    def l2_sets(self) -> int:
        return self.l2_size_bytes // (self.l2_ways * self.line_size_bytes)

    @property
    def memory_bytes_per_cycle(self) -> float:
        return self.memory_bandwidth_bytes_per_s / self.clock_hz

    @property
    def backed_by_measurements(self) -> bool:
        """Whether any timing constant was fitted to, or measured on, boards of this family."""
        return any(origin.status in ("fitted", "measured") for origin in self.origins.values())

    @property
    def times_vectors(self) -> bool:
        """Whether work on the vector cores takes time, which needs such cores and a rate for them."""
        return bool(self.vectors_per_core and self.vector_pass_bytes_per_cycle)

    def launch_cost_us(self, cores: int) -> float:
        """Return the fixed cost of a launch that starts this many cube cores."""
        return self.launch_us + cores * self.core_launch_us

    def check_vectors(self, work: str) -> None:
        """Raise InputError unless the chip can time vector work. `work` names that work in the message."""
        if not self.vectors_per_core:
            raise InputError(f"{work} needs vector cores, and {self.name} has none")
        if not self.times_vectors:
            raise InputError(
                f"{work} needs the rate of the vector cores, which {self.name} lacks; set "
                "vector_pass_bytes_per_cycle and vector_step_cycles, as `l2sim socs 910B2` lists them"
            )

    def macs_per_cycle(self, dtype: str) -> int:
        """Return one cube core's rate for this type, or raise InputError if the chip lacks the type."""
        macs: int = getattr(self, f"macs_{dtype}")
        if macs == 0:
            rates = [key for key, value in self.to_dict().items() if key.startswith("macs_") and value]
            types = [key.removeprefix("macs_") for key in rates]
            hint = ". Give another --soc, or for a model another --quantisation"
            is_narrow_float = dtype.endswith(("fp8", "fp4"))
            cause = f"dtype is {dtype}, which {self.name} lacks; it has {', '.join(types)}"
            raise InputError(cause + hint if is_narrow_float else cause)
        return macs

    @classmethod
    def lookup(cls, key: str) -> Setting:
        if key not in cls.settings():
            refuse_removed(key)
        return super().lookup(key)

    @classmethod
    def from_figures(cls, figures: SourcedSettings) -> "Soc":
        """Build a chip from its settings with their origins. This is the inverse of `figures`."""
        soc = cls.from_keys(values_of(figures))
        soc._derive("origins", {key: figure.origin for key, figure in figures.items()})
        return soc

    def replace(self, **changes: object) -> "Soc":
        """Return a copy with these settings changed, such as `l2_size="96MiB"`.

        `l2_sets=N` is also accepted, and sets `l2_size`. Other settings may follow, as `override` explains.
        """
        sets = changes.pop("l2_sets", None)
        changes = {self.lookup(key).key: value for key, value in changes.items()}
        if sets is not None:
            if "l2_size" in changes:
                raise InputError("l2_sets and l2_size both set the size of L2; give one of them")
            wanted = self.to_dict() | changes
            ways, line = (self.lookup(key).kind.parse(key, wanted[key]) for key in ("l2_ways", "line_size"))
            changes["l2_size"] = integer(1, MAX_L2_LINES).parse("l2_sets", sets) * ways * line
        # A sweep does this at every point, so only what changes is checked again.
        specs = self.settings()
        stated = {key: SourcedValue(value, _BY_USER) for key, value in changes.items()}
        geometry = {
            key: SourcedValue(getattr(self, specs[key].attribute), _DEFAULT_ORIGIN) for key in _GEOMETRY
        }
        soc, origins = copy(self), dict(self.origins)
        for key, figure in override(geometry, stated).items():
            if figure is not geometry.get(key):
                soc._derive(specs[key].attribute, specs[key].kind.parse(key, figure.value))
                origins[key] = figure.origin
        soc._derive("origins", origins)
        soc._check_geometry()
        return soc

    def figures(self) -> SourcedSettings:
        """Return every setting's value with its status and source, by key."""
        return {
            key: SourcedValue(value, self.origins.get(key, _DEFAULT_ORIGIN))
            for key, value in self.to_dict().items()
        }


def override(inherited: SourcedSettings, stated: SourcedSettings) -> SourcedSettings:
    """Return the `inherited` settings with the `stated` ones in their place.

    An inherited setting also changes if it conflicts with a stated one. For example, stating `miss_cycles`
    sets `memory_latency` to 0, and stating `cores=1` leaves L2 with one partition.
    """
    conflicts = (_SWITCHES_OFF[key] for key in stated if key in _SWITCHES_OFF)
    switched_off = {key: SourcedValue(off, _DEFAULT_ORIGIN) for key, off in conflicts}
    return inherited | switched_off | _made_to_fit(inherited | stated) | stated


def _made_to_fit(figures: SourcedSettings) -> SourcedSettings:
    """Return the sector size and the number of partitions, if they must change to fit the other settings.

    A sector must cut the line into 1 to `MAX_SECTORS` parts, and each partition needs a core and a set.
    """
    specs = Soc.settings()
    given = {key: specs[key].kind.parse(key, figures[key].value) for key in _GEOMETRY if key in figures}
    line, sector, partitions, cores, l2_size, ways = map(given.get, _GEOMETRY)
    if not (line and cores and l2_size and ways):
        return {}
    fitting = {
        "sector_size": sector and min(max(sector, line // MAX_SECTORS), line),
        "l2_partitions": partitions and max(1, min(partitions, cores, l2_size // (ways * line))),
    }
    return {
        key: SourcedValue(value, _MADE_TO_FIT)
        for key, value in fitting.items()
        if value and value != given[key]
    }


def assume(soc: Soc, name: str) -> Soc:
    """Return the chip as it would be under the named assumption, such as "safe-capacity"."""
    name = ASSUMPTION.parse("assume", name)
    if name == DEFAULT:
        return soc
    if name in _ASSUMED_SETTINGS:
        return soc.replace(**_ASSUMED_SETTINGS[name])
    if soc.other_memory_bandwidth_bytes_per_s is None:
        raise InputError(f"assume is {name}, but {soc.name} has only one memory bandwidth")
    return soc.replace(memory_bandwidth=soc.other_memory_bandwidth_bytes_per_s)


def open_assumptions(soc: Soc) -> dict[str, Soc]:
    """Return the chip under the default and under each unsettled assumption that changes it, by name."""
    two_vendors = soc.other_memory_bandwidth_bytes_per_s is not None
    varied = {name: assume(soc, name) for name in soc.unsettled if name in _ASSUMED_SETTINGS or two_vendors}
    return {DEFAULT: soc} | {name: chip for name, chip in varied.items() if chip != soc}
