// One worker's side of a series of all-reduces that leave out late workers: see ledger.h. The
// contributors of a round run an ordinary all-reduce, which is the group's own if all are there.
//
// A worker that catches up has more results than it has made calls. Round k takes place only if
// some worker makes its k-th call, so n calls on every worker give each the same n results.
#pragma once

#include <deque>

#include "collectives/group.h"
#include "collectives/ledger.h"
#include "kernels/mirror.h"

namespace shoal {

class SharedMemory;

class Bypass {
 public:
  // In place of a total weight.
  static constexpr double kNoResult = -1;

  struct Absence {
    uint64_t round;
    std::vector<int> ranks;
  };

  // With `catches_up`, a call's last buffer is a float64 ballot, which is not reduced. It holds a
  // count, that many votes, which become the contributors' greatest, and then numbers that become
  // the chair's.
  // One that is `switched` leaves workers out only while the process's switch is on.
  Bypass(std::shared_ptr<Group> group, const Ledger::Settings& settings, bool switched);

  static Registry<Bypass>& registry();
  static void set_switch(bool on);

  // The caller is to run the group's own all-reduce instead.
  bool is_ordinary() const { return !catches_up() && !is_on(); }

  // One thread of each rank calls the rest at a time.

  // Returns the result's total weight. The first call waits for every worker.
  double offer(const Collective& call, const Cancelled& cancelled = {});
  // After a result: whether this call is to bring another, which take() then gives. If none is due,
  // take() passes its input on. So a loop of take, update and has_more() needs no branch and no
  // copy.
  bool has_more(const Cancelled& cancelled = {});
  double take(const Collective& call, const Cancelled& cancelled = {});

  // Begins the series anew, among the group's present members. All of them call it.
  void restart();

  // Counts the calls that are left over as made, and returns their number.
  uint64_t skip();

  // For a worker that the others will wait for after some more rounds. If it is too slow to finish
  // a step by then, this lets them make those rounds without it, and returns true. Its next call,
  // which need not compute anything, then catches up.
  bool sit_out(uint64_t rounds, const Cancelled& cancelled = {});

  // For workers with different amounts of data. One that has none left for this epoch asks whether
  // to make another call, until all have none.
  bool is_needed(const Cancelled& cancelled = {});
  void stop_epoch();
  bool is_stopped() const;

  // Of the rounds whose results this worker has.
  uint64_t rounds() const { return rounds_; }
  const std::vector<uint64_t>& dropped() const { return dropped_; }
  const std::deque<Absence>& absences() const { return absences_; }  // the latest
  uint64_t unused_calls() const { return unused_calls_; }

  Mirror mirror;  // for buffers on a GPU: see through_host.h

 private:
  class Lock;

  bool is_on() const;
  bool catches_up() const { return settings_.catches_up; }
  void open(const Collective& call, const Cancelled& cancelled);
  double contribute(const Collective& call, const Ledger::Round& round, const Cancelled& cancelled);
  double receive(const Collective& call, const Cancelled& cancelled);
  void count_votes(const Buffer& ballot, const Ledger::Round& round) const;
  Group& group_of(const Ledger::Round& round);
  void note(const Ledger::Round& round);
  void announce(const std::vector<std::pair<int, uint64_t>>& dropped) const;
  void leave();

  template <class Poll>
  void await(const Cancelled& cancelled, const Poll& poll);
  std::vector<int> find_departed() const;
  std::vector<int> find_awaited() const;
  void check(const std::vector<int>& awaited, const std::vector<int>& departed, double waited,
             bool reports) const;
  void signal();
  [[noreturn]] void fail(const std::string& reason, int exited_rank = -1) const;

  const std::shared_ptr<Group> group_;
  SharedMemory& transport_;
  const Ledger::Settings settings_;
  const bool switched_;
  std::vector<int> members_;
  int rank_ = 0;
  std::optional<Ledger> ledger_;
  std::map<std::vector<int>, std::unique_ptr<Group>> quorums_;

  uint64_t calls_ = 0, rounds_ = 0, unused_calls_ = 0, epochs_ = 0;
  double step_ = 0;           // how long the last step with any data took
  double left_ = 0;           // when the last call ended
  bool catching_up_ = false;  // the call in progress was late
  bool has_more_ = false, has_sat_out_ = false, was_unused_ = false;
  std::vector<uint64_t> dropped_;
  std::deque<Absence> absences_;
};

}  // namespace shoal
