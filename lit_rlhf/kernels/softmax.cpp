// Log-probs, entropy and sampling from a softmax over the vocabulary, one row at a time and without storing it.
#include "vector.h"

namespace {

constexpr Index BLOCK = 256;  // This many logits are summed in fp32. The blocks' sums are added in fp64.

// Represents softmax(scale * logits), for a scale above 0.
struct Softmax {
    const float* logits;
    Index size;
    float scale, top;
    double total = 0, weighted = 0;  // These sum exp(x) and x exp(x), for x = scale * (logit - top).
    std::vector<double> totals;      // This holds `total` after each block.

    Softmax(const float* logits, Index size, float scale)
        : logits(logits), size(size), scale(scale), top(largest(logits, size)) {
        totals.reserve(size / BLOCK + 1);
        for (Index start = 0; start < size; start += BLOCK) {
            Floats masses = {}, products = {};
            each_vector(std::min(BLOCK, size - start), [&](Index at, Index count) {
                Floats x = shifted(start + at, count), mass = exp(x);
                masses += mass, products += mass * bounded(x);
            });
            totals.push_back(total += sum(masses));
            weighted += sum(products);
        }
    }

    Floats shifted(Index at, Index count) const { return (load(logits + at, count, -INFINITY) - top) * scale; }
    float logprob(Index token) const { return (logits[token] - top) * scale - std::log(total); }
    float entropy() const { return std::log(total) - weighted / total; }

    // Returns the first token whose cumulative probability exceeds `uniform`, and never one of probability 0.
    Index invert(float uniform) const {
        double target = uniform * total;
        Index block = std::upper_bound(totals.begin(), totals.end() - 1, target) - totals.begin(), found = 0;
        double reached = block ? totals[block - 1] : 0;
        for (Index token = block * BLOCK; token < std::min(size, (block + 1) * BLOCK) && reached <= target; token++)
            if (float mass = exp(shifted(token, 1))[0]) reached += mass, found = token;
        return found;
    }
};

}  // namespace

// `logits` is (rows, size), and all other arrays are (rows,).
extern "C" void draw(Index threads, const float* logits, const float* uniforms, Index* tokens, float* logprobs,
                     Index rows, Index size, float scale) {
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        Softmax softmax(logits + row * size, size, scale);
        tokens[row] = softmax.invert(uniforms[row]);
        logprobs[row] = softmax.logprob(tokens[row]);
    }
}

extern "C" void statistics(Index threads, const float* logits, const Index* targets, float* logprobs, float* entropy,
                           Index rows, Index size) {
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        Softmax softmax(logits + row * size, size, 1);
        logprobs[row] = softmax.logprob(targets[row]);
        entropy[row] = softmax.entropy();
    }
}

// Overwrites the logits with their gradient: d_logprob * (onehot - p) - d_entropy * p * (log p + entropy).
extern "C" void statistics_backward(Index threads, float* logits, const Index* targets, const float* d_logprobs,
                                    const float* d_entropy, Index rows, Index size) {
#pragma omp parallel for num_threads(threads)
    for (Index row = 0; row < rows; row++) {
        float* gradient = logits + row * size;
        Softmax softmax(gradient, size, 1);
        float mean = softmax.weighted / softmax.total, share = -1 / softmax.total;
        float flat = share * d_logprobs[row], slope = share * d_entropy[row];
        each_vector(size, [&](Index at, Index count) {
            Floats x = softmax.shifted(at, count);
            store(gradient + at, exp(x) * (flat + slope * (bounded(x) - mean)), count);
        });
        gradient[targets[row]] += d_logprobs[row];
    }
}
