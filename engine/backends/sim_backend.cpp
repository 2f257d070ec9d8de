#include "engine/backends/sim_backend.h"

#include <fmt/format.h>

#include <algorithm>
#include <boost/context/fiber.hpp>
#include <boost/context/protected_fixedsize_stack.hpp>
#include <deque>
#include <random>
#include <utility>

#include "engine/backends/host_memory.h"
#include "engine/backends/race_detector.h"
#include "engine/backends/sim_collectives.h"
#include "engine/backends/sim_timeline.h"
#include "engine/kernels/cpu_kernels.h"

namespace lockstep::engine {
namespace {

namespace context = boost::context;

// Rank 0's fiber also runs the oracles. Pages that are never touched cost nothing.
constexpr size_t kRootStackBytes = size_t{8} << 20;
constexpr size_t kStackBytes = size_t{1} << 18;

std::string to_string(const RaceDetector::Use& use) {
  return fmt::format("{} (operation {} of the {} stream) {} it", use.operation, use.number,
                     kStreamNames.at(use.stream), use.writes ? "writes" : "reads");
}

// Keeps a thread's stacks for its next run, since mapping them costs as much as a small step.
class StackPool {
 public:
  explicit StackPool(size_t bytes) : source_(bytes) {}
  StackPool(const StackPool&) = delete;
  StackPool& operator=(const StackPool&) = delete;
  ~StackPool() {
    for (context::stack_context& stack : idle_) source_.deallocate(stack);
  }

  struct Allocator {
    StackPool& pool;

    context::stack_context allocate() {
      if (pool.idle_.empty()) return pool.source_.allocate();
      const context::stack_context stack = pool.idle_.back();
      pool.idle_.pop_back();
      return stack;
    }
    void deallocate(const context::stack_context& stack) { pool.idle_.push_back(stack); }
  };

 private:
  context::protected_fixedsize_stack source_;
  std::vector<context::stack_context> idle_;
};

// What ranks share on the host.
struct Meeting {
  int ranks;
  int64_t arrivals = 0;  // At all barriers so far.
  std::vector<std::vector<Parcel>> parcels;
};

class SimRank final : public Device, public Communicator {
 public:
  SimRank(int rank, Meeting& meeting, const RankMain& rank_main) : rank_(rank), meeting_(meeting) {
    thread_local StackPool root_stacks(kRootStackBytes);
    thread_local StackPool stacks(kStackBytes);
    StackPool::Allocator stack{rank == 0 ? root_stacks : stacks};
    fiber_ = context::fiber(std::allocator_arg, stack, [this, &rank_main](context::fiber&& caller) {
      caller_ = std::move(caller);
      try {
        rank_main(*this, *this);
      } catch (const std::exception&) {  // Not `...`: an abandoned fiber unwinds by an exception of Boost's.
        error_ = std::current_exception();
      }
      return std::move(caller_);
    });
  }

  Span allocate(const char* label, DType dtype, int64_t count, Memory memory) override {
    return memory_.allocate(label, dtype, count, memory);
  }
  int64_t allocated_bytes(Memory memory) const override { return memory_.allocated_bytes(memory); }
  void launch(Stream stream, Kernel kernel) override { enqueue(stream, std::move(kernel)); }
  void launch(Stream stream, Collective collective) override { enqueue(stream, std::move(collective)); }

  Event record(Stream stream) override {
    event_positions_.push_back(queues_[stream].launched());
    timeline_.record(stream);
    return races_.record(stream);
  }

  void wait(Stream stream, Event event) override {
    races_.wait(stream, event);
    timeline_.wait(stream, event);
    queues_[stream].push(event);
  }

  void synchronize(Event event) override {
    races_.synchronize(event);
    block("waits for its device", [&] { return happened(event); });
  }

  void abandon() noexcept override {
    for (Queue& queue : queues_) queue.clear();
  }

  int rank() const override { return rank_; }
  int size() const override { return meeting_.ranks; }

  void collect(std::vector<Parcel> parcels, const std::function<void(int, Parcel)>& receive) override {
    meeting_.parcels[rank_] = std::move(parcels);
    barrier();
    for (int rank = 0; rank_ == 0 && rank < size(); ++rank) {
      for (Parcel& parcel : meeting_.parcels[rank]) receive(rank, std::move(parcel));
    }
    barrier();
  }

  void barrier() override {
    const int64_t everyone = (meeting_.arrivals++ / size() + 1) * size();
    block("waits at a barrier", [&] { return meeting_.arrivals >= everyone; });
  }

  bool finished() const { return !fiber_; }

  // Runs the host code until it blocks or ends, if it can go on.
  bool advance_host() {
    if (finished() || (can_go_on_ && !can_go_on_())) return false;
    fiber_ = std::move(fiber_).resume();
    if (error_) std::rethrow_exception(error_);
    return true;
  }

  bool has_queued(Stream stream) const { return queues_[stream].front() != nullptr; }

  // Runs the stream's next kernel, or passes its next wait, if it can.
  bool advance_stream(Stream stream) {
    Queue& queue = queues_[stream];
    if (queue.front() == nullptr || finished()) return false;
    if (const auto* kernel = std::get_if<Kernel>(queue.front())) {
      cpu::run(*kernel);
    } else if (const auto* event = std::get_if<Event>(queue.front()); event == nullptr || !happened(*event)) {
      return false;
    }
    queue.pop();
    return true;
  }

  const Collective* next_collective() const {
    return finished() ? nullptr : std::get_if<Collective>(queues_[collective_stream_].front());
  }

  void pop_collective() {
    queues_[collective_stream_].pop();
    timeline_.finish_collective();
  }

  const Timeline& timeline() const { return timeline_; }
  const std::optional<std::array<Timeline::Culprit, 2>>& race() const { return race_; }

  std::string position() const {
    if (finished()) return "has finished";
    const Collective* collective = next_collective();
    if (collective == nullptr) return waiting_for_;
    const Team team = team_of(*collective, size());
    return "is in " + describe(*collective) +
           (team.size == size()
                ? ""
                : fmt::format(" among {} ranks from {}, {} apart", team.size, team.first, team.stride));
  }

 private:
  using Item = std::variant<Kernel, Collective, Event>;

  // Items are so large that a deque would allocate for each. Every step drains the queue, which then reuses
  // its memory.
  class Queue {
   public:
    int64_t finished() const { return finished_; }
    int64_t launched() const { return finished_ + std::ssize(items_) - next_; }
    const Item* front() const { return next_ < std::ssize(items_) ? &items_[next_] : nullptr; }

    template <typename Work>
    void push(Work&& work) {
      items_.emplace_back(std::forward<Work>(work));
    }

    void pop() {
      items_[next_++] = Event();  // Frees the host tensor of an upload or download.
      ++finished_;
      if (front() == nullptr) clear();
    }

    void clear() {
      items_.clear();
      next_ = 0;
    }

   private:
    std::vector<Item> items_;
    int64_t next_ = 0;
    int64_t finished_ = 0;
  };

  template <typename Operation>
  void enqueue(Stream stream, Operation operation) {
    timeline_.launch(stream, operation);
    if (const auto race = races_.launch(stream, operation)) {
      const auto culprit = [&](const RaceDetector::Use& use) {
        return Timeline::Culprit{
            use.stream, use.number, use.operation,
            fmt::format("{} {} [{}, {})", use.writes ? "writes" : "reads", memory_.label(race->span),
                        race->span.offset, race->span.offset + race->span.count)};
      };
      race_ = {culprit(race->earlier), culprit(race->later)};
      throw RunFailure(fmt::format("race on rank {} over \"{}\" [{}, {}): {}, and {} without waiting", rank_,
                                   memory_.label(race->span), race->span.offset,
                                   race->span.offset + race->span.count, to_string(race->earlier),
                                   to_string(race->later)));
    }
    if constexpr (std::is_same_v<Operation, Collective>) {
      LOCKSTEP_CHECK(!std::exchange(has_communicated_, true) || stream == collective_stream_);
      collective_stream_ = stream;
    }
    memory_.bind(operation);
    queues_[stream].push(std::move(operation));
  }

  bool happened(Event event) const {
    return queues_[event.stream].finished() >= event_positions_.at(event.id);
  }

  void block(const char* waiting_for, std::function<bool()> can_go_on) {
    waiting_for_ = waiting_for;
    can_go_on_ = std::move(can_go_on);
    caller_ = std::move(caller_).resume();
  }

  int rank_;
  Meeting& meeting_;
  HostMemory memory_{/*poison=*/true};
  RaceDetector races_;
  Timeline timeline_;
  std::optional<std::array<Timeline::Culprit, 2>> race_;
  std::array<Queue, kStreamCount> queues_;
  std::vector<int64_t> event_positions_;  // How many of its stream's items each event follows.
  bool has_communicated_ = false;
  Stream collective_stream_ = kComputeStream;
  const char* waiting_for_ = "";
  std::function<bool()> can_go_on_;
  std::exception_ptr error_;
  context::fiber caller_;
  context::fiber fiber_;  // Last, so that an abandoned rank unwinds while the rest is alive.
};

class Simulation {
 public:
  Simulation(int ranks, uint64_t seed, const RankMain& rank_main) : meeting_{ranks}, random_(seed) {
    meeting_.parcels.resize(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      ranks_.emplace_back(rank, meeting_, rank_main);
      for (int part = 0; part <= kStreamCount; ++part) {
        // Some streams crawl and others sprint, as they would on loaded hardware.
        actors_.push_back({&ranks_.back(), part, uint64_t{1} << (random_() % 7)});
      }
    }
  }

  void run() {
    while (!std::all_of(ranks_.begin(), ranks_.end(), std::mem_fn(&SimRank::finished))) {
      // Most streams are idle most of the time.
      const auto idle = std::partition(actors_.begin(), actors_.end(), [](const Actor& actor) {
        return actor.part == kStreamCount || actor.rank->has_queued(static_cast<Stream>(actor.part));
      });
      std::shuffle(actors_.begin(), idle, random_);
      bool progress = false;
      for (auto actor = actors_.begin(); actor != idle; ++actor) progress |= advance(*actor);
      for (int rank = 0; rank < meeting_.ranks; ++rank) progress |= advance_collective(rank);
      if (!progress) throw RunFailure(describe_hang());
    }
  }

  // Of a run that has failed.
  Json::Value timelines() const {
    const bool raced = std::any_of(ranks_.begin(), ranks_.end(),
                                   [](const SimRank& rank) { return rank.race().has_value(); });
    Json::Value list = Json::arrayValue;
    for (const SimRank& rank : ranks_) {
      Json::Value& json = list.append(Json::objectValue);
      json["rank"] = rank.rank();
      if (raced) {
        json["culprit"] = rank.race().has_value();
        json["operations"] = rank.race() ? rank.timeline().around(*rank.race()) : rank.timeline().latest();
      } else {
        json["culprit"] = !mismatched_ || mismatched_->has(rank.rank());
        json["position"] = rank.position();
        json["operations"] =
            rank.timeline().collectives(json["culprit"].asBool() && rank.next_collective() != nullptr);
      }
    }
    return list;
  }

 private:
  struct Actor {
    SimRank* rank;
    int part;                // A stream, or kStreamCount for the host.
    uint64_t longest_burst;  // A power of two.
  };

  bool advance(const Actor& actor) {
    SimRank& rank = *actor.rank;
    if (actor.part == kStreamCount) return rank.advance_host();
    const uint64_t burst = 1 + (random_() & (actor.longest_burst - 1));
    uint64_t done = 0;
    while (done < burst && rank.advance_stream(static_cast<Stream>(actor.part))) ++done;
    return done > 0;
  }

  // Runs the collective that `first` leads, if all of its team have come to it.
  bool advance_collective(int first) {
    const int world_size = meeting_.ranks;
    const Collective* own = ranks_[first].next_collective();
    if (own == nullptr) return false;
    const Team team = team_of(*own, world_size);
    LOCKSTEP_CHECK(team.has(first) && team.member(team.size - 1) < world_size);
    if (team.first != first) return false;
    arrived_.clear();
    for (int index = 0; index < team.size; ++index) {
      const Collective* next = ranks_[team.member(index)].next_collective();
      if (next == nullptr || team_of(*next, world_size) != team) return false;
      arrived_.push_back(next);
    }
    ++collective_count_;
    if (const auto mismatch = find_mismatch(team, arrived_)) {
      mismatched_ = team;
      throw RunFailure(fmt::format("collective {} does not match: {}", collective_count_, *mismatch));
    }
    run_together(team, arrived_);
    for (int index = 0; index < team.size; ++index) ranks_[team.member(index)].pop_collective();
    return true;
  }

  std::string describe_hang() const {
    std::string text = fmt::format("hang after {} collectives", collective_count_);
    for (size_t first = 0, last = 0; first < ranks_.size(); first = ++last) {
      const std::string position = ranks_[first].position();
      while (last + 1 < ranks_.size() && ranks_[last + 1].position() == position) ++last;
      text += first == last ? fmt::format("; rank {} {}", first, position)
                            : fmt::format("; each of ranks {} to {} {}", first, last, position);
    }
    return text;
  }

  Meeting meeting_;
  std::minstd_rand random_;
  std::deque<SimRank> ranks_;
  std::vector<Actor> actors_;
  std::vector<const Collective*> arrived_;
  int64_t collective_count_ = 0;
  std::optional<Team> mismatched_;
};

}  // namespace

void run_on_sim(int ranks, uint64_t seed, int threads, const RankMain& rank_main) {
  cpu::set_thread_count(threads);
  Simulation simulation(ranks, seed, rank_main);
  try {
    simulation.run();
  } catch (const RunFailure& failure) {
    throw SimFailure(failure.what(), simulation.timelines());
  }
}

}  // namespace lockstep::engine
