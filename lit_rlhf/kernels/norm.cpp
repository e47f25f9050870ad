// Computes y = weight * x / sqrt(mean(x^2) + epsilon), for each row of x (rows, width), and its gradients.
#include "vector.h"

namespace {

float inverse_root(const float* x, Index width, float epsilon) {
    Floats squares = {};
    each_vector(width, [&](Index at, Index count) { squares += load(x + at, count) * load(x + at, count); });
    return 1 / std::sqrt(sum(squares) / width + epsilon);
}

}  // namespace

extern "C" void rms_norm(Index threads, const float* x, const float* weight, float* y, Index rows, Index width,
                         float epsilon) {
#pragma omp parallel for num_threads(threads) if (rows * width >= SMALLEST_PARALLEL)
    for (Index start = 0; start < rows * width; start += width) {
        float factor = inverse_root(x + start, width, epsilon);
        each_vector(width, [&](Index at, Index count) {
            store(y + start + at, load(x + start + at, count) * factor * load(weight + at, count), count);
        });
    }
}

// `d_weight` is (parts, width), and must be zeroed. Each part sums its own share of the rows.
extern "C" void rms_norm_backward(Index threads, const float* x, const float* weight, const float* d_y, float* d_x,
                                  float* d_weight, Index rows, Index width, Index parts, float epsilon) {
#pragma omp parallel for num_threads(threads) if (rows * width >= SMALLEST_PARALLEL)
    for (Index part = 0; part < parts; part++)
        for (Index start = rows * part / parts * width; start < rows * (part + 1) / parts * width; start += width) {
            float factor = inverse_root(x + start, width, epsilon), *total = d_weight + part * width;
            Floats products = {};
            each_vector(width, [&](Index at, Index count) {
                Floats term = load(d_y + start + at, count) * load(x + start + at, count) * factor;
                store(total + at, load(total + at, count) + term, count);
                products += term * load(weight + at, count);
            });
            float along = sum(products) / width * factor;
            each_vector(width, [&](Index at, Index count) {
                Floats direct = load(d_y + start + at, count) * load(weight + at, count);
                store(d_x + start + at, factor * (direct - along * load(x + start + at, count)), count);
            });
        }
}
