"""Turns work into a Program: the transfers and compute steps that an engine times.

A schedule makes a Plan, which says which core computes which tile. The modules here *lower* that Plan to a
Program, which says which bytes each core moves and how much arithmetic it does. A Program knows nothing of
tiles or schedules, so the same engines run GEMMs, attention and a user's own kernel.

The words
---------

An Ascend core has several *pipes*, which are units that work side by side. A GEMM passes through four:

    L2 --MTE2--> L1 --MTE1--> L0A and L0B --cube--> L0C --Fixpipe--> L2

MTE2 and MTE1 are memory transfer engines. MTE2 loads *panels* of A and B into the core's L1 buffer, and MTE1
copies them on, a step at a time, into L0A and L0B. The *cube* is the matrix unit, which multiplies each step
and keeps the sums in L0C. Fixpipe converts the finished sums and stores them. Beside each cube stand the
vector cores, which have three more pipes: they load into their own buffer (UB), work on it, and store.

- A *Program* is one launch of a kernel. It is a list of Phases.
- A *Phase* is work that ends in a barrier across all cores. A plain GEMM has one. Split-K has a second, which
  adds up the partial results.
- An *item* is one piece of work for one core, usually a tile. It has a base address for each operand.
- A *shape* is the list of transfers and compute steps that an item runs. Its addresses are offsets from the
  item's bases, so all items of one size share one shape. (It is not the M, N and K of the whole GEMM.)
- A *Pipeline* says how many buffers lie between the four pipes above, and so how far each may run ahead of
  the next. It is enough to time a GEMM, whose items always load, multiply and then store.
- A *Flow* describes any other work, such as attention. It lists each pipe's operations one by one, each with
  what it must wait for.

An example
----------

Take M=320, N=256 and K=512 in fp16, on two cores, with pto-isa's tile of 128x256x256. A, B and C take 320,
256 and 160 KiB, and lie end to end from address 0. There are three tiles, one above the other, and so three
items. The last has only 64 rows, so it needs a shape of its own. The bases are in KiB:

    item  core  shape  base of A  base of B  base of C
    0     0     1      0          320        576
    1     1     1      128        320        640
    2     0     0      256        320        704

K is two panels deep. Shape 1 therefore loads two panels each of A and B, and stores one tile of C. A transfer
is a rectangle of bytes, whose rows begin a *pitch* apart. B is stored as N x K, so it has 256 rows:

    kind   operand  offset  rows  row_bytes  pitch_bytes
    load   A        0       128   512        1024
    load   B        0       256   512        1024
    load   A        512     128   512        1024
    load   B        512     256   512        1024
    store  C        0       128   512        512

The shape also has one *compute* for each panel, which the cube does in four steps that are 64 deep:

    steps  a_bytes  b_bytes  macs
    4      65536    131072   8388608
    4      65536    131072   8388608

An engine adds an offset to a base. For example, item 1 loads its second panel of A from 128 KiB + 512 B.
tests/test_program.py checks these three tables.

The modules
-----------

Read `program` and `lowering` first.

    program            Program, Phase, Pipeline and Flow, and the columns of their tables
    lowering           `lower`, which makes the Program of a GEMM's Plan
    shapes             the loads, computes and store of a tile of one size
    k_splits           the parts of tiles under stream-K and split-K on one core, and their sums
    tensors            a GEMM's operands, their layouts and their addresses
    sharing            which transfers share panels or lines, and so which cache can simulate them
    passes             a kernel's extra passes through memory, and its unusual ways of copying
    epilogue           vector work that is fused to the end of each tile
    listing            what `l2sim.order` returns: each core's tiles and accesses

    flow               `FlowBuilder`, which works out the waits of a Flow
    attention_tasks    how a kernel cuts attention into tasks
    attention_layout   where attention's tensors and workspace lie
    attention          the Program of those tasks

    lists              Programs that only copy, such as a replayed trace
    placing            moving a Program's tensors, so that several launches can share them
"""
