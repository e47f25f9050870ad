// Attention for one new token per row: over its group's prompt, and then over the row's own earlier tokens.
#include "queries.h"

namespace {

constexpr Index TOGETHER = 4;  // independent sums, to hide the latency of each
constexpr Index FEWEST_IN_A_BLOCK = 6;  // queries of one prompt; fewer are faster one by one

void score(const float* query, Span span, float* scores, Index width) {
    for (Index first = 0; first < span.tokens; first += TOGETHER) {
        Floats sums[TOGETHER] = {};
        const float* keys[TOGETHER];
        UNROLLED for (Index k = 0; k < TOGETHER; k++) keys[k] = span.keys + std::min(first + k, span.tokens - 1) * width;
        for (Index at = first * width; at < (first + TOGETHER) * width; at += CACHE_LINE)  // next, and from memory
            __builtin_prefetch(span.keys + at + 4 * TOGETHER * width), __builtin_prefetch(span.values + at, 0, 2);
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

// `output` may already hold the result over other keys, whose softmax had the denominator exp(log_total).
void attend_once(const float* query, Span prompt, Span own, float* output, float log_total, Index width, float scale,
                 float soft_cap) {
    Index tokens = prompt.tokens + own.tokens;
    thread_local std::vector<float> room;
    room.resize(std::max<size_t>(room.size(), tokens + TOGETHER));
    float* scores = room.data();
    score(query, prompt, scores, width);
    score(query, own, scores + prompt.tokens, width);
    for (Index token = 0; token < tokens; token++) scores[token] *= scale;
    if (soft_cap)
        for (Index token = 0; token < tokens; token++) scores[token] = soft_cap * std::tanh(scores[token] / soft_cap);
    float top = std::max(largest(scores, tokens), log_total), earlier = std::exp(log_total - top);
    Floats total = {};
    each_vector(tokens, [&](Index at, Index count) {
        Floats weights = exp(load(scores + at, count, -INFINITY) - top);
        store(scores + at, weights, count);
        total += weights;
    });
    each_vector(width, [&](Index at, Index count) {
        Floats mixed = mix(scores, prompt, width, at, count) + mix(scores + prompt.tokens, own, width, at, count);
        if (earlier) mixed += earlier * load(output + at, count);
        store(output + at, mixed / (sum(total) + earlier), count);
    });
}

}  // namespace

// query and output: (rows, heads * sharing, width). key and value: (rows, heads, width), which go into the KV cache.
// KV caches: (slots, heads, capacity, width). table: (3, rows), each row's prompt slot, prompt length and position
// in its completion.
extern "C" void attend(Index threads, const float* query, const float* key, const float* value,
                       const float* prompt_keys, const float* prompt_values, float* own_keys, float* own_values,
                       const Index* table, float* output, Index rows, Index heads, Index sharing, Index width,
                       Index prompt_capacity, Index own_capacity, Index window, float scale, float soft_cap) {
    std::vector<std::vector<Index>> members(*std::max_element(table, table + rows) + 1);
    for (Index row = 0; row < rows; row++) members[table[row]].push_back(row);
    std::vector<float> log_totals(rows * heads * sharing, -INFINITY);
    auto prompt_of = [&](Index row, Index head) {
        Index at = (table[row] * heads + head) * prompt_capacity * width;
        return Span{prompt_keys + at, prompt_values + at, table[rows + row]};
    };
    auto in_blocks = [&](Index slot) { return !window && !soft_cap && members[slot].size() * sharing >= FEWEST_IN_A_BLOCK; };
#pragma omp parallel num_threads(threads)
    {
        Queries block{width};
#pragma omp for collapse(2) schedule(dynamic)
        for (size_t slot = 0; slot < members.size(); slot++)
            for (Index head = 0; head < heads; head++)
                for (Index at = 0, size = in_blocks(slot) ? members[slot].size() * sharing : 0; at < size; at++) {
                    Index row = members[slot][at / sharing];
                    block.add((row * heads + head) * sharing + at % sharing, table[rows + row]);
                    if (block.count < QUERIES && at + 1 < size) continue;
                    block.attend(query, {prompt_of(row, head)}, scale, output, log_totals.data());
                    block.count = 0;
                }
#pragma omp for schedule(dynamic, 4) nowait
        for (Index unit = 0; unit < rows * heads; unit++) {
            Index row = unit / heads, position = table[2 * rows + row], own_at = unit * own_capacity * width;
            std::copy_n(key + unit * width, width, own_keys + own_at + position * width);
            std::copy_n(value + unit * width, width, own_values + own_at + position * width);
            Span prompt = prompt_of(row, unit % heads), own{own_keys + own_at, own_values + own_at, position + 1};
            Index first = window ? prompt.tokens + own.tokens - window : in_blocks(table[row]) ? prompt.tokens : 0;
            own = own.slice(first - prompt.tokens, own.tokens, width), prompt = prompt.slice(first, prompt.tokens, width);
            for (Index at = unit * sharing; at < (unit + 1) * sharing; at++)
                attend_once(query + at * width, prompt, own, output + at * width, log_totals[at], width, scale, soft_cap);
        }
    }
}
