"""Counts the bytes that each program touches, under Triton's interpreter and according to a Capture."""

from collections import Counter, defaultdict
from contextlib import ExitStack
from itertools import product
from unittest.mock import patch

import numpy as np
from triton.runtime.interpreter import GridExecutor, InterpreterBuilder

# Each method has the kind of its access, and the place of the mask among its arguments.
METHODS = {
    "create_masked_load": ("read", 0, 1),
    "create_masked_store": ("write", 0, 2),
    "create_atomic_rmw": ("atomic", 1, 3),
    "create_atomic_cas": ("atomic", 0, None),
}


def interpreted(kernel, grid, **arguments):
    """Run the kernel, and count how often each program touches each (tensor, kind, byte)."""
    touched, storages = defaultdict(Counter), {}
    copy_arguments = GridExecutor._init_args_hst

    def on_host(executor, args, kwargs):
        args, kwargs = copy_arguments(executor, args, kwargs)
        for name in kernel.arg_names:
            tensor = kwargs.get(name)
            tensor = tensor.base if hasattr(tensor, "block_shape") else tensor
            if hasattr(tensor, "untyped_storage"):
                storages.setdefault(tensor.untyped_storage().data_ptr(), name)
        return args, kwargs

    def watching(method, kind, pointer_at, mask_at):
        def watched(builder, *args, **kwargs):
            pointers = args[pointer_at]
            kept = True if mask_at is None else np.asarray(args[mask_at].data, bool)
            addresses = np.unique(pointers.data[np.broadcast_to(kept, pointers.data.shape)]).astype(np.int64)
            size = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
            for address in addresses.tolist():
                start = max(start for start in storages if start <= address)
                offsets = range(address - start, address - start + size)
                touched[tuple(builder.grid_idx)].update((storages[start], kind, offset) for offset in offsets)
            return method(builder, *args, **kwargs)

        return watched

    with ExitStack() as stack:
        stack.enter_context(patch.object(GridExecutor, "_init_args_hst", on_host))
        for name, how in METHODS.items():
            stack.enter_context(
                patch.object(InterpreterBuilder, name, watching(getattr(InterpreterBuilder, name), *how))
            )
        kernel[grid](**arguments)
    return [touched[program] for program in product(*map(range, (*grid, 1, 1)[:3]))]


def captured(capture):
    """Count the same for each program of a Capture."""
    return [
        Counter(
            (copy.tensor, copy.kind, copy.offset + row * copy.pitch_bytes + byte)
            for copy in capture.copies(program).itertuples()
            for row in range(copy.rows)
            for byte in range(copy.row_bytes)
        )
        for program in range(np.prod(capture.grid))
    ]
