"""The names that tests need beyond what `l2sim` exports. No other test file imports them directly.

So moving a module changes a line here, and no test. Before adding a name, see whether the exports or the
command line can show the same behaviour.
"""
# ruff: noqa: F401

from l2sim.base.files.code import defined_in
from l2sim.base.files.code_digest import digest_of
from l2sim.base.files.documents import json_lines, parse_json, read_json
from l2sim.base.files.outputs import check_writable, replacing, write_table, write_text
from l2sim.base.files.tables import column_key, has_header, read_table
from l2sim.base.files.text import MAX_FILE_BYTES, MAX_SETTINGS_BYTES, read_text
from l2sim.base.migrations import REMOVED_SETTINGS
from l2sim.base.notes import Note, note_as_data, note_from_data
from l2sim.base.settings.presets import bundled
from l2sim.base.settings.units import MIB, format_bytes
from l2sim.cli import output
from l2sim.cli.app import COMMANDS
from l2sim.cli.main import main
from l2sim.engines import code_cache, requests
from l2sim.engines.analytic.model import NOT_IN_PACES
from l2sim.engines.costs import TICKS_PER_CYCLE, costs_of
from l2sim.engines.machine import Machine
from l2sim.engines.memory import policies
from l2sim.engines.memory.ages import ages_of
from l2sim.engines.memory.marks import MARKS
from l2sim.engines.memory.policies import hash_below
from l2sim.engines.tally import Log
from l2sim.engines.timeline import EARLIER
from l2sim.frameworks.cann.attention import with_cann_kernel
from l2sim.frameworks.cann.operators import base_kernel
from l2sim.frameworks.cann.quantised_order import Runs
from l2sim.frameworks.cann.split_k import SplitOrder
from l2sim.frameworks.upstream import Upstream
from l2sim.hardware import cann, plausible
from l2sim.hardware.plausible import listed_boards, plausible_boards
from l2sim.hardware.presets import preset_names, write_soc
from l2sim.hardware.soc import assume, open_assumptions
from l2sim.measuring.confirmation import harness
from l2sim.measuring.confirmation.agreement import (
    Agreement,
    TimedCandidate,
    Timing,
    timings_of_repeats,
    timings_of_rounds,
)
from l2sim.measuring.confirmation.candidates import most_disputed
from l2sim.measuring.confirmation.telling import most_telling
from l2sim.measuring.confirmation.time_pto_isa import time_us_in
from l2sim.measuring.validation.fitting import Fit, Fitter, board_quantities, folds_of, hold_undetermined
from l2sim.measuring.validation.miss_verdicts import miss_verdict
from l2sim.measuring.validation.predictions import Prediction, predict
from l2sim.measuring.validation.scoring import judge_pair, score
from l2sim.plots.drawing import save_plot
from l2sim.problems import DEFAULT_KERNEL
from l2sim.problems.attention import attention_settings
from l2sim.problems.kernel import FRAMEWORKS, check_fit
from l2sim.problems.llms.config import Config
from l2sim.problems.llms.declarations import read_declaration
from l2sim.problems.llms.families import families, family_of
from l2sim.problems.llms.loading import llm_names
from l2sim.problems.llms.routing import Routing
from l2sim.problems.llms.tensors import Weight, blocks_of
from l2sim.problems.llms.unchecked import Dimensions, layers_by_keys
from l2sim.problems.named_shapes import MAX_SHAPES, Shape
from l2sim.program.attention_layout import OPERANDS as attention_layout_OPERANDS
from l2sim.program.attention_layout import K
from l2sim.program.flow import ON_CUBE, FlowBuilder, runs
from l2sim.program.lowering import lower
from l2sim.program.program import READ, TRANSFER, UPDATE
from l2sim.program.tensors import OPERANDS
from l2sim.readers import address_traces, published
from l2sim.readers.copy_tests import GemmLoads, Scan
from l2sim.readers.measurements import Measurement, read_measurements, write_measurements
from l2sim.readers.operands import StoredTensor, infer_gemm
from l2sim.readers.profiler import ProfiledKernel, is_profile, read_profile
from l2sim.readers.published import bundled_measurements
from l2sim.readers.shape_lists import _quantisation_of
from l2sim.readers.ttir.parsing import Type as BlockType
from l2sim.readers.ttir.rectangles import footprint_of
from l2sim.running import Model, executors, runner
from l2sim.running.checkpoints import Checkpoint
from l2sim.running.executors import available_bytes
from l2sim.running.jobs import OverAllowance
from l2sim.running.results import Totals, totals_of
from l2sim.running.runner import Runner, Simulation, open_runner
from l2sim.running.traces import line_trace
from l2sim.running.traces.rerun import timeline_of, whole_chain
from l2sim.running.uncertainty import UNTESTED_FACTOR
from l2sim.schedules.bands import NGroup, Triton
from l2sim.schedules.families import FAMILIES, as_schedule, parse_schedule
from l2sim.schedules.l2_blocks import MatMulV3
from l2sim.schedules.plan import make_plan
from l2sim.schedules.schedule import Bounds, Grid, Order, find_fault
from l2sim.schedules.tilelang import TileLang
from l2sim.search.advice import advice
from l2sim.search.advice.checks import CHECKS
from l2sim.search.studies import study
from l2sim.search.studies.axes import values_of
from l2sim.search.studies.study import Study
from l2sim.search.tuning import chips, setups
from l2sim.search.tuning.goals import ClearWin, Fastest
from l2sim.search.tuning.headroom import order_floor_us
from l2sim.search.tuning.neighbours import sizes_around, steadiest
from l2sim.search.tuning.notes import folded
from l2sim.search.tuning.tile_limits import least_time_us
from l2sim.workloads import streams
from l2sim.workloads.attention import ORDERS_UNMEASURED
from l2sim.workloads.candidates import list_schedules
from l2sim.workloads.gemm import GemmCase
from l2sim.workloads.kinds import KINDS, case_for
from l2sim.workloads.streams import StreamCase, Streams
from l2sim.workloads.workload import Tilings
