// The widest vector of this processor, through the compiler's portable vector types.
#pragma once
#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <vector>

#define UNROLLED _Pragma("GCC unroll 8")

using Index = int64_t;

#if defined(__AVX512F__)
constexpr Index LANES = 16, REGISTERS = 32;
#elif defined(__AVX__)
constexpr Index LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr Index LANES = 4, REGISTERS = 32;
#else
constexpr Index LANES = 4, REGISTERS = 16;
#endif

constexpr Index CACHE_LINE = 16;              // Both sizes count floats.
constexpr Index SMALLEST_PARALLEL = 1 << 15;  // From this size on, a second thread is worth waking.

typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef float Four __attribute__((vector_size(16)));

// Loads the first `count` lanes from memory, and sets any others to `fill`.
inline Floats load(const float* from, Index count = LANES, float fill = 0) {
    Floats x;
    if (count >= LANES) return std::memcpy(&x, from, sizeof x), x;
    float lanes[LANES];
    for (Index lane = 0; lane < LANES; lane++) lanes[lane] = lane < count ? from[lane] : fill;
    return std::memcpy(&x, lanes, sizeof x), x;
}

inline void store(float* to, Floats x, Index count = LANES) {
    if (count >= LANES) std::memcpy(to, &x, sizeof x);
    else for (Index lane = 0; lane < count; lane++) to[lane] = x[lane];
}

// Calls `step(at, count)` on each vector of `size` floats. All calls but the last have a constant count.
template <class Step>
__attribute__((always_inline)) inline void each_vector(Index size, Step step) {
    Index at = 0;
    for (; at + LANES <= size; at += LANES) step(at, LANES);
    if (at < size) step(at, size - at);
}

inline float sum(Floats x) {
    Four total = {};
    for (Index at = 0; at < LANES; at += 4) total += Four{x[at], x[at + 1], x[at + 2], x[at + 3]};
    return (total[0] + total[2]) + (total[1] + total[3]);
}

inline float largest(const float* row, Index size) {
    Floats best = Floats{} - INFINITY;
    each_vector(size, [&](Index at, Index count) {
        Floats x = load(row + at, count, -INFINITY);
        best = x > best ? x : best;
    });
    float found = best[0];
    for (Index lane = 1; lane < LANES; lane++) found = std::max(found, best[lane]);
    return found;
}

// Below this, exp counts as 0: denormal numbers would slow every matmul that they enter.
constexpr float NEGLIGIBLE = -80;

// Makes -inf finite, so that 0 times it is 0. NaN stays NaN.
inline Floats bounded(Floats x) { return x < NEGLIGIBLE ? Floats{} + NEGLIGIBLE : x; }

// Computes exp(x) for x up to 88, as 2^n e^r with |r| <= ln(2) / 2, where the series' first omitted term is below 6e-9.
inline Floats exp(Floats x) {
    constexpr float ROUND = 12582912, LN2_HIGH = 0.693359375f, LN2_LOW = M_LN2 - 0.693359375;
    Floats shifted = bounded(x) * float(M_LOG2E) + ROUND;  // Adding 1.5 * 2^23 leaves n in the lowest bits.
    Floats n = shifted - ROUND, r = bounded(x) - n * LN2_HIGH - n * LN2_LOW;
    Floats series = Floats{} + 1.f / 5040;
    for (float factor : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * r + factor;
    Floats power = (Floats)(((Ints)shifted - (Ints)(Floats{} + ROUND) + 127) << 23);
    return x < NEGLIGIBLE ? Floats{} : series * power;
}
