#include "collectives/plans.h"

namespace shoal {
namespace {

constexpr Source kInput = {Place::kInput, 0, Form::kRaw};

Source from(int peer, int rank) {
  return peer == rank ? kInput : Source{Place::kPeer, peer, Form::kRaw};
}

Action send_input(size_t chunk, int to) { return {chunk, {kInput}, Form::kRaw, false, -1, {to}}; }

Action store(size_t chunk, std::vector<Source> sources, Form form = Form::kRaw) {
  return {chunk, std::move(sources), form, true, -1, {}};
}

}  // namespace

Plan exchange_plan(int rank, int to, int source) {
  Plan plan{1, 0, 1, 1, {{}, {store(0, {})}}};
  if (to != kNoRank && to != rank) plan.stages[0] = {send_input(0, to)};
  if (source != kNoRank) plan.stages[1][0].sources = {from(source, rank)};
  return plan;
}

Plan pair_all_reduce_plan(int rank) {
  const Action add = store(0, {from(0, rank), from(1, rank)}, Form::kResult);
  return {1, 0, 1, 1, {{send_input(0, 1 - rank)}, {add}}};
}

Plan transfer_plan(int rank, int sender) {
  if (rank == sender) return {1, 0, 1, 1, {{send_input(0, 1 - rank)}, {}}};
  return {1, 0, 1, 1, {{}, {store(0, {from(sender, rank)})}}};
}

Plan all_to_all_plan(int rank, int size) {
  const size_t chunks = size;
  Plan plan{chunks, 0, chunks - 1, 1, {{}, {}}};
  for (int peer = 0; peer < size; ++peer) {
    if (peer != rank) plan.stages[0].push_back(send_input(peer, peer));
    plan.stages[1].push_back(store(peer, {from(peer, rank)}));
  }
  return plan;
}

Plan direct_all_reduce_plan(int rank, int size) {
  const size_t chunks = size;
  Plan plan{chunks, 0, chunks, 1, {{}, {store(rank, {}, Form::kResult)}, {}}};
  Action& reduce = plan.stages[1][0];
  for (int peer = 0; peer < size; ++peer) {
    reduce.sources.push_back(from(peer, rank));
    if (peer == rank) continue;
    plan.stages[0].push_back(send_input(peer, peer));
    reduce.receivers.push_back(peer);
    plan.stages[2].push_back(store(peer, {{Place::kPeer, peer, Form::kResult}}, Form::kResult));
  }
  return plan;
}

// Each rank sends every chunk but its own exactly once.
Plan reduce_scatter_plan(const Plan& all_gather) {
  Plan plan{all_gather.chunks, 0, all_gather.chunks - 1, all_gather.most_to_one_peer, {}};
  std::vector<int> slots(plan.chunks, -1);
  for (auto stage = all_gather.stages.rbegin(); stage != all_gather.stages.rend(); ++stage) {
    std::vector<Action>& actions = plan.stages.emplace_back();
    for (const Action& spread : *stage) {
      int& slot = slots[spread.chunk];
      const Source own = slot < 0 ? kInput : Source{Place::kScratch, slot, Form::kPartial};
      Action action{spread.chunk, {own}, Form::kPartial, false, -1, {}};
      for (const int child : spread.receivers) {
        action.sources.push_back({Place::kPeer, child, Form::kPartial});
      }
      const Source& origin = spread.sources.front();
      if (origin.place == Place::kPeer) {
        action.receivers = {origin.index};
      } else if (spread.to_output) {
        action.form = Form::kResult;
        action.to_output = true;
      } else {
        if (slot < 0) slot = plan.scratch_slots++;
        action.to_scratch = slot;
      }
      actions.push_back(std::move(action));
    }
  }
  return plan;
}

}  // namespace shoal
