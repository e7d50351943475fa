// Norms and activations.
#pragma once

#include "vectors.h"

// An RMS norm; or with a bias, LayerNorm. With no scale, it only copies.
struct Norm {
  const float *scale, *bias;
  float epsilon;

  NOINLINE void Apply(const float* x, int64_t size, float* y) const {
    if (!scale) return void(std::memcpy(y, x, size * sizeof(float)));
    Reals sums = {}, squares = {};
    for (int64_t at = 0; bias && at < size; at += kLanes) sums += LoadSome(x + at, size - at);
    Reals mean = Splat(Total(sums) / size);
    for (int64_t at = 0; at < size; at += kLanes) {
      Reals centred = LoadSome(x + at, size - at, mean) - mean;
      squares = Fma(centred, centred, squares);
    }
    float factor = 1 / __builtin_sqrtf(Total(squares) / size + epsilon);
    for (int64_t at = 0; at < size; at += kLanes) {
      int64_t left = size - at;
      Reals v = (LoadSome(x + at, left) - mean) * factor * LoadSome(scale + at, left);
      StoreSome(y + at, left, bias ? v + LoadSome(bias + at, left) : v);
    }
  }
};

// `__init__.py` has the same order.
enum Activation : int32_t { kLinear, kRelu, kGelu, kExactGelu, kSilu, kActivationCount };

INLINE Reals TimesSigmoid(Reals x, Reals of) { return x / (1 + Exp(-Max(of, Splat(-80)))); }

// By Abramowitz and Stegun's 26.2.17, for the normal distribution's tail.
INLINE Reals ExactGelu(Reals x) {
  Reals t = 1 / Polynomial(Abs(x), 0.2316419f, 1.f);
  Reals series =
      Polynomial(t, 1.330274429f, -1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f);
  Reals tail = Exp(x * x * -0.5f) * (t * 0.39894228f) * series;
  return x * (x < 0 ? tail : 1 - tail);
}

// In place, over whole vectors.
NOINLINE inline void Activate(Activation activation, float* values, int64_t count) {
  auto map = [&](auto function) INLINED {
    for (int64_t at = 0; at < count; at += kLanes) Store(values + at, function(Load(values + at)));
  };
  if (activation == kRelu) map([](Reals x) { return x < 0 ? Reals{} : x; });
  if (activation == kSilu) map([](Reals x) { return TimesSigmoid(x, x); });
  if (activation == kExactGelu) map([](Reals x) { return ExactGelu(x); });
  if (activation == kGelu) {  // (1 + tanh(u)) / 2 is sigmoid(2u).
    map([](Reals x) { return TimesSigmoid(x, x * Polynomial(x * x, 0.0713548163f, 1.59576912f)); });
  }
}
