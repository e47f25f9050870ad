"""Decode attention on a GPU, over a paged KV cache.

It takes three launches: one over the groups' prompts, one over the rows' completions, and a join that also stores the
new token. The first two write partial results. Each is a softmax-weighted mean of values, with the log of the softmax's
denominator.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from lit_rlhf.kernels.ops import AttentionSettings, PageTable

_PROGRAMS = 1024  # This many programs fill a GPU. With fewer, long contexts are split.
_MIN_SPLIT_TOKENS = 256
_MAX_SPLITS = 16
_SMALLEST_DOT = 16  # `tl.dot` takes no smaller dimension.
_TILE_BYTES = 2**14  # A tile of keys this large, with twice as much of queries, fits a small GPU's shared memory.
_SIZES = ("slots", "columns", "prompt_pages", "parts")  # These vary between rounds, and must not cost a compilation.


class _Tiles(NamedTuple):
    """How much one program works on at once."""

    queries: int  # Up to this many read a prompt together.
    keys: int
    warps: int


_WITH_TENSOR_CORES = _Tiles(queries=64, keys=64, warps=4)
# Without them, larger tiles spill kilobytes from each thread's registers.
_WITHOUT_TENSOR_CORES = _Tiles(queries=16, keys=32, warps=8)


def attend(
    new: tuple[Tensor, Tensor, Tensor], cache: Sequence[Tensor], table: PageTable, settings: AttentionSettings
) -> Tensor:
    """Do what `ops.attend` does, in any floating dtype. Scores and sums are fp32."""
    query, key, value = (tensor.contiguous() for tensor in new)
    rows, query_heads, _, width = query.shape
    key_heads, slots, _ = cache[0].shape
    scale, window, soft_cap, chunked, sinks = settings
    sharing = query_heads // key_heads
    columns = table.pages.shape[1]

    tiles = _tiles_for(query)
    tile_keys = _TILE_BYTES // (_block(width) * query.itemsize)
    prompt_tile_rows = max(1, min(tiles.queries, 2 * tile_keys) // sharing)
    prompt_splits = _splits(table.prompt_pages * table.page_tokens, triton.cdiv(rows, prompt_tile_rows) * key_heads)
    own_splits = _splits((columns - table.prompt_pages) * table.page_tokens, rows * key_heads)
    parts = prompt_splits + own_splits

    means = query.new_empty((rows, query_heads, parts, width), dtype=torch.float32)
    log_totals = query.new_empty((rows, query_heads, parts), dtype=torch.float32)
    output = query.new_empty(rows, 1, query_heads, width)
    shared = (*cache, table.rows, table.pages, means, log_totals, slots, columns, table.prompt_pages, parts, scale)
    sizes = {"SHARING": sharing, "D": width, "BLOCK_D": _block(width), "PAGE": table.page_tokens, "CAP": soft_cap or 0}
    with torch.cuda.device_of(query):
        for is_prompt, tile_rows, splits in ((True, prompt_tile_rows, prompt_splits), (False, 1, own_splits)):
            _attend_to_cached[rows, key_heads, splits](
                query,
                *shared,
                **sizes,
                WINDOW=window or 0,
                CHUNKED=chunked,
                IS_PROMPT=is_prompt,
                TILE_ROWS=tile_rows,
                BLOCK_Q=_block(tile_rows * sharing),
                BLOCK_K=_block(min(tiles.keys, tile_keys)),
                num_warps=tiles.warps,
            )
        _join[rows, query_heads](query, key, value, sinks, output, *shared, **sizes, BLOCK_P=2 * _MAX_SPLITS)
    return output


def _tiles_for(query: Tensor) -> _Tiles:
    """Choose the tiles from the dtype and the card. No timing decides, so a card always rounds the same way.

    Triton uses tensor cores only for 16-bit inputs here, and only from sm_80 on, so not on a T4.
    """
    with torch.cuda.device_of(query):
        is_old_card = torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0)
    if is_old_card or query.dtype == torch.float32:
        return _WITHOUT_TENSOR_CORES
    return _WITH_TENSOR_CORES


def _splits(tokens: int, programs: int) -> int:
    """Return the number of pieces to split a context into, so that a launch of `programs` programs fills the GPU."""
    return min(triton.cdiv(_PROGRAMS, programs), triton.cdiv(tokens, _MIN_SPLIT_TOKENS), _MAX_SPLITS)


def _block(size: int) -> int:
    """Round a size up to one that `tl.dot` takes."""
    return max(_SMALLEST_DOT, triton.next_power_of_2(size))


@triton.jit
def _capped(scores: tl.tensor, CAP: tl.constexpr) -> tl.tensor:
    """Apply the soft cap to the scores, unless it is 0."""
    if CAP != 0:
        scores = CAP * (2 * tl.sigmoid(scores * (2 / CAP)) - 1)  # This is CAP * tanh(scores / CAP).
    return scores


@triton.jit(do_not_specialize=_SIZES)
def _attend_to_cached(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    slots: tl.int64,
    columns: tl.int32,
    prompt_pages: tl.int32,
    parts: tl.int32,
    scale: tl.float32,
    SHARING: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PAGE: tl.constexpr,
    CAP: tl.constexpr,
    WINDOW: tl.constexpr,
    CHUNKED: tl.constexpr,
    IS_PROMPT: tl.constexpr,
    TILE_ROWS: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    """Write the partial results of one key head, for up to TILE_ROWS rows of a group.

    They cover one split of the rows' prompt or, unless IS_PROMPT, of a row's completion. SHARING query heads share
    the key head.
    """
    row, head, split = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    rows, heads, splits = tl.num_programs(0), tl.num_programs(1), tl.num_programs(2)
    member = tl.load(table + 2 * rows + row)
    if member % TILE_ROWS != 0:  # An earlier row's program handles this row's queries too.
        return
    lanes, features = tl.arange(0, BLOCK_Q), tl.arange(0, BLOCK_D)
    is_live = lanes // SHARING < tl.minimum(tl.load(table + 3 * rows + row) - member, TILE_ROWS)
    units = ((row + lanes // SHARING) * heads + head) * SHARING + lanes % SHARING
    in_block = is_live[:, None] & (features < D)[None, :]
    query = tl.load(queries + units[:, None] * D + features[None, :], in_block, 0.0)

    # Positions count from the start of what this launch reads.
    positions = tl.load(table + rows + row + lanes // SHARING, is_live, 0).to(tl.int32)
    pages += row * columns
    if IS_PROMPT:
        length = tl.load(table + row).to(tl.int32)
        positions += length
        part = split
    else:
        length = tl.load(table + rows + row).to(tl.int32)
        pages += prompt_pages
        part = parts - splits + split
    earliest = tl.zeros_like(positions)
    if CHUNKED:
        before = 0 if IS_PROMPT else tl.load(table + row).to(tl.int32)
        earliest = tl.maximum(positions - (before + positions) % WINDOW, 0)
    elif WINDOW > 0:
        earliest = tl.maximum(positions - WINDOW + 1, 0)
    first = tl.minimum(tl.min(tl.where(is_live, earliest, length)), length)
    share = tl.cdiv(tl.cdiv(length - first, splits), BLOCK_K) * BLOCK_K
    start = first + split * share
    stop = tl.minimum(start + share, length)

    top = tl.full([BLOCK_Q], -1e30, tl.float32)
    total = tl.zeros([BLOCK_Q], tl.float32)
    sums = tl.zeros([BLOCK_Q, BLOCK_D], tl.float32)
    for block in range(start, stop, BLOCK_K):
        places = block + tl.arange(0, BLOCK_K)
        is_cached = places < stop
        slot = head * slots + tl.load(pages + places // PAGE, is_cached, 0) * PAGE + places % PAGE
        where, readable = slot[:, None] * D + features[None, :], is_cached[:, None] & (features < D)[None, :]
        key, value = tl.load(keys + where, readable, 0.0), tl.load(values + where, readable, 0.0)
        scores = _capped(tl.dot(query, tl.trans(key), input_precision="ieee") * scale, CAP)
        scores = tl.where(is_cached[None, :] & (places[None, :] >= earliest[:, None]), scores, float("-inf"))
        higher = tl.maximum(top, tl.max(scores, 1))
        weights, shrink = tl.exp(scores - higher[:, None]), tl.exp(top - higher)
        sums = tl.dot(weights.to(value.dtype), value, sums * shrink[:, None], input_precision="ieee")
        top, total = higher, total * shrink + tl.sum(weights, 1)
    # The total is at least 1 if any key was seen. If none was, `top` makes this result weigh nothing.
    total = tl.maximum(total, 1.0)
    tl.store(means + (units * parts + part)[:, None] * D + features[None, :], sums / total[:, None], in_block)
    tl.store(log_totals + units * parts + part, top + tl.log(total), is_live)


@triton.jit(do_not_specialize=_SIZES)
def _join(
    queries: tl.tensor,
    new_keys: tl.tensor,
    new_values: tl.tensor,
    sinks: tl.tensor,
    outputs: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    table: tl.tensor,
    pages: tl.tensor,
    means: tl.tensor,
    log_totals: tl.tensor,
    slots: tl.int64,
    columns: tl.int32,
    prompt_pages: tl.int32,
    parts: tl.int32,
    scale: tl.float32,
    SHARING: tl.constexpr,
    D: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PAGE: tl.constexpr,
    CAP: tl.constexpr,
    BLOCK_P: tl.constexpr,
) -> None:
    """Combine one query's partial results with its new token, and store that token's key and value."""
    row, query_head = tl.program_id(0), tl.program_id(1)
    unit, features, part = row * tl.num_programs(1) + query_head, tl.arange(0, BLOCK_D), tl.arange(0, BLOCK_P)
    is_feature = features < D
    query = tl.load(queries + unit * D + features, is_feature, 0.0)
    key = tl.load(new_keys + unit // SHARING * D + features, is_feature, 0.0)
    value = tl.load(new_values + unit // SHARING * D + features, is_feature, 0.0)
    if query_head % SHARING == 0:
        offset = tl.load(table + tl.num_programs(0) + row)
        page = tl.load(pages + row * columns + prompt_pages + offset // PAGE)
        where = (query_head // SHARING * slots + page * PAGE + offset % PAGE) * D + features
        tl.store(keys + where, key, is_feature)
        tl.store(values + where, value, is_feature)

    score = _capped(tl.sum(query.to(tl.float32) * key.to(tl.float32)) * scale, CAP)
    logs = tl.load(log_totals + unit * parts + part, part < parts, float("-inf"))
    in_block = (part < parts)[:, None] & is_feature[None, :]
    partial = tl.load(means + (unit * parts + part)[:, None] * D + features[None, :], in_block, 0.0)
    top = tl.maximum(tl.max(logs), score)
    weights, new_weight = tl.exp(logs - top), tl.exp(score - top)
    total = tl.sum(weights) + new_weight
    if sinks is not None:
        total += tl.exp(tl.load(sinks + query_head) - top)  # An overflow here gives the correct mean, which is 0.
    mean = (tl.sum(partial * weights[:, None], 0) + new_weight * value.to(tl.float32)) / total
    tl.store(outputs + unit * D + features, mean.to(outputs.dtype.element_ty), is_feature)
