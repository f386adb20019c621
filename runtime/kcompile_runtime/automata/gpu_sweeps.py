"""The Triton programs of the same sweeps as the CPU's. A block takes one run of one row.

Its threads share out the states, hand a vector over through memory, and meet at a barrier. The
trellis has three planes of `[rows, runs, positions, width]`: `alpha`, its exponential, and the
logarithm of each sum.
"""

import triton
import triton.language as tl

_NONE = tl.constexpr(float("-inf"))
_SIZES = ("positions", "classes", "states", "width", "runs", "rows")


@triton.jit
def _gaps(scores, top):
    return tl.where(scores < top, scores - top, 0.0)


@triton.jit
def _finite(top):
    return tl.where(top > _NONE, top, 0.0)


@triton.jit
def _read(address, mask, other):
    """`.cg` passes the first cache by, which may not have another thread's write."""
    return tl.load(address, mask=mask, other=other, cache_modifier=".cg")


@triton.jit
def _incoming(
    vector, matrix, first, states, width, other, STATES: tl.constexpr, CHUNK: tl.constexpr
):
    """Some sources' entries of a vector, and their arcs into every state."""
    source, state = first + tl.arange(0, CHUNK)[:, None], tl.arange(0, STATES)[None, :]
    arcs = tl.load(matrix + source * width + state, (source < states) & (state < states), other)
    return _read(vector + source, source < states, other), arcs


@triton.jit
def _best_incoming(alpha, logs, states, width, STATES: tl.constexpr, CHUNK: tl.constexpr):
    best = tl.full([CHUNK, STATES], _NONE, tl.float64)
    for first in range(0, STATES, CHUNK):
        before, arcs = _incoming(alpha, logs, first, states, width, _NONE, STATES, CHUNK)
        best = tl.maximum(best, before + arcs)
    return tl.max(best, 0)


@triton.jit
def _log_sums(
    alpha,
    exps,
    logs,
    weights,
    is_live,
    log_floor,
    states,
    width,
    STATES: tl.constexpr,
    CHUNK: tl.constexpr,
):
    sums = tl.zeros([CHUNK, STATES], tl.float64)
    for first in range(0, STATES, CHUNK):
        before, arcs = _incoming(exps, weights, first, states, width, 0.0, STATES, CHUNK)
        sums += before * arcs
    log_sums = tl.log(tl.sum(sums, 0))
    if tl.max((is_live & (log_sums < log_floor)).to(tl.int32), 0) > 0:
        top = _finite(_best_incoming(alpha, logs, states, width, STATES, CHUNK))
        sums = tl.zeros([CHUNK, STATES], tl.float64)
        for first in range(0, STATES, CHUNK):
            before, arcs = _incoming(alpha, logs, first, states, width, _NONE, STATES, CHUNK)
            sums += tl.exp(before + arcs - top[None, :])
        log_sums = top + tl.log(tl.sum(sums, 0))
    return log_sums


@triton.jit(do_not_specialize=_SIZES)
def sweep_forward(
    scores,
    target,
    lengths,
    labels,
    logs,
    weights,
    alphas,
    exps,
    log_sums,
    totals,
    log_floor,
    rows,
    runs,
    positions,
    classes,
    states,
    width,
    STATES: tl.constexpr,
    CLASSES: tl.constexpr,
    CHUNK: tl.constexpr,
    MAXIMISE: tl.constexpr,
):
    """`totals` is `[3, rows]`: those of a `Trellis`, then the lengths."""
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    state, letter = tl.arange(0, STATES), tl.arange(0, CLASSES)
    is_state, length = state < states, tl.load(lengths + row)
    label = tl.load(labels + state, is_state, 0)
    entering = tl.load(logs + width * width + state, is_state, _NONE)
    leaving = tl.load(logs + (width + 1) * width + state, is_state, _NONE)
    total, normaliser = tl.zeros([], tl.float64), tl.zeros([], tl.float64)
    nans = tl.zeros([CLASSES], tl.float64)
    at = tl.zeros([], tl.int64)
    while at < length:
        position, step = row * positions + at, ((row * runs + run) * positions + at) * width
        every = tl.load(scores + position * classes + letter, letter < classes, _NONE).to(
            tl.float64
        )
        top = tl.max(every, 0)
        nans += tl.where(every == every, 0.0, every)
        alpha = _gaps(tl.load(scores + position * classes + label).to(tl.float64), top)
        wanted = tl.load(target + position, run > 0, -1)
        alpha = tl.where(is_state & ((wanted < 0) | (wanted == label)), alpha, _NONE)
        alpha += tl.where(at + 1 == length, leaving, 0.0)
        if at == 0:
            alpha += entering
        elif MAXIMISE:
            alpha += _best_incoming(alphas + step - width, logs, states, width, STATES, CHUNK)
        else:
            before = step - width
            sums = _log_sums(
                alphas + before,
                exps + before,
                logs,
                weights,
                alpha > _NONE,
                log_floor,
                states,
                width,
                STATES,
                CHUNK,
            )
            tl.store(log_sums + step + state, sums, is_state)
            alpha += sums
        shift = tl.max(alpha, 0)
        total += shift
        alpha -= _finite(shift)
        tl.store(alphas + step + state, alpha, is_state)
        if not MAXIMISE:
            own = tl.exp(alpha)
            tl.store(exps + step + state, own, is_state)
            if at + 1 == length:
                total += tl.log(tl.sum(own, 0))
            if runs == 1:
                normaliser += tl.log(
                    tl.sum(tl.where(letter < classes, tl.exp(_gaps(every, top)), 0.0), 0)
                )
        tl.debug_barrier()
        at += 1
    tl.store(totals + run * rows + row, total + tl.sum(nans, 0))
    tl.store(totals + rows + row, normaliser, runs == 1)
    tl.store(totals + 2 * rows + row, length.to(tl.float64))


@triton.jit(do_not_specialize=_SIZES)
def sweep_backward(
    scores,
    lengths,
    labels,
    logs,
    weights,
    alphas,
    exps,
    log_sums,
    upstream,
    posteriors,
    ratios,
    gradient,
    flows,
    log_floor,
    rows,
    runs,
    positions,
    classes,
    states,
    width,
    STATES: tl.constexpr,
    CLASSES: tl.constexpr,
    CHUNK: tl.constexpr,
):
    """A position's `ratios` are stored one step early, beside the `exps` that they multiply."""
    row, run = tl.program_id(0).to(tl.int64), tl.program_id(1)
    state, letter = tl.arange(0, STATES), tl.arange(0, CLASSES)
    is_state, length = state < states, tl.load(lengths + row)
    label = tl.load(labels + state, is_state, 0)
    first_step = (row * runs + run) * positions * width
    posterior = tl.load(
        exps + first_step + (length - 1) * width + state,
        state < tl.where(length > 0, states, 0),
        0.0,
    )
    mass, normalising = tl.sum(posterior, 0), tl.load(upstream + rows + row, runs == 1, 0.0)
    posterior *= tl.where(mass > 0, tl.load(upstream + run * rows + row) / mass, 0.0)
    tl.atomic_add(flows + (width + 1) * width + state, posterior, is_state, sem="relaxed")
    at = length - 1
    while at >= 0:
        start, step = (row * positions + at) * classes, first_step + at * width
        tl.atomic_add(gradient + start + label, posterior, is_state, sem="relaxed")
        if normalising != 0:
            every = tl.load(scores + start + letter, letter < classes, _NONE).to(tl.float64)
            free = tl.where(letter < classes, tl.exp(_gaps(every, tl.max(every, 0))), 0.0)
            free *= normalising / tl.sum(free, 0)
            tl.atomic_add(gradient + start + letter, free, letter < classes, sem="relaxed")
        if at > 0:
            before = step - width
            log_sum = tl.load(log_sums + step + state, is_state, _NONE)
            is_small = log_sum < log_floor
            tl.store(
                ratios + before + state,
                tl.where(is_small, 0.0, posterior * tl.exp(-log_sum)),
                is_state,
            )
            left_over = tl.where(is_small & (log_sum > _NONE), posterior, 0.0)
            tl.store(posteriors + step + state, left_over, is_state)
            needs_logs = tl.max((tl.abs(left_over) > 0).to(tl.int32), 0) > 0
            tl.debug_barrier()
            source = state[:, None]
            shares = tl.zeros([STATES, CHUNK], tl.float64)
            for first in range(0, STATES, CHUNK):
                after = first + tl.arange(0, CHUNK)[None, :]
                arcs = tl.load(
                    weights + source * width + after, (source < states) & (after < states), 0.0
                )
                shares += arcs * _read(ratios + before + after, after < states, 0.0)
            posterior = tl.sum(shares, 1) * tl.load(exps + before + state, is_state, 0.0)
            if needs_logs:
                alpha = tl.load(alphas + before + source, source < states, _NONE)
                for first in range(0, STATES, CHUNK):
                    after = first + tl.arange(0, CHUNK)[None, :]
                    weight = _read(posteriors + step + after, after < states, 0.0)
                    is_arc = (source < states) & (tl.abs(weight) > 0)
                    term = alpha + tl.load(logs + source * width + after, is_arc, _NONE)
                    term -= tl.load(log_sums + step + after, after < states, 0.0)
                    share = tl.where(is_arc, weight * tl.exp(term), 0.0)
                    tl.atomic_add(flows + source * width + after, share, share != 0, sem="relaxed")
                    posterior += tl.sum(share, 1)
        at -= 1
    tl.atomic_add(flows + width * width + state, posterior, is_state, sem="relaxed")


@triton.jit(do_not_specialize=("rows", "positions", "states", "width"))
def descend(
    lengths,
    labels,
    logs,
    alphas,
    uniforms,
    letters,
    rows,
    positions,
    states,
    width,
    STATES: tl.constexpr,
    DRAWS: tl.constexpr,
):
    """A block for each row of each draw."""
    answer = tl.program_id(0).to(tl.int64)
    row, source = answer % rows, tl.arange(0, STATES)
    arcs = tl.zeros([STATES], tl.float64)
    at = tl.load(lengths + row) - 1
    while at >= 0:
        terms = arcs + tl.load(
            alphas + (row * positions + at) * width + source, source < states, _NONE
        )
        is_chosen = terms == tl.max(terms, 0)
        if DRAWS:
            chances = tl.exp(terms - tl.max(terms, 0))
            running = tl.where(chances > 0, tl.cumsum(chances, 0), 0.0)
            is_chosen = running > tl.load(uniforms + answer * positions + at) * tl.max(running, 0)
        state = tl.min(tl.where(is_chosen & (source < states), source, states - 1), 0)
        tl.store(letters + answer * positions + at, tl.load(labels + state))
        arcs = tl.load(logs + source * width + state, source < states, _NONE)
        at -= 1
