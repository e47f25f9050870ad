// Attention for a block of queries that share their keys. The queries lie across the lanes, so every step is a small
// matmul or a sum down a column, and none mixes the lanes of a vector.
#pragma once
#include "vector.h"

constexpr Index QUERIES = 2 * LANES;

// Consecutive keys and values of one head, (tokens, width) each.
struct Span {
    const float *keys, *values;
    Index tokens;

    Span slice(Index start, Index stop, Index width) const {
        start = std::clamp<Index>(start, 0, tokens), stop = std::clamp(stop, start, tokens);
        return {keys + start * width, values + start * width, stop - start};
    }
};

// Sets c[i][:] to the sum over k of a[i * a_row + k * a_step] * b[k][:], or with `adds` adds that sum to it.
// The rows of b and c have QUERIES floats.
inline void matmul(const float* a, Index a_row, Index a_step, const float* b, Index b_row, float* c, Index c_row,
                   Index rows, Index steps, bool adds) {
    constexpr Index TILE = REGISTERS == 32 ? 8 : 6;
    for (Index first = 0; first < rows; first += TILE) {
        Floats sums[TILE][2] = {};
        const float* factors[TILE];
        UNROLLED for (Index i = 0; i < TILE; i++) factors[i] = a + std::min(first + i, rows - 1) * a_row;
        for (Index k = 0; k < steps; k++) {
            Floats left = load(b + k * b_row), right = load(b + k * b_row + LANES);
            UNROLLED for (Index i = 0; i < TILE; i++)
                sums[i][0] += factors[i][k * a_step] * left, sums[i][1] += factors[i][k * a_step] * right;
        }
        UNROLLED for (Index i = 0; i < TILE; i++)
            UNROLLED for (Index half = 0; half < 2; half++) {
                if (first + i >= rows) continue;
                float* to = c + (first + i) * c_row + half * LANES;
                store(to, adds ? load(to) + sums[i][half] : sums[i][half]);
            }
    }
}

// A matrix of (rows, QUERIES) floats.
struct Columns {
    std::vector<Floats> halves;

    void zero(Index rows) { halves.assign(2 * rows, Floats{}); }
    void reserve(Index rows) { halves.resize(std::max<size_t>(halves.size(), 2 * rows)); }
    float* data() { return (float*)halves.data(); }
    Floats& at(Index row, Index half) { return halves[2 * row + half]; }
};

struct Queries {
    static constexpr Index KEYS = 96;  // The scores of this many keys at a time stay in the L1 cache.

    Index width, window = 0, count = 0;
    Index units[QUERIES];   // This is each query's row in arrays of shape (any, width).
    Ints positions[2] = {};  // This is each query's position among the keys.
    Columns queries, scores, sums;

    void add(Index unit, Index position) {
        positions[count / LANES][count % LANES] = position, units[count++] = unit;
    }

    void gather(const float* from, Columns& to, float factor) const {
        to.zero(width);
        for (Index lane = 0; lane < count; lane++)
            for (Index at = 0; at < width; at++) to.data()[at * QUERIES + lane] = factor * from[units[lane] * width + at];
    }

    void scatter(Columns& from, float* to) const {
        for (Index lane = 0; lane < count; lane++)
            for (Index at = 0; at < width; at++) to[units[lane] * width + at] = from.data()[at * QUERIES + lane];
    }

    // Calls `use(keys)` for each few keys that some query sees, with their scores filled in and -inf where hidden.
    template <class Spans = std::initializer_list<Span>, class Use>
    void each_scored(const Spans& spans, Use use) {
        Index earliest = positions[0][0], latest = positions[(count - 1) / LANES][(count - 1) % LANES], offset = 0;
        scores.reserve(KEYS);
        for (Span span : spans) {
            Index start = window ? std::max<Index>(earliest - window + 1 - offset, 0) : 0;
            for (Index stop = std::min(span.tokens, latest + 1 - offset); start < stop; start += KEYS) {
                Span some = span.slice(start, std::min(start + KEYS, stop), width);
                matmul(some.keys, width, 1, queries.data(), QUERIES, scores.data(), QUERIES, some.tokens, width, false);
                if (window || offset + start + some.tokens > earliest + 1) hide(offset + start, some.tokens);
                use(some);
            }
            offset += span.tokens;
        }
    }

    void hide(Index first, Index keys) {
        int32_t reach = window ? std::min<Index>(window, INT32_MAX) : INT32_MAX;
        for (Index key = 0; key < keys; key++)
            for (Index half = 0; half < 2; half++) {
                Ints behind = positions[half] - int32_t(first + key);
                scores.at(key, half) = (behind < 0) | (behind >= reach) ? Floats{} - INFINITY : scores.at(key, half);
            }
    }

    // Writes each query's output, and the log of its softmax's denominator. Positions must not decrease.
    template <class Spans = std::initializer_list<Span>>
    void attend(const float* query, const Spans& spans, float scale, float* output, float* log_totals) {
        Floats top[2] = {Floats{} - 1e30f, Floats{} - 1e30f}, total[2] = {};
        gather(query, queries, scale);
        sums.zero(width);
        each_scored(spans, [&](Span some) {
            for (Index half = 0; half < 2; half++) {
                Floats best = top[half], added = {};
                for (Index key = 0; key < some.tokens; key++)
                    best = scores.at(key, half) > best ? scores.at(key, half) : best;
                for (Index key = 0; key < some.tokens; key++)
                    added += scores.at(key, half) = exp(scores.at(key, half) - best);
                Floats shrink = exp(top[half] - best);  // The sums so far are relative to the old top.
                for (Index at = 0; at < width; at++) sums.at(at, half) *= shrink;
                total[half] = total[half] * shrink + added, top[half] = best;
            }
            matmul(some.values, 1, width, scores.data(), QUERIES, sums.data(), QUERIES, width, some.tokens, true);
        });
        for (Index at = 0; at < width; at++) sums.at(at, 0) /= total[0], sums.at(at, 1) /= total[1];
        scatter(sums, output);
        for (Index lane = 0; lane < count; lane++)
            log_totals[units[lane]] = top[lane / LANES][lane % LANES] + std::log(total[lane / LANES][lane % LANES]);
    }
};
