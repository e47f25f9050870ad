// Attention for one new token a row: over its group's prompt, and then over the row's own earlier tokens.
#include "vector.h"

namespace {

constexpr Index TOGETHER = 4;  // independent sums, to hide the latency of each

// Keys and values of one head, (tokens, width) each.
struct Span {
    const float *keys, *values;
    Index tokens;

    Span last(Index count, Index width) const {
        Index skipped = tokens - std::clamp<Index>(count, 0, tokens);
        return {keys + skipped * width, values + skipped * width, tokens - skipped};
    }
};

void score(const float* query, Span span, float* scores, Index width) {
    for (Index first = 0; first < span.tokens; first += TOGETHER) {
        Floats sums[TOGETHER] = {};
        const float* keys[TOGETHER];
        UNROLLED for (Index k = 0; k < TOGETHER; k++) keys[k] = span.keys + std::min(first + k, span.tokens - 1) * width;
        each_vector(width, [&](Index at, Index count) {
            UNROLLED for (Index k = 0; k < TOGETHER; k++) sums[k] += load(query + at, count) * load(keys[k] + at, count);
        });
        UNROLLED for (Index k = 0; k < TOGETHER; k++) scores[first + k] = sum(sums[k]);  // the buffer has slack
    }
}

Floats mix(const float* weights, Span span, Index width, Index at, Index count) {
    Floats sums[TOGETHER] = {};
    const float* values = span.values + at;
    Index token = 0;
    for (; token + TOGETHER <= span.tokens; token += TOGETHER)
        UNROLLED for (Index k = 0; k < TOGETHER; k++)
            sums[k] += weights[token + k] * load(values + (token + k) * width, count);
    for (; token < span.tokens; token++) sums[0] += weights[token] * load(values + token * width, count);
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

void attend_once(const float* query, Span prompt, Span own, float* output, Index width, float scale, float soft_cap) {
    Index tokens = prompt.tokens + own.tokens;
    thread_local std::vector<float> room;
    room.resize(std::max<size_t>(room.size(), tokens + TOGETHER));
    float* scores = room.data();
    score(query, prompt, scores, width);
    score(query, own, scores + prompt.tokens, width);
    for (Index token = 0; token < tokens; token++) scores[token] *= scale;
    if (soft_cap)
        for (Index token = 0; token < tokens; token++) scores[token] = soft_cap * std::tanh(scores[token] / soft_cap);
    float top = largest(scores, tokens);
    Floats total = {};
    each_vector(tokens, [&](Index at, Index count) {
        Floats weights = exp(load(scores + at, count, -INFINITY) - top);
        store(scores + at, weights, count);
        total += weights;
    });
    each_vector(width, [&](Index at, Index count) {
        Floats mixed = mix(scores, prompt, width, at, count) + mix(scores + prompt.tokens, own, width, at, count);
        store(output + at, mixed / sum(total), count);
    });
}

}  // namespace

// query and output: (rows, heads * sharing, width). key and value: (rows, heads, width), which go into the own store.
// Stores: (slots, heads, room, width). seats: (3, rows), each row's prompt slot, prompt length and own place.
extern "C" void attend(Index threads, const float* query, const float* key, const float* value,
                       const float* prompt_keys, const float* prompt_values, float* own_keys, float* own_values,
                       const Index* seats, float* output, Index rows, Index heads, Index sharing, Index width,
                       Index prompt_room, Index own_room, Index window, float scale, float soft_cap) {
    // Head by head, so that a prompt's keys are still in the cache for the next row of its group.
#pragma omp parallel for num_threads(threads) collapse(2) schedule(dynamic, 2)
    for (Index head = 0; head < heads; head++)
        for (Index row = 0; row < rows; row++) {
            Index slot = seats[row], place = seats[2 * rows + row], unit = row * heads + head;
            Index prompt_at = (slot * heads + head) * prompt_room * width, own_at = unit * own_room * width;
            std::copy_n(key + unit * width, width, own_keys + own_at + place * width);
            std::copy_n(value + unit * width, width, own_values + own_at + place * width);
            Span prompt{prompt_keys + prompt_at, prompt_values + prompt_at, seats[rows + row]};
            Span own{own_keys + own_at, own_values + own_at, place + 1};
            if (window) prompt = prompt.last(window - own.tokens, width), own = own.last(window, width);
            for (Index at = unit * sharing * width; at < (unit + 1) * sharing * width; at += width)
                attend_once(query + at, prompt, own, output + at, width, scale, soft_cap);
        }
}
