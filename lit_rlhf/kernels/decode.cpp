// Attention for one new token per row: over its group's prompt, and then over the row's own earlier tokens.
#include "queries.h"

namespace {

constexpr Index TOGETHER = 4;  // This many independent sums run at once, to hide the latency of each.
constexpr Index FEWEST_IN_A_BLOCK = 6;  // If a prompt has fewer queries, they are faster one by one.

using Spans = std::vector<Span>;

void score(const float* query, Span span, float* scores, Index width) {
    for (Index first = 0; first < span.tokens; first += TOGETHER) {
        Floats sums[TOGETHER] = {};
        const float* keys[TOGETHER];
        UNROLLED for (Index k = 0; k < TOGETHER; k++) keys[k] = span.keys + std::min(first + k, span.tokens - 1) * width;
        for (Index at = first * width; at < (first + TOGETHER) * width; at += CACHE_LINE)  // Read these next.
            __builtin_prefetch(span.keys + at + 4 * TOGETHER * width), __builtin_prefetch(span.values + at, 0, 2);
        each_vector(width, [&](Index at, Index count) {
            UNROLLED for (Index k = 0; k < TOGETHER; k++) sums[k] += load(query + at, count) * load(keys[k] + at, count);
        });
        UNROLLED for (Index k = 0; k < TOGETHER; k++) scores[first + k] = sum(sums[k]);  // The buffer has slack.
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
void attend_once(const float* query, const Spans& spans, float* output, float log_total, Index width, float scale,
                 float soft_cap, float sink) {
    Index tokens = 0, done = 0;
    for (Span span : spans) tokens += span.tokens;
    thread_local std::vector<float> room;
    room.resize(std::max<size_t>(room.size(), tokens + TOGETHER));
    float* scores = room.data();
    for (Span span : spans) score(query, span, scores + done, width), done += span.tokens;
    for (Index token = 0; token < tokens; token++) scores[token] *= scale;
    if (soft_cap)
        for (Index token = 0; token < tokens; token++) scores[token] = soft_cap * std::tanh(scores[token] / soft_cap);
    float top = std::max({largest(scores, tokens), log_total, sink});
    float earlier = std::exp(log_total - top), sunk = std::exp(sink - top);
    Floats total = {};
    each_vector(tokens, [&](Index at, Index count) {
        Floats weights = exp(load(scores + at, count, -INFINITY) - top);
        store(scores + at, weights, count);
        total += weights;
    });
    each_vector(width, [&](Index at, Index count) {
        Floats mixed = {};
        const float* weights = scores;
        for (Span span : spans) mixed += mix(weights, span, width, at, count), weights += span.tokens;
        if (earlier) mixed += earlier * load(output + at, count);
        store(output + at, mixed / (sum(total) + earlier + sunk), count);
    });
}

}  // namespace

// `query` and `output` are (rows, heads * sharing, width), where `sharing` query heads share each key head.
// `key` and `value` are (rows, heads, width), and are stored in the KV cache's `keys` and `values`, which are
// (heads, slots, width). `PageTable` in ops.py describes `table` and `pages`. `sinks` is (heads * sharing), or null.
extern "C" void attend(Index threads, const float* query, const float* key, const float* value, float* keys,
                       float* values, const Index* table, const Index* pages, const float* sinks, float* output,
                       Index rows, Index heads, Index sharing, Index width, Index slots, Index columns,
                       Index prompt_pages, Index page_tokens, Index window, Index chunked, float scale, float soft_cap) {
    const Index *prompt_lengths = table, *offsets = table + rows, *members = table + 2 * rows, *sizes = table + 3 * rows;
    std::vector<float> log_totals(rows * heads * sharing, -INFINITY);
    auto place = [&](const Index* own_pages, Index head, Index token) {
        return (head * slots + own_pages[token / page_tokens] * page_tokens + token % page_tokens) * width;
    };
    auto add_spans = [&](Spans& spans, const Index* own_pages, Index head, Index start, Index stop) {
        for (Index token = std::max<Index>(start, 0), count; token < stop; token += count) {
            Index at = place(own_pages, head, token);
            count = std::min(page_tokens - token % page_tokens, stop - token);
            if (!spans.empty() && spans.back().keys + spans.back().tokens * width == keys + at) spans.back().tokens += count;
            else spans.push_back({keys + at, values + at, count});
        }
    };
    auto in_blocks = [&](Index row) {
        return !window && !soft_cap && prompt_lengths[row] && sizes[row] * sharing >= FEWEST_IN_A_BLOCK;
    };
#pragma omp parallel num_threads(threads)
    {
        Queries block{width};
        Spans spans;
#pragma omp for schedule(dynamic)
        for (Index unit = 0; unit < rows * heads; unit++) {
            Index first = unit / heads, head = unit % heads, size = sizes[first] * sharing;
            if (members[first] || !in_blocks(first)) continue;
            spans.clear(), add_spans(spans, pages + first * columns, head, 0, prompt_lengths[first]);
            for (Index at = 0; at < size; at++) {
                block.add(((first + at / sharing) * heads + head) * sharing + at % sharing, prompt_lengths[first]);
                if (block.count < QUERIES && at + 1 < size) continue;
                block.attend(query, spans, scale, output, log_totals.data());
                block.count = 0;
            }
        }
#pragma omp for schedule(dynamic, 4) nowait
        for (Index unit = 0; unit < rows * heads; unit++) {
            Index row = unit / heads, head = unit % heads, prompt = prompt_lengths[row], own = offsets[row] + 1;
            if (!prompt) {  // This row is padding.
                std::fill_n(output + unit * sharing * width, sharing * width, 0.f);
                continue;
            }
            const Index* own_pages = pages + row * columns + prompt_pages;
            std::copy_n(key + unit * width, width, keys + place(own_pages, head, own - 1));
            std::copy_n(value + unit * width, width, values + place(own_pages, head, own - 1));
            Index seen = chunked ? (prompt + own - 1) % window + 1 : window;
            Index first = window ? prompt + own - seen : in_blocks(row) ? prompt : 0;
            spans.clear(), add_spans(spans, pages + row * columns, head, first, prompt);
            add_spans(spans, own_pages, head, first - prompt, own);
            for (Index at = unit * sharing; at < (unit + 1) * sharing; at++)
                attend_once(query + at * width, spans, output + at * width, log_totals[at], width, scale, soft_cap,
                            sinks ? sinks[at % (heads * sharing)] : -INFINITY);
        }
    }
}
