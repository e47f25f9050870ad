// GELU in its tanh form, which is x * sigmoid(z) for z = 2 sqrt(2 / pi) (x + 0.044715 x^3).
#include "vector.h"

namespace {

constexpr float LINEAR = 2 * M_2_SQRTPI * M_SQRT1_2, CUBIC = 0.044715 * LINEAR;

Floats gate(Floats x) {
    Floats z = x * (LINEAR + CUBIC * x * x), small = exp(z < 0 ? z : -z);
    // Deep in the tail the gate is 0, because gradients multiplied by a tiny gate would turn denormal.
    return z < NEGLIGIBLE / 2 ? Floats{} : (z < 0 ? small : Floats{} + 1) / (1 + small);
}

}  // namespace

extern "C" void gelu(Index threads, const float* x, float* y, Index size) {
#pragma omp parallel for num_threads(threads) if (size >= SMALLEST_PARALLEL)
    for (Index at = 0; at < size; at += LANES) {
        Floats input = load(x + at, size - at);
        store(y + at, input * gate(input), size - at);
    }
}

extern "C" void gelu_backward(Index threads, const float* x, const float* d_y, float* d_x, Index size) {
#pragma omp parallel for num_threads(threads) if (size >= SMALLEST_PARALLEL)
    for (Index at = 0; at < size; at += LANES) {
        Floats input = load(x + at, size - at), open = gate(input);
        Floats slope = open + input * open * (1 - open) * (LINEAR + 3 * CUBIC * input * input);
        store(d_x + at, load(d_y + at, size - at) * slope, size - at);
    }
}
