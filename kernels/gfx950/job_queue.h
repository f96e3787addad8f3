// The jobs that one persistent workgroup takes in turn, so that each can prefetch for the next.
//
// Jobs are numbered as in common/tile_scheduler.h, longest first, and dealt in rounds. Odd rounds
// run backwards, so whoever had the longest job of one round has the shortest of the next.
//
// Planning a job takes some 400 instructions. So at the start the waves share out the rounds, lane
// w plans for wave w, and the plans wait in LDS.
#pragma once

#include "common/tile.h"
#include "isa/wave.h"

namespace wavepair {

// A wave-uniform struct, kept as one word in each lane of a VGPR. Dereferencing reads just the
// words that are then used, so in between it holds no SGPR.
template <class T>
class InLanes {
 public:
  static constexpr u32 kWords = sizeof(T) / 4;
  static_assert(kWords <= kLanes, "the struct must fit in one VGPR");
  struct alignas(8) Words {
    u32 words[kWords];
  };

  DEVICE explicit InLanes(u32 word) : word_(word) {}

  DEVICE T operator*() {
    pin_vgpr(word_);
    Words all;
    UNROLL for (u32 i = 0; i < kWords; ++i) all.words[i] = readlane(word_, i);
    return bit_cast<T>(all);
  }

 private:
  u32 word_;
};

// A Plan's first word is 0 if its tile is empty.
template <class Plan>
class JobQueue {
 public:
  static constexpr u32 kMaxJobs = min<u32>(16, Plan::kLdsBytesLeft / (kWaves * sizeof(Plan)));

  // Every wave of the workgroup makes one.
  DEVICE JobQueue(const Params& params, u32 wave) : wave_(wave) {
    const u32 lane = lane_id();
#pragma nounroll
    for (u32 round = wave; round < params.rounds; round += kWaves) {
      const Params& fresh = reload_kernarg<Params>();
      const u32 number = round * fresh.workgroups + (round % 2 ? mirrored(fresh) : workgroup_id());
      Words plan = {};
      if (number < fresh.jobs) {
        plan = bit_cast<Words>(Plan::of(fresh, number, lane % kWaves));
      }
      if (lane < kWaves) plan_for(round, lane) = plan;
    }
    barrier();
    waiting_ = ballot(lane < params.rounds && plan_for(lane, wave).words[0]);
  }

  DEVICE bool empty() const { return waiting_ == 0; }

  // After the last job, a plan of zeros.
  DEVICE InLanes<Plan> pop() {
    if (empty()) return InLanes<Plan>(0);
    const u32 round = __builtin_ctz(waiting_);
    waiting_ &= waiting_ - 1;
    return InLanes<Plan>(plan_for(round, wave_).words[min(lane_id(), kWords - 1)]);
  }

 private:
  static constexpr u32 kWords = InLanes<Plan>::kWords;
  using Words = typename InLanes<Plan>::Words;

  DEVICE static Words& plan_for(u32 round, u32 wave) {
    __attribute__((shared)) static Words lds[kMaxJobs][kWaves];
    return lds[round][wave];
  }

  // This workgroup's place in a backward round, on the same XCD. A grid with more than one round is
  // a multiple of the XCDs.
  DEVICE static u32 mirrored(const Params& params) {
    const FastDivmod& xcds = params.schedule.xcds;
    return params.workgroups - xcds.value - workgroup_id() + 2 * xcds.remainder(workgroup_id());
  }

  u32 wave_;
  u32 waiting_;  // a bit for each round
};

}  // namespace wavepair
