// Joins a queue's calls into as few launches as possible.
#pragma once

#include <algorithm>
#include <array>

#include "cuda/work.h"
#include "kernels/queue.h"

namespace shoal::cuda {

// A Launcher has elementwise<Work>(launch), dot<Work>(launch) and wait().
template <class Launcher>
class BatchingQueue final : public Queue {
 public:
  explicit BatchingQueue(const Device& device) : launcher_(device) { launch_.first_blocks[0] = 0; }

  void reduce(DType type, ReduceOp op, const Reduction& task) override {
    if (task.operand_count > Recipe::kMaxOperands) {
      throw Error(concat("a GPU reduces at most ", Recipe::kMaxOperands, " inputs at once, not ",
                         task.operand_count, ": use a ring or a tree"));
    }
    Recipe recipe{static_cast<unsigned>(task.operand_count) + 2, task.finish, 0, task.total_weight};
    const void* pointers[Recipe::kMaxOperands + 2] = {task.results[0], task.results[1]};
    for (size_t k = 0; k < task.operand_count; ++k) {
      recipe.partial |= uint64_t{task.operands[k].partial} << k;
      recipe.weights[k] = task.operands[k].weight;
      pointers[k + 2] = task.operands[k].data;
    }
    static constexpr auto table = reductions(NumericTypes{});
    add(table[numeric_index(type)][static_cast<size_t>(op)], recipe, pointers, task.count);
  }

  void blend(DType type, void* result, double a, const void* x, double b, const void* y,
             size_t count) override {
    static constexpr auto table = blends(NumericTypes{});
    const void* pointers[] = {result, x, y};
    add(table[numeric_index(type)], {3, false, 0, 0, {a, b}}, pointers, count);
  }

  void dot(DType type, double* result, const void* x, const void* y, size_t count) override {
    static constexpr auto table = dots(FloatingTypes{});
    const Kernel& kernel = table[floating_index(type)];
    if (count == 0) return clear(result, sizeof *result);
    const void* pointers[] = {result, x, y};
    add(kernel, {3}, pointers, count);
  }

  void cast(DType to, void* result, DType from, const void* x, size_t count) override {
    static constexpr auto table = casts(FloatingTypes{});
    const void* pointers[] = {result, x};
    add(table[floating_index(to)][floating_index(from)], {2}, pointers, count);
  }

  void copy(void* result, const void* x, size_t bytes) override {
    if (result != x) move(result, x, bytes);
  }

  void clear(void* result, size_t bytes) override { move(result, nullptr, bytes); }

  void flush() override {
    if (launch_.tasks > 0) kernel_.start(launcher_, launch_);
    launch_.tasks = 0;
  }

  void finish() override {
    flush();
    launcher_.wait();
  }

 private:
  struct Kernel {
    void (*start)(Launcher&, const Launch&);
    size_t tile;  // elements for each block
  };

  template <class Work>
  static constexpr Kernel kElementwise = {
      [](Launcher& launcher, const Launch& launch) { launcher.template elementwise<Work>(launch); },
      Work::kTile};

  template <class Work>
  static constexpr Kernel kDot = {
      [](Launcher& launcher, const Launch& launch) { launcher.template dot<Work>(launch); },
      Work::kTile};

  template <class... T>
  static constexpr std::array<std::array<Kernel, kReduceOps>, sizeof...(T)> reductions(
      Types<T...>) {
    return {{{kElementwise<ReduceWork<T, Sum<T>>>, kElementwise<ReduceWork<T, Mean<T>>>,
              kElementwise<ReduceWork<T, Min<T>>>, kElementwise<ReduceWork<T, Max<T>>>,
              kElementwise<ReduceWork<T, Prod<T>>>}...}};
  }

  template <class... T>
  static constexpr std::array<Kernel, sizeof...(T)> blends(Types<T...>) {
    return {kElementwise<BlendWork<T>>...};
  }

  template <class... T>
  static constexpr std::array<Kernel, sizeof...(T)> dots(Types<T...>) {
    return {kDot<DotWork<T>>...};
  }

  template <class To, class... From>
  static constexpr std::array<Kernel, sizeof...(From)> casts_to() {
    return {kElementwise<CastWork<To, From>>...};
  }

  template <class... T>
  static constexpr std::array<std::array<Kernel, sizeof...(T)>, sizeof...(T)> casts(Types<T...>) {
    return {casts_to<T, T...>()...};
  }

  // In words where it can, which matters when the two ends are not aligned for wide loads.
  void move(void* result, const void* x, size_t bytes) {
    const void* pointers[] = {result, x};
    const Recipe recipe{x ? 2u : 1u};
    if ((reinterpret_cast<uintptr_t>(result) | reinterpret_cast<uintptr_t>(x) | bytes) % 4 == 0) {
      add(kElementwise<CastWork<uint32_t, uint32_t>>, recipe, pointers, bytes / 4);
    } else {
      add(kElementwise<CastWork<uint8_t, uint8_t>>, recipe, pointers, bytes);
    }
  }

  bool continues(const Kernel& kernel, const Recipe& recipe) const {
    const Recipe& open = launch_.recipe;
    return kernel.start == kernel_.start && recipe.pointers == open.pointers &&
           recipe.finish == open.finish && recipe.partial == open.partial &&
           recipe.total_weight == open.total_weight &&
           std::memcmp(recipe.weights, open.weights, sizeof open.weights) == 0;
  }

  void add(const Kernel& kernel, const Recipe& recipe, const void* const* pointers, size_t count) {
    if (count == 0) return;
    const size_t blocks = (count + kernel.tile - 1) / kernel.tile;
    if (blocks > Launch::kMaxBlocks) throw Error(concat(count, " elements are too many for a GPU"));
    if (!continues(kernel, recipe) || launch_.tasks == Launch::kMaxTasks ||
        (launch_.tasks + 1) * recipe.pointers > Launch::kMaxPointers ||
        launch_.blocks() + blocks > Launch::kMaxBlocks) {
      flush();
      kernel_ = kernel;
      launch_.recipe = recipe;
    }
    const unsigned task = launch_.tasks++;
    launch_.first_blocks[task + 1] = launch_.first_blocks[task] + blocks;
    launch_.counts[task] = count;
    std::transform(pointers, pointers + recipe.pointers, launch_.pointers + task * recipe.pointers,
                   [](const void* pointer) { return const_cast<void*>(pointer); });
  }

  Launcher launcher_;
  Kernel kernel_{};
  Launch launch_;
};

}  // namespace shoal::cuda
