// Attention over a packed row, forward and backward. Each run of tokens sees its prefix, and itself causally.
// Queries and outputs are (tokens, heads * sharing, width). Keys and values are (heads, tokens, width).
#include "queries.h"

namespace {

// A run's prefix is that of the run numbered `parent`, and then that run's tokens up to `fork`. -1 means no parent.
struct Run {
    Index start, stop, parent, fork;
};

using Spans = std::vector<Span>;

struct Row {
    const float *keys, *values;
    const Run* runs;
    Index run_count, tokens, heads, sharing, width, window;

    // Calls `use(queries, spans)` on every `parts`-th block of one head's queries, from number `part` on.
    template <class Use>
    void each_block(Index head, Index part, Index parts, Use use) const {
        Queries block{width, window};
        Span all{keys + head * tokens * width, values + head * tokens * width, tokens};
        Spans spans;
        Index number = 0;
        for (const Run* run = runs; run < runs + run_count; run++) {
            Index position = 0;
            spans.assign(1, all.slice(run->start, run->stop, width));
            for (const Run* child = run; child->parent >= 0; child = runs + child->parent) {
                spans.push_back(all.slice(runs[child->parent].start, child->fork, width));
                position += spans.back().tokens;
            }
            std::reverse(spans.begin(), spans.end());
            for (Index first = 0, size = (run->stop - run->start) * sharing; first < size; first += QUERIES) {
                if (number++ % parts != part) continue;
                block.count = 0;
                for (Index at = first; at < std::min(first + QUERIES, size); at++)
                    block.add(((run->start + at / sharing) * heads + head) * sharing + at % sharing,
                              position + at / sharing);
                use(block, spans);
            }
        }
    }
};

}  // namespace

extern "C" void attend_packed(Index threads, const float* query, const float* key, const float* value, const Run* runs,
                              float* output, float* log_totals, Index run_count, Index tokens, Index heads,
                              Index sharing, Index width, Index window, float scale) {
    Row row{key, value, runs, run_count, tokens, heads, sharing, width, window};
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (Index job = 0; job < heads * threads; job++)
        row.each_block(job / threads, job % threads, threads, [&](Queries& block, const Spans& spans) {
            block.attend(query, spans, scale, output, log_totals);
        });
}

// `d_key` and `d_value` are (parts, heads, tokens, padded), and must be zeroed. `padded` is the width, rounded up to a
// multiple of QUERIES. No two jobs add to the same number, so the order of each sum is fixed.
extern "C" void attend_packed_backward(Index threads, const float* query, const float* key, const float* value,
                                       const Run* runs, const float* output, const float* log_totals,
                                       const float* d_output, float* d_query, float* d_key, float* d_value,
                                       Index run_count, Index tokens, Index heads, Index sharing, Index width,
                                       Index window, Index parts, Index padded, float scale) {
    Row row{key, value, runs, run_count, tokens, heads, sharing, width, window};
#pragma omp parallel for num_threads(threads) schedule(dynamic)
    for (Index job = 0; job < heads * parts; job++) {
        Index head = job % heads;
        Columns d_outputs, d_scores, query_rows, d_output_rows;  // The last two are (QUERIES, padded).
        d_scores.zero(Queries::KEYS), query_rows.zero(padded), d_output_rows.zero(padded);
        row.each_block(head, job / heads, parts, [&](Queries& block, const Spans& spans) {
            Floats log_total[2] = {Floats{} + INFINITY, Floats{} + INFINITY}, mean[2] = {};  // `mean` is of d_weights.
            for (Index lane = 0; lane < block.count; lane++) {
                Index at = block.units[lane] * width;
                Floats products = {};
                each_vector(width, [&](Index column, Index count) {
                    products += load(output + at + column, count) * load(d_output + at + column, count);
                });
                mean[lane / LANES][lane % LANES] = sum(products);
                log_total[lane / LANES][lane % LANES] = log_totals[block.units[lane]];
                std::copy_n(query + at, width, query_rows.data() + lane * padded);
                std::copy_n(d_output + at, width, d_output_rows.data() + lane * padded);
            }
            block.gather(query, block.queries, scale), block.gather(d_output, d_outputs, 1), block.sums.zero(width);
            block.each_scored(spans, [&](Span some) {
                Index keys = some.tokens, first = (some.keys - key) / width - head * tokens;
                matmul(some.values, width, 1, d_outputs.data(), QUERIES, d_scores.data(), QUERIES, keys, width, false);
                for (Index at = 0; at < keys; at++)
                    for (Index half = 0; half < 2; half++) {
                        Floats weights = block.scores.at(at, half) = exp(block.scores.at(at, half) - log_total[half]);
                        d_scores.at(at, half) = weights * (d_scores.at(at, half) - mean[half]) * scale;
                    }
                matmul(some.keys, 1, width, d_scores.data(), QUERIES, block.sums.data(), QUERIES, width, keys, true);
                for (Index column = 0; column < width; column += QUERIES) {
                    Index to = (job * tokens + first) * padded + column;
                    matmul(block.scores.data(), QUERIES, 1, d_output_rows.data() + column, padded, d_value + to,
                           padded, keys, block.count, true);
                    matmul(d_scores.data(), QUERIES, 1, query_rows.data() + column, padded, d_key + to, padded, keys,
                           block.count, true);
                }
            });
            block.scatter(block.sums, d_query);
        });
    }
}
