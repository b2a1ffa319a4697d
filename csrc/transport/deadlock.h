// Finds ranks that wait for each other in different groups, where no message exposes them.
//
// A rank sends nothing while it waits. So if it saw a peer in some wait and then still lacked what
// it needs from that peer, its own wait cannot end before that one does. This stays true however
// late it is read, so a cycle of such waits is always a deadlock.
#pragma once

#include <functional>
#include <optional>

#include "transport/signature.h"

namespace shoal {

// What a rank publishes while it is kept waiting.
struct Wait {
  uint64_t number : 24;        // counts the rank's long waits, and is 0 before the first
  uint64_t peer : 16;          // whom it waits for
  uint64_t peers_number : 24;  // of the wait that it saw that peer in, or 0
};

// Describes the deadlock that `rank` is part of, if there is one.
inline std::optional<std::string> find_deadlock(
    int rank, int size, const std::function<Wait(int)>& wait_of,
    const std::function<std::optional<Signature>(int)>& announced) {
  std::vector<int> cycle = {rank};
  for (Wait wait = wait_of(rank);;) {
    if (wait.peers_number == 0 || static_cast<int>(cycle.size()) > size) return std::nullopt;
    const int peer = wait.peer;
    const Wait theirs = wait_of(peer);
    if (theirs.number != wait.peers_number) return std::nullopt;
    if (peer == rank) break;
    cycle.push_back(peer);
    wait = theirs;
  }
  std::string text = "ranks disagree on the order of their collectives: ";
  std::optional<Signature> previous;
  for (size_t i = 0; i < cycle.size(); ++i) {
    const std::optional<Signature> call = announced(cycle[i]);
    if (!call) return std::nullopt;
    if (previous && !(*previous != *call)) continue;
    text += previous ? concat(" and waits for rank ", cycle[i], ", which called ", describe(*call))
                     : concat("rank ", rank, " called ", describe(*call));
    previous = call;
  }
  return concat(text, " and waits for rank ", rank,
                ". Ranks must call the collectives that they share in the same order.");
}

}  // namespace shoal
