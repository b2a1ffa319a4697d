#include "transport/courier.h"

#include <algorithm>
#include <set>

namespace shoal {
namespace {

// An answer goes in pieces, a few at a time, so that heartbeats never queue behind a whole model.
constexpr size_t kPieceBytes = 1 << 20;
constexpr size_t kPiecesUnderWay = 4;

}  // namespace

Courier::Courier(MpiLibrary& library, int rank) : library_(library), rank_(rank) { listen(); }

void Courier::offer(uint32_t id, size_t bytes, Shelf shelf) {
  const std::lock_guard lock(mutex_);
  offers_[id] = {bytes, std::move(shelf)};
  has_offers_ = true;
}

void Courier::fetch(int peer, uint32_t id, const Memory& place, size_t bytes,
                    const std::function<void()>& pause) {
  const std::lock_guard lock(fetching_);
  if (filling_) throw Error("an earlier fetch from another host did not finish");
  filling_ = place;
  std::vector<MpiLibrary::Request> requests;
  for (size_t at = 0; at < bytes; at += kPieceBytes) {
    requests.push_back(library_.receive(place.get() + at, std::min(kPieceBytes, bytes - at), peer,
                                        MpiLibrary::kFetched));
  }
  ordered_ = {rank_, id};
  requests.push_back(library_.send(&ordered_, sizeof ordered_, peer, MpiLibrary::kFetch, false));
  for (MpiLibrary::Request& request : requests) {
    while (!library_.completes(request)) pause();
  }
  filling_.reset();
}

bool Courier::serve() {
  while (library_.completes(listening_)) {
    answers_.push_back({incoming_});
    listen();
  }
  // A reader may order again before this side has seen its last answer finish. That one must let go
  // of its data before the next takes any.
  std::set<int> busy;
  for (auto answer = answers_.begin(); answer != answers_.end();) {
    if (busy.count(answer->order.reader) == 0 && finishes(*answer)) {
      answer = answers_.erase(answer);
    } else {
      busy.insert(answer++->order.reader);
    }
  }
  return !answers_.empty();
}

void Courier::close() { library_.cancel(listening_); }

void Courier::listen() {
  listening_ =
      library_.receive(&incoming_, sizeof incoming_, MpiLibrary::kAnyone, MpiLibrary::kFetch);
}

bool Courier::finishes(Answer& answer) {
  if (!answer.data) {
    const std::lock_guard lock(mutex_);
    const Offer& offer = offers_.at(answer.order.id);
    answer.data = offer.shelf(answer.order.reader);
    answer.bytes = offer.bytes;
  }
  while (true) {
    while (answer.posted < answer.bytes && answer.pieces.size() < kPiecesUnderWay) {
      const size_t bytes = std::min(kPieceBytes, answer.bytes - answer.posted);
      answer.pieces.push_back(library_.send(answer.data.get() + answer.posted, bytes,
                                            answer.order.reader, MpiLibrary::kFetched, false));
      answer.posted += bytes;
      ++pieces_served_;
    }
    if (answer.pieces.empty()) return true;
    if (!library_.completes(answer.pieces.front())) return false;
    answer.pieces.pop_front();
  }
}

}  // namespace shoal
