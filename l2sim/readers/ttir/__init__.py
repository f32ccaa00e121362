"""Captures what a Triton kernel reads, computes and writes, from the kernel's own IR and with no device.

Triton's front end turns a kernel into TTIR, in which each line is one operation on a whole block:

    %17 = tt.addptr %16, %15 : tensor<128x64x!tt.ptr<f16>>, tensor<128x64xi32>
    %18 = tt.load %17 : tensor<128x64x!tt.ptr<f16>>

l2sim evaluates only the operations that lead to an address, a mask or a branch. It gives the tensors made-up
addresses, and evaluates all the programs of the grid side by side. The other operations are counted as work
for the cube or the vector cores. The result is a `Capture`. Read the modules in this order:

    capturing    `from_triton`, which joins the others
    arguments    `Tensor`, and how a launch's arguments are bound to the kernel's parameters
    compiling    from the kernel to its TTIR; no other module imports Triton
    parsing      from the text of TTIR to operations
    dataflow     which operations must be evaluated, and where each value comes from
    blocks       the values of a block in many programs, kept as a row plus a column where possible
    arithmetic   what each operation does to such values
    evaluating   loops, branches and returns
    contents     the values in memory that an address or a branch depends on
    rectangles   from a block of pointers and its mask to rectangles of bytes
    recording    each program's events, and which programs have the same ones
    units        which of the cube and the vector cores runs each operation, and at what cost
    buffers      how much of L1, L0C and UB the kernel needs
    steps        from a program's events to the steps of a Capture
"""
