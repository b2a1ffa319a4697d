// The plans that need no proof: direct transfers, and a proved plan run backwards.
#pragma once

#include "collectives/plan.h"

namespace shoal {

inline constexpr int kNoRank = -1;

// The output is `source`'s input, or zeros if that is no rank.
Plan exchange_plan(int rank, int to, int source);

// Between two ranks: an all-reduce, and the input of `sender` into the output of the other.
Plan pair_all_reduce_plan(int rank);
Plan transfer_plan(int rank, int sender);

// Chunk r goes straight to rank r, and is replaced by what comes from there.
Plan all_to_all_plan(int rank, int size);

// Chunk r goes straight to rank r, which sends its result straight to every other.
Plan direct_all_reduce_plan(int rank, int size);

// An all-gather spreads chunk r from rank r down a tree. This reduces it up the same tree.
Plan reduce_scatter_plan(const Plan& all_gather);

}  // namespace shoal
