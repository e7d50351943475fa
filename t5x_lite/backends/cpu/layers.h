// Norms and activations.
#pragma once

#include "vectors.h"

// An RMS norm; or with a bias, LayerNorm. With no scale, it only copies.
struct Norm {
  const float *scale, *bias;
  float epsilon;

  NOINLINE void Apply(const float* x, int64_t size, float* y) const {
    if (!scale) return void(std::memcpy(y, x, size * sizeof(float)));
    float mean = bias ? Sum(x, size, 0, [](Reals v) INLINED { return v; }) / size : 0;
    float squares = Sum(x, size, mean, [=](Reals v) INLINED { return (v - mean) * (v - mean); });
    float factor = 1 / __builtin_sqrtf(squares / size + epsilon);
    auto write = [=, scale = scale, bias = bias](int64_t at, int64_t left) INLINED {
      Reals v = (LoadSome(x + at, left) - mean) * factor * LoadSome(scale + at, left);
      StoreSome(y + at, left, bias ? v + LoadSome(bias + at, left) : v);
    };
    int64_t at = 0;
    for (; at + kLanes <= size; at += kLanes) write(at, kLanes);
    if (at < size) write(at, size - at);
  }

 private:
  // Adds up term(x), which is zero for `neutral`. Four sums go side by side to hide the latency.
  template <typename Term>
  static INLINE float Sum(const float* x, int64_t size, float neutral, Term term) {
    Reals sums[4] = {};
    int64_t at = 0;
    for (; at + 4 * kLanes <= size; at += 4 * kLanes) {
      UNROLLED for (int v = 0; v < 4; ++v) sums[v] += term(Load(x + at + v * kLanes));
    }
    Reals sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    for (; at < size; at += kLanes) sum += term(LoadSome(x + at, size - at, Splat(neutral)));
    return Total(sum);
  }
};

// `__init__.py` has the same order.
enum Activation : int32_t { kLinear, kRelu, kGelu, kExactGelu, kSilu, kActivationCount };

// x / (1 + 2^power)
INLINE Reals TimesSigmoid(Reals x, Reals power) {
  return x / (1 + Exp2(power > 120 ? 120 : power));
}

// By Abramowitz and Stegun's 26.2.17, for the normal distribution's tail.
INLINE Reals ExactGelu(Reals x) {
  Reals t = 1 / Polynomial(Abs(x), 0.2316419f, 1.f);
  Reals series =
      Polynomial(t, 1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f);
  Reals tail = Exp2(x * x * (-kLog2E / 2), 0.39894228f) * t * series;
  return Fma(-Abs(x), tail, Max(Reals{}, x));
}

// In place, over whole pairs of vectors.
NOINLINE inline void Activate(Activation activation, float* values, int64_t count) {
  auto map = [&](auto function) INLINED {
    for (int64_t at = 0; at < count; at += 2 * kLanes) {
      Reals first = function(Load(values + at)), second = function(Load(values + at + kLanes));
      Store(values + at, first), Store(values + at + kLanes, second);
    }
  };
  if (activation == kRelu) map([](Reals x) { return x < 0 ? Reals{} : x; });
  if (activation == kSilu) map([](Reals x) { return TimesSigmoid(x, x * -kLog2E); });
  if (activation == kExactGelu) map([](Reals x) { return ExactGelu(x); });
  if (activation == kGelu) {  // (1 + tanh(u)) / 2 is sigmoid(2u).
    map([](Reals x) {
      return TimesSigmoid(x, x * Polynomial(x * x, -0.0713548163f * kLog2E, -1.59576912f * kLog2E));
    });
  }
}
