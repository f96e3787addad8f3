// The 8-bit formats; mx_formats.h has the narrower ones. Each chooses a descale from a largest
// magnitude (value = code * descale), and encodes 4 n values into n words.
#pragma once

#include "common/params.h"
#include "isa/chip.h"
#include "quant/e8m0.h"

namespace wavepair {

template <class Values>
using CodesOf = Vector<u32, sizeof(Values) / 16>;

// The chip's own e4m3. Descales are powers of two whose exponent is a multiple of kStep, and take
// amax into the top kStep octaves that the format fills. NaN has a code, and moves no descale.
template <int kStep = 1>
struct Fp8Format {
  static constexpr Format kFormat = Format::kFp8;

  DEVICE static float max_of(float a, float b) { return fmax(a, b); }

  // At least 2^-118, so that a block of zeros has one too.
  DEVICE static float descale_for(float amax) {
    const u32 scale = max(bit_cast<u32>(amax) >> 23, 16u) - kFp8TopExponent;
    return from_e8m0((scale + kStep - 1) / kStep * kStep);
  }

  template <class Values>
  DEVICE static CodesOf<Values> encode(const Values& x, float descale) {
    constexpr int kWords = sizeof(Values) / 16;
    CodesOf<Values> codes;
    UNROLL for (int i = 0; i < kWords; ++i) {
      const float first = x[4 * i];  // its register is free to take the codes
      codes[i] = pack_scaled_fp8<false>(first, x[4 * i + 1], descale, bit_cast<u32>(first));
    }
    UNROLL for (int i = 0; i < kWords; ++i) {
      codes[i] = pack_scaled_fp8<true>(x[4 * i + 2], x[4 * i + 3], descale, codes[i]);
    }
    return codes;
  }
};

// Codes from -127 to 127. Descales are bf16 values. NaN and Inf have no code, so they make the
// descale NaN, which spoils all that shares it.
struct Int8Format {
  static constexpr Format kFormat = Format::kInt8;

  DEVICE static float max_of(float a, float b) { return maximum_magnitude(a, b); }

  DEVICE static float descale_for(float amax) {
    const u32 rounded_up = (bit_cast<u32>(fmax(amax / 127, 0x1p-118f)) + 0xffff) & 0xffff0000;
    return fma(amax, 0, bit_cast<float>(rounded_up));
  }

  // Adding 1.5 * 2^23 rounds to the nearest integer, and leaves its two's complement in the low
  // byte.
  template <class Values>
  DEVICE static CodesOf<Values> encode(const Values& x, float descale) {
    const float scale = reciprocal(descale);
    const auto pair = [&](int i) {
      return low_halves(bit_cast<u32>(fma(x[i], scale, 0x1.8p23f)),
                        bit_cast<u32>(fma(x[i + 1], scale, 0x1.8p23f)));
    };
    CodesOf<Values> codes;
    UNROLL for (u32 i = 0; i < sizeof(Values) / 16; ++i) {
      codes[i] = even_bytes(pair(4 * i), pair(4 * i + 2));
    }
    return codes;
  }

  // An integer accumulator that starts at the bits of this float needs no convert: read as a float,
  // it holds kOrigin + sum * kUnit. 1 / (2 pi) is an inline constant, so it takes no register, and
  // its mantissa 0x22f983 leaves room on both sides for a sum of 128 products of 127 * 127.
  static constexpr float kOrigin = 0.15915494f, kUnit = 0x1p-26f;
  static constexpr int kMostChannels = 128;
};

}  // namespace wavepair
