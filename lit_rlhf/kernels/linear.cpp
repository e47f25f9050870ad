// A linear layer on few rows. The rows lie across the lanes, so the weights are read once, as they lie in memory.
// Each output is one sum in a fixed order, whatever the other rows and the threads are.
#include "vector.h"

namespace {

constexpr Index OUTPUTS = REGISTERS == 32 ? 8 : 6, BLOCK = 2 * LANES, STEP = 8;

// Computes OUTPUTS outputs of up to VECTORS * LANES rows. `columns` is (inputs, VECTORS).
template <Index VECTORS>
void tile(const Floats* columns, const float* weight, const float* bias, float* y, Index rows, Index inputs,
          Index outputs) {
    Floats sums[OUTPUTS][VECTORS] = {};
    const float *weights[OUTPUTS], *next = weight + OUTPUTS * inputs;
    UNROLLED for (Index output = 0; output < OUTPUTS; output++) weights[output] = weight + output * inputs;
    auto add = [&](Index steps) __attribute__((always_inline)) {
        UNROLLED for (Index step = 0; step < steps; step++)
            UNROLLED for (Index output = 0; output < OUTPUTS; output++)
                UNROLLED for (Index part = 0; part < VECTORS; part++)
                    sums[output][part] += weights[output][step] * columns[step * VECTORS + part];
        columns += steps * VECTORS;
        UNROLLED for (Index output = 0; output < OUTPUTS; output++) {
            weights[output] += steps;
            asm("" : "+r"(weights[output]));  // Keep each in a register: base + index addresses decode more slowly.
        }
    };
    for (Index left = inputs / STEP; left > 0; left--, next += STEP * OUTPUTS) {
        // The next tile's weights arrive while this one is computed.
        UNROLLED for (Index at = 0; at < STEP * OUTPUTS; at += CACHE_LINE) __builtin_prefetch(next + at, 0, 2);
        add(STEP);
    }
    for (Index left = inputs % STEP; left > 0; left--) add(1);

    float found[OUTPUTS][VECTORS * LANES];
    UNROLLED for (Index output = 0; output < OUTPUTS; output++)
        UNROLLED for (Index part = 0; part < VECTORS; part++)
            store(found[output] + part * LANES, sums[output][part] + (bias ? bias[output] : 0));
    for (Index row = 0; row < rows; row++)
        UNROLLED for (Index output = 0; output < OUTPUTS; output++) y[row * outputs + output] = found[output][row];
}

}  // namespace

// Computes y (rows, outputs) as x (rows, inputs) times the transposed weight (outputs, inputs), plus any bias.
// There must be at least 8 outputs.
extern "C" void linear(Index threads, const float* x, const float* weight, const float* bias, float* y, Index rows,
                       Index inputs, Index outputs) {
    thread_local std::vector<Floats> room;
    room.resize(std::max<size_t>(room.size(), (rows + LANES - 1) / LANES * inputs));
    Floats* columns = room.data();
#pragma omp parallel num_threads(threads)
    {
#pragma omp for schedule(static)
        for (Index input = 0; input < inputs; input++)
            for (Index first = 0; first < rows; first += BLOCK) {
                Index count = std::min(BLOCK, rows - first), vectors = count > LANES ? 2 : 1;
                Floats* column = columns + first / LANES * inputs + input * vectors;
                column[vectors - 1] = Floats{};
                for (Index row = 0; row < count; row++) ((float*)column)[row] = x[(first + row) * inputs + input];
            }
#pragma omp for schedule(static) nowait
        for (Index start = 0; start < outputs; start += OUTPUTS) {
            Index output = std::min(start, outputs - OUTPUTS);  // The last tile overlaps the one before.
            for (Index first = 0; first < rows; first += BLOCK) {
                Index count = std::min(BLOCK, rows - first);
                (count > LANES ? tile<2> : tile<1>)(columns + first / LANES * inputs, weight + output * inputs,
                                                    bias ? bias + output : nullptr, y + first * outputs + output,
                                                    count, inputs, outputs);
            }
        }
    }
}

// Transposes `from` (rows, columns) into `to` (columns, rows), in squares that stay in the cache.
extern "C" void transpose(Index threads, const float* from, float* to, Index rows, Index columns) {
    constexpr Index SIDE = CACHE_LINE;
#pragma omp parallel for num_threads(threads)
    for (Index top = 0; top < rows; top += SIDE)
        for (Index left = 0; left < columns; left += SIDE) {
            Index height = std::min(SIDE, rows - top), width = std::min(SIDE, columns - left);
            float square[SIDE][SIDE];
            for (Index row = 0; row < height; row++)
                for (Index at = 0; at < width; at++) square[at][row] = from[(top + row) * columns + left + at];
            for (Index at = 0; at < width; at++)
                each_vector(height, [&](Index row, Index count) {
                    store(to + (left + at) * rows + top + row, load(square[at] + row, count), count);
                });
        }
}
