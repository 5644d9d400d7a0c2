"""A whole flow of affine couplings with their MLPs, for a block of rows that stays on the chip.

A sample is held as a layer's kept and moved parts, each padded with zeros to the same width.
Interleaved, they fill "slots": the kept part the even ones. The weights are read where torch keeps
them: each is an argument, and the loop over layers picks its own.
"""

import math

import triton
import triton.language as tl

from fastflow.kernels import affine

LOG_ROOT_TAU = tl.constexpr(math.log(math.tau) / 2)
SHORTEST_DOT = tl.constexpr(16)


@triton.jit(
    do_not_specialize=[
        "X", "LogProb", "Context",
        "rows", "x_row", "x_column", "context_rows", "context_row", "context_column",
    ]
)  # fmt: skip
def whole_flow(
    X: tl.tensor,
    LogProb: tl.tensor,
    Context: tl.tensor,
    rows: tl.int64,
    x_row: tl.int64,
    x_column: tl.int64,
    context_rows: tl.int64,
    context_row: tl.int64,
    context_column: tl.int64,
    Scaling: tl.tuple,
    ContextScaling: tl.tuple,
    Orders: tl.tuple,
    Weights: tl.tuple,
    Biases: tl.tuple,
    NET: tl.constexpr,
    INVERSE: tl.constexpr,
    TF32: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Write the flow's log-density at X or, going forward, turn X into samples in place.

    Layers come in the order of their use. LogProb and Context may be None, and a scaling is None
    or (loc, scale). A context with fewer rows than X repeats.
    """
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = row < rows
    context = None
    if Context is not None:
        column = tl.arange(0, _tile(NET.context))
        column = tl.where(column < NET.context, column, -1)
        Rows = Context + row % context_rows * context_row
        pointers, exists = _locate(Rows, inside, column, context_column)
        context, _ = _rescale(tl.load(pointers, exists, 0.0), ContextScaling, column, True)

    feature = _features(Orders, 0, NET)
    pointers, exists = _locate(X + row * x_row, inside, feature, x_column)
    x = tl.load(pointers, exists, 0.0)
    if INVERSE:
        x, logdet = _rescale(x, Scaling, feature, True)
        u, step = _couplings(x, context, Orders, Weights, Biases, NET, True, TF32)
        log_prob = _normal(u, NET) + (logdet + step)
    else:
        base = _normal(x, NET)
        x, logdet = _couplings(x, context, Orders, Weights, Biases, NET, False, TF32)
        feature = _features(Orders, len(Orders) - 1, NET)
        x, step = _rescale(x, Scaling, feature, False)
        log_prob = base - (logdet + step)
        pointers, exists = _locate(X + row * x_row, inside, feature, x_column)
        tl.store(pointers, x, exists)
    if LogProb is not None:
        tl.store(LogProb + row, log_prob, inside)


@triton.jit
def _couplings(
    x: tl.tensor,
    context: tl.tensor,
    Orders: tl.tuple,
    Weights: tl.tuple,
    Biases: tl.tuple,
    NET: tl.constexpr,
    INVERSE: tl.constexpr,
    TF32: tl.constexpr,
) -> tl.tuple:
    """From the first layer's slots to the last one's, with the logdet."""
    kept, moved = _unzip(x)
    logdet = tl.zeros([x.shape[0]], tl.float32)
    # Addresses hoisted out of this loop would crowd the registers.
    for layer in tl.range(len(Orders), num_stages=1, disable_licm=True):
        if _pick(_whole(NET.regroups), layer):
            old, new = _features(Orders, layer - 1, NET), _features(Orders, layer, NET)
            kept, moved = _unzip(_regroup(tl.interleave(moved, kept), old, new))
        count = _pick(_whole(NET.kept), layer)
        raw, shift = _unzip(_mlp(kept, count, context, Weights, Biases, layer, NET, TF32))
        moved, log_slope = affine.transform(
            moved, raw, shift, INVERSE, _whole(NET.scale_map), NET.shift_gain
        )
        real = tl.arange(0, moved.shape[1]) < NET.features - count
        logdet += tl.sum(tl.where(real[None, :], log_slope, 0.0), 1)
        kept, moved = moved, kept  # all that a layer with the complementary mask needs
    return tl.interleave(moved, kept), logdet


@triton.jit
def _mlp(
    kept: tl.tensor,
    count: tl.tensor,
    context: tl.tensor,
    Weights: tl.tuple,
    Biases: tl.tuple,
    layer: tl.tensor,
    NET: tl.constexpr,
    TF32: tl.constexpr,
) -> tl.tensor:
    """The raw log-scales in the even columns, and the shifts in the odd ones."""
    DEPTH: tl.constexpr = len(NET.hidden) + 1
    h = kept
    for depth in tl.static_range(DEPTH):
        if depth < DEPTH - 1:
            unit = _shuffled(_tile(NET.hidden[depth]))
            real = unit < NET.hidden[depth]
        else:
            slot, moved = tl.arange(0, 2 * kept.shape[1]), NET.features - count
            unit, real = slot // 2 + slot % 2 * moved, slot // 2 < moved

        Weight = _pick(Weights, layer, depth, DEPTH)
        if depth == 0:
            Rows = Weight + unit * (count + NET.context)
            h = _product(h, Rows, real, count, TF32)
            if context is not None:
                h += _product(context, Rows + count, real, NET.context, TF32)
        else:
            inputs = NET.hidden[depth - 1]
            h = _product(h, Weight + unit * inputs, real, inputs, TF32)
        h += tl.load(_pick(Biases, layer, depth, DEPTH) + unit, real, 0.0)[None, :]

        if depth < DEPTH - 1:
            h = _unshuffle(tl.maximum(h, 0.0, propagate_nan=tl.PropagateNan.ALL))
    return h


@triton.jit
def _product(
    h: tl.tensor, Rows: tl.tensor, real: tl.tensor, inputs: tl.tensor, TF32: tl.constexpr
) -> tl.tensor:
    """The products of ``h`` with each real row of ``inputs`` weights."""
    # Before sm_90, weights reach the tensor cores through registers, and 64 × 64 would spill.
    if h.shape[1] == 64 and not tl.target_info.cuda_capability_geq(9):
        left, right = h.reshape(h.shape[0], 2, 32).permute(0, 2, 1).split()
        total = _dot(left, Rows, real, inputs, TF32)
        total += _dot(right, Rows + 32, real, inputs - 32, TF32)
    else:
        total = _dot(h, Rows, real, inputs, TF32)
    return total


@triton.jit
def _dot(
    h: tl.tensor, Rows: tl.tensor, real: tl.tensor, inputs: tl.tensor, TF32: tl.constexpr
) -> tl.tensor:
    if h.shape[1] < SHORTEST_DOT:  # pad with copies, which meet zeros
        copies = tl.broadcast_to(h[:, None, :], h.shape[0], SHORTEST_DOT // h.shape[1], h.shape[1])
        h = copies.reshape(h.shape[0], SHORTEST_DOT)
    column = tl.arange(0, h.shape[1])[:, None]
    weight = tl.load(Rows[None, :] + column, real[None, :] & (column < inputs), 0.0)

    # tf32x3, written out: Triton's own also tests each element for inf and NaN, and spills.
    h_head, h_tail = _split(h)
    weight_head, weight_tail = _split(weight)
    total = None
    if not TF32:
        total = tl.dot(h_tail, weight_head, input_precision="tf32")
        total = tl.dot(h_head, weight_tail, total, input_precision="tf32")
    return tl.dot(h_head, weight_head, total, input_precision="tf32") * 2.0**26


@triton.jit
def _split(x: tl.tensor) -> tl.tuple:
    """x / 2¹³ as its leading 11 bits, which tf32 holds, and the rest.

    A sum with x has no room for the other 13 bits. Scaling down, rather than up, cannot overflow.
    """
    scaled = x * 2.0**-13
    head = x + scaled - x
    return head, scaled - head


# A tensor core returns columns 2i and 2i + 1 of every eight to the thread that has to supply
# columns i and i + 4 of the next product. Computing the units in that order makes `_unshuffle`
# a renaming of registers, where the natural order would take 64 exchanges between threads.


@triton.jit
def _shuffled(SIZE: tl.constexpr) -> tl.tensor:
    i = tl.arange(0, SIZE)
    return i // 8 * 8 + i % 8 // 2 + i % 2 * 4


@triton.jit
def _unshuffle(h: tl.tensor) -> tl.tensor:
    return h.reshape(h.shape[0], h.shape[1] // 8, 4, 2).permute(0, 1, 3, 2).reshape(h.shape)


@triton.jit
def _unzip(x: tl.tensor) -> tl.tuple:
    """The even and the odd columns."""
    return x.reshape(x.shape[0], x.shape[1] // 2, 2).split()


@triton.jit
def _pick(
    values: tl.tuple, layer: tl.tensor, FIRST: tl.constexpr = 0, STEP: tl.constexpr = 1
) -> tl.tensor:
    """``values[FIRST + layer * STEP]``, for a layer that is known only at run time."""
    value = values[FIRST]
    for i in tl.static_range(1, len(values) // STEP):
        value = tl.where(layer == i, values[FIRST + i * STEP], value)
    return value


@triton.jit
def _features(Orders: tl.tuple, layer: tl.tensor, NET: tl.constexpr) -> tl.tensor:
    """The feature in each of a layer's slots, or −1 for padding."""
    count = _pick(_whole(NET.kept), layer)
    slot = tl.arange(0, 2 * NET.half)
    at = slot // 2 + slot % 2 * count
    real = at < tl.where(slot % 2 == 0, count, NET.features)
    return tl.load(_pick(Orders, layer) + at, real, -1).to(tl.int32)


@triton.jit
def _regroup(x: tl.tensor, old: tl.tensor, new: tl.tensor) -> tl.tensor:
    """Move each feature from its old slot to its new one. Padding comes from padding."""
    source = tl.max(tl.where(new[:, None] == old[None, :], tl.arange(0, x.shape[1])[None, :], 0), 1)
    return tl.gather(x, tl.broadcast_to(source[None, :], x.shape), 1)


@triton.jit
def _locate(Rows: tl.tensor, inside: tl.tensor, column: tl.tensor, stride: tl.tensor) -> tl.tuple:
    """The pointers to a tile, and which of them exist."""
    return Rows[:, None] + column[None, :] * stride, inside[:, None] & (column >= 0)[None, :]


@triton.jit
def _rescale(x: tl.tensor, Scaling: tl.tuple, column: tl.tensor, INVERSE: tl.constexpr) -> tl.tuple:
    """x·scale + loc or its inverse, with the logdet."""
    logdet = 0.0
    if Scaling is not None:
        loc = tl.load(Scaling[0] + column, column >= 0, 0.0)[None, :]
        scale = tl.load(Scaling[1] + column, column >= 0, 1.0)[None, :]
        logdet = tl.sum(tl.log(scale))
        if INVERSE:
            x, logdet = (x - loc) / scale, -logdet
        else:
            x = x * scale + loc
    return x, logdet


@triton.jit
def _normal(u: tl.tensor, NET: tl.constexpr) -> tl.tensor:
    return -0.5 * tl.sum(u * u, 1) - NET.features * LOG_ROOT_TAU


@triton.constexpr_function
def _tile(size: int) -> int:
    return max(triton.next_power_of_2(size), 16)


@triton.constexpr_function
def _whole(values: tuple) -> tuple:
    """A tuple as one constant. Triton 3.6 cannot pass a plain tuple on to another function."""
    return values
