// What the library exports: XLA's custom calls, each of which checks its arrays, and what Python
// calls directly.
#include "attention.h"
#include "call.h"
#include "shortlists.h"

// Calls work(format). bfloat16 comes as uint16: `panels.py` says why.
template <typename Work>
static Problem WithFloatFormat(Type type, Work work) {
  REQUIRE(type == kF32 || type == kU16);
  return type == kF32 ? work(Float32()) : work(Bfloat16());
}

template <typename Work>
static Problem WithFormat(Type type, Work work) {
  return type == kS8 ? work(Int8()) : WithFloatFormat(type, work);
}

template <typename Work>
static Problem WithMatrix(Array words, Array scales, int64_t outputs, int64_t inputs, Work work) {
  REQUIRE(words.rank == 4 && words.size() > 0);
  auto checked = [&](auto format) -> Problem {
    using Format = decltype(format);
    Matrix<Format> matrix{words.Data<Word>(), scales.Data(), words.dims[2], outputs, inputs};
    int64_t panels = matrix.panels(), parts = matrix.parts;
    REQUIRE(
        words.Is(words.dtype, {kPlanes, panels, parts, matrix.depth() / kPlanes * kPanelWidth}));
    REQUIRE(scales.Holds(kF32, words.dtype == kS8 ? panels * parts * kPanelWidth : 0));
    return work(matrix);
  };
  return WithFormat(words.dtype, checked);
}

// Reads three arguments, from `first` on.
static Problem ReadNorm(Call call, int64_t first, int64_t size, Norm& norm) {
  Array scale = call.Argument(first), bias = call.Argument(first + 1);
  Array epsilon = call.Argument(first + 2);
  REQUIRE(scale.MayHold(kF32, size) && bias.MayHold(kF32, size) && epsilon.Holds(kF32, 1));
  norm = {scale.Data(), bias.Data(), *epsilon.Data()};
  return nullptr;
}

EXPORTED int panel_width() { return kPanelWidth; }
EXPORTED int weight_offset() { return kWeightOffset; }
EXPORTED void set_interface(int minor_version) { interface_version = minor_version; }
EXPORTED int threads() { return pool.size(); }
EXPORTED void set_threads(int count) { pool.Resize(count); }

EXPORTED void pack(int item_bytes, Word* words, float* scales, int parts, int outputs, int inputs,
                   int part, const float* from, const float* factors) {
  FlushDenormals flush;
  auto run = [&]<typename Format>(Format, float* scales) {
    Matrix<Format>{words, scales, parts, outputs, inputs}.Pack(part, from, factors);
  };
  if (item_bytes == 4) run(Float32(), nullptr);
  if (item_bytes == 2) run(Bfloat16(), nullptr);
  if (item_bytes == 1) run(Int8(), scales);
}

HANDLER(embed) {
  REQUIRE(call.Has(4, 1));
  Array ids = call.Argument(0), vocab = call.Argument(3), out = call.Result();
  REQUIRE(ids.dtype == kS32 && vocab.Holds(kS32, 1) &&
          out.HoldsRows(kF32, ids.size(), out.width()));
  int64_t outputs = *vocab.Data<int32_t>();
  auto run = [&](auto matrix) -> Problem {
    REQUIRE(matrix.parts == 1);
    matrix.Embed(ids.Data<int32_t>(), ids.size(), out.Data());
    return nullptr;
  };
  return WithMatrix(call.Argument(1), call.Argument(2), outputs, out.width(), run);
}

HANDLER(normalise) {
  REQUIRE(call.Has(4, 1));
  Array x = call.Argument(0), y = call.Result();
  int64_t size = x.width();
  REQUIRE(x.dtype == kF32 && y.HoldsRows(kF32, x.rows(), size));
  Norm norm;
  if (Problem problem = ReadNorm(call, 1, size, norm)) return problem;
  pool.Run(x.rows(), size / 2,
           [&](int64_t row) { norm.Apply(x.Data() + row * size, size, y.Data() + row * size); });
  return nullptr;
}

HANDLER(project) {
  constexpr int64_t kMaxResults = 16;
  int64_t count = call.frame.results.count;
  REQUIRE(call.Has(10, count) && count >= 1 && count <= kMaxResults);
  Array x = call.Argument(0), bias = call.Argument(3), active = call.Argument(4);
  Array activations = call.Argument(5), residual = call.Argument(6);
  int64_t rows = x.rows(), outputs = call.Result().width();
  REQUIRE(x.dtype == kF32 && active.MayHold(kBool, rows) && residual.MayHold(kF32, rows * outputs));
  Norm norm;
  if (Problem problem = ReadNorm(call, 7, x.width(), norm)) return problem;
  float* results[kMaxResults];
  for (int64_t index = 0; index < count; ++index) {
    REQUIRE(call.Result(index).HoldsRows(kF32, rows, outputs));
    results[index] = call.Result(index).Data();
    PreferHugePages(results[index], rows * outputs * sizeof(float));
  }
  auto run = [&]<typename Format>(Matrix<Format> matrix) -> Problem {
    REQUIRE(bias.MayHold(kF32, matrix.parts * outputs));
    REQUIRE(activations.MayHold(kS32, matrix.parts));
    const Activation* codes = activations.Data<Activation>();
    REQUIRE(count == (codes ? 1 : matrix.parts));
    for (int64_t part = 0; codes && part < matrix.parts; ++part) {
      REQUIRE(codes[part] >= 0 && codes[part] < kActivationCount);
    }
    Projection<Format>{matrix, x.Data(),        rows,   active.Data<bool>(), norm, bias.Data(),
                       codes,  residual.Data(), results}
        .Run();
    return nullptr;
  };
  return WithMatrix(call.Argument(1), call.Argument(2), outputs, x.width(), run);
}

// With offsets, the third argument is the old cache, whose memory is the result's.
HANDLER(write_entries) {
  bool in_place = call.Has(3, 1);
  REQUIRE(in_place || call.Has(1, 1));
  Array fresh = call.Argument(0), cache = call.Result();
  REQUIRE(fresh.dtype == kF32 && fresh.rank == 4 && cache.rank == 4);
  const int64_t* dims = fresh.dims;
  HeadsShape shape{dims[0], dims[1], dims[2], dims[3], in_place ? cache.dims[2] : dims[1]};
  REQUIRE(!in_place ||
          (call.Argument(1).Is(kS32, {shape.batch}) && call.Argument(2).data == cache.data));
  return WithFormat(cache.dtype, [&]<typename Format>(Format) -> Problem {
    int64_t width = EntryItems<Format>(shape.dim);
    REQUIRE(cache.Is(cache.dtype, {shape.batch, shape.heads, shape.entries, width}));
    auto* items = cache.Data<typename Format::Item>();
    if (!in_place) PreferHugePages(items, cache.size() * sizeof *items);
    WriteEntries<Format>(shape, fresh.Data(), in_place ? call.Argument(1).Data<int32_t>() : nullptr,
                         items);
    return nullptr;
  });
}

HANDLER(attend) {
  REQUIRE(call.Has(5, 1));
  Array queries = call.Argument(0), keys = call.Argument(1), values = call.Argument(2);
  Array bias = call.Argument(3), scale = call.Argument(4), out = call.Result();
  REQUIRE(queries.dtype == kF32 && queries.rank == 4 && bias.dtype == kF32 && bias.rank == 4);
  HeadsShape shape{queries.dims[0], queries.dims[1], queries.dims[2], queries.dims[3],
                   bias.dims[3]};
  bool rounded = keys.dtype == kS8;
  int64_t key_items = rounded ? EntryItems<Int8>(shape.dim) : shape.dim;
  REQUIRE(keys.Is(keys.dtype, {shape.batch, shape.heads, shape.entries, key_items}));
  REQUIRE(
      values.Is(rounded ? kU16 : keys.dtype, {shape.batch, shape.heads, shape.entries, shape.dim}));
  REQUIRE(out.Is(kF32, {shape.batch, shape.tokens, shape.heads, shape.dim}));
  REQUIRE(scale.Holds(kF32, 1) && shape.dim > 0);
  PreferHugePages(out.data, out.size() * sizeof(float));
  int64_t full[] = {shape.batch, shape.heads, shape.tokens};
  for (int axis : {0, 1, 2}) REQUIRE(bias.dims[axis] == 1 || bias.dims[axis] == full[axis]);
  return WithFormat(keys.dtype, [&]<typename KeyFormat>(KeyFormat) -> Problem {
    using Format = std::conditional_t<kIsInt8<KeyFormat>, Bfloat16, KeyFormat>;
    Attend<KeyFormat, Format>(shape, queries.Data(), keys.Data<typename KeyFormat::Item>(),
                              values.Data<typename Format::Item>(), bias.Data(), bias.dims,
                              *scale.Data(), out.Data());
    return nullptr;
  });
}

HANDLER(empty_entries) {
  REQUIRE(call.Has(0, 1));
  Array out = call.Result();
  REQUIRE(out.rank == 4 && (out.dtype == kF32 || out.dtype == kU16 || out.dtype == kS8));
  int64_t size = out.dims[2] * out.dims[3] * (out.dtype == kF32 ? 4 : out.dtype == kU16 ? 2 : 1);
  int64_t bytes = out.dims[0] * out.dims[1] * size;
  // Most of a large cache is room for the longest row. It takes no memory until it is written.
  bool is_large = out.size() >= (out.dtype == kF32 ? 4 << 20 : 8 << 20);
  if (is_large && ZeroLazily(out.Data<char>(), bytes)) return nullptr;
  PreferHugePages(out.data, bytes);
  pool.Run(out.dims[0] * out.dims[1], size / 16,
           [&](int64_t head) { std::fill_n(out.Data<char>() + head * size, size, 0); });
  return nullptr;
}

HANDLER(summarise) {
  REQUIRE(call.Has(1, 2));
  Array logits = call.Argument(0), normalisers = call.Result(0), maxima = call.Result(1);
  int64_t rows = logits.rows(), size = logits.width(), blocks = Parts(size, kLogitsBlock);
  REQUIRE(logits.dtype == kF32 && normalisers.Holds(kF32, rows));
  REQUIRE(maxima.HoldsRows(kF32, rows, blocks));
  pool.Run(rows, size / 2, [&](int64_t row) {
    normalisers.Data()[row] =
        Summarise(logits.Data() + row * size, size, maxima.Data() + row * blocks);
  });
  return nullptr;
}

// Reads the bans from argument `first` and the next. The first two results take the picks.
static Problem ReadPicks(Call call, int64_t first, int64_t rows, int64_t size, Picks& picks) {
  Array banned = call.Argument(first), ends = call.Argument(first + 1);
  Array values = call.Result(0), ids = call.Result(1);
  int64_t count = ids.width(), bans = banned.width();
  REQUIRE(banned.HoldsRows(kS32, rows, bans) && ends.Holds(kS32, rows));
  REQUIRE(values.HoldsRows(kF32, rows, count) && ids.HoldsRows(kS32, rows, count));
  picks = {banned.Data<int32_t>(), ends.Data<int32_t>(), bans, size, count,
           values.Data(),          ids.Data<int32_t>()};
  return nullptr;
}

HANDLER(top_k) {
  REQUIRE(call.Has(4, 2));
  Array scores = call.Argument(0), maxima = call.Argument(1);
  int64_t rows = scores.rows(), size = scores.width();
  REQUIRE(scores.dtype == kF32 && maxima.HoldsRows(kF32, rows, Parts(size, kLogitsBlock)));
  Picks picks;
  if (Problem problem = ReadPicks(call, 2, rows, size, picks)) return problem;
  REQUIRE(picks.count > 0);
  pool.Run(rows, picks.count * kLogitsBlock, [&](int64_t row) {
    TopK{scores.Data() + row * size, maxima.Data() + row * maxima.width(), picks.Of(row)}.Run();
  });
  return nullptr;
}

HANDLER(shortlist) {
  REQUIRE(call.Has(10, 4));
  Array x = call.Argument(0), bias = call.Argument(3), active = call.Argument(4);
  Array vocab = call.Argument(5), watched_rows = call.Argument(8), watched_ids = call.Argument(9);
  Array normalisers = call.Result(2), watched = call.Result(3);
  REQUIRE(x.dtype == kF32 && active.MayHold(kBool, x.rows()) && vocab.Holds(kS32, 1));
  int64_t rows = x.rows(), size = *vocab.Data<int32_t>(), count = watched.size();
  REQUIRE(bias.MayHold(kF32, size) && normalisers.Holds(kF32, rows) && watched.dtype == kF32);
  REQUIRE(watched_rows.Holds(kS32, count) && watched_ids.Holds(kS32, count));
  Picks picks;
  if (Problem problem = ReadPicks(call, 6, rows, size, picks)) return problem;
  Watched wanted{watched_rows.Data<int32_t>(), watched_ids.Data<int32_t>(), count, watched.Data()};
  auto run = [&]<typename Format>(Matrix<Format> matrix) -> Problem {
    REQUIRE(matrix.parts == 1);
    Projection<Format> product{matrix,      x.Data(), rows,    active.Data<bool>(), Norm{},
                               bias.Data(), nullptr,  nullptr, nullptr};
    Shortlist<Format>(product, picks, wanted, normalisers.Data()).Run();
    return nullptr;
  };
  return WithMatrix(call.Argument(1), call.Argument(2), size, x.width(), run);
}
