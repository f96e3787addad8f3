// The jobs that one workgroup takes, one after another, so that each can load the next one's data.
//
// Jobs are numbered as in common/schedule.h, longest first, and dealt in rounds. Odd rounds run
// backwards, so whoever had the longest of one round has the shortest of the next.
//
// Planning a job takes some 400 instructions. So the waves share that out at the start, and leave
// the plans in LDS. Lane w makes the plan of wave w.
#pragma once

#include "common/params.h"
#include "gfx950/geometry.h"

namespace wavepair {

// A value that all lanes share, kept as one word in each lane of a vector register. Only the words
// that are used are read, so it costs no scalar register in between.
template <class T>
class InLanes {
 public:
  static constexpr u32 kWords = sizeof(T) / 4;
  static_assert(kWords <= kLanes);
  struct alignas(8) Words {
    u32 words[kWords];
  };

  DEVICE explicit InLanes(u32 word) : word_(word) {}

  DEVICE T operator*() {
    pin(word_);
    Words all;
    UNROLL for (u32 i = 0; i < kWords; ++i) all.words[i] = of_lane(i, word_);
    return bits_as<T>(all);
  }

 private:
  u32 word_;
};

// A Plan's first word is 0 if its tile is spare.
template <class Plan>
class Queue {
 public:
  static constexpr u32 kMostRounds = 16;
  static constexpr u32 kLdsBytes = kMostRounds * kWaves * sizeof(Plan);

  // Every wave of the workgroup makes one.
  DEVICE Queue(const Params& args, u32 wave) : wave_(wave) {
    const u32 lane = lane_id();
#pragma nounroll
    for (u32 round = wave; round < args.rounds; round += kWaves) {
      const Params& fresh = reread_argument<Params>();
      const u32 number = round * fresh.workgroups + (round % 2 ? mirrored(fresh) : workgroup_id());
      Words plan = {};
      if (number < fresh.jobs) {
        plan = bits_as<Words>(Plan::of(fresh, job_of(fresh.schedule, number), lane % kWaves));
      }
      if (lane < kWaves) plan_for(round, lane) = plan;
    }
    barrier();
    waiting_ = lanes_where(lane < args.rounds && plan_for(lane, wave).words[0]);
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
    __attribute__((shared)) static Words lds[kMostRounds][kWaves];
    return lds[round][wave];
  }

  // It stays on its XCD. A grid with more than one round is a multiple of the XCDs.
  DEVICE static u32 mirrored(const Params& args) {
    const FastDivmod& xcds = args.schedule.xcds;
    return args.workgroups - xcds.value - workgroup_id() + 2 * xcds.remainder(workgroup_id());
  }

  u32 wave_;
  u32 waiting_;  // a bit for each round
};

}  // namespace wavepair
