// Matrix products.

namespace rx {

#if defined(__AVX512F__)
constexpr int W = 16, REGISTERS = 32;
#elif defined(__AVX__)
constexpr int W = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int W = 4, REGISTERS = 32;
#else
constexpr int W = 4, REGISTERS = 16;
#endif
typedef float Vector __attribute__((vector_size(4 * W), aligned(4), may_alias));

template <i64 N> INLINE void copy(float *out, const float *in) {
#pragma GCC unroll 16
  for (i64 i = 0; i < N / W; ++i) ((Vector *)out)[i] = ((const Vector *)in)[i];
  for (i64 i = N / W * W; i < N; ++i) out[i] = in[i];
}

#ifdef __clang__
#define CONTRACTED
#define CONTRACT _Pragma("clang fp contract(fast)")
#else
#define CONTRACTED __attribute__((optimize("fp-contract=fast")))
#define CONTRACT
#endif

// In what follows, `c` is [M][N], `a` is [M][K] and `b` is [K][N]. CM is the stride of `c` along M,
// and so on. The rows of `b` and `c` are contiguous.

// R rows and V vectors of the result, kept in registers.
template <int R, int V, i64 CM, i64 AM, i64 AK, i64 BK>
CONTRACTED static void block(float *c, const float *a, const float *b, i64 depth, bool add) {
  CONTRACT
  Vector sum[R][V];
#pragma GCC unroll 24
  for (int i = 0; i < R * V; ++i) sum[i / V][i % V] = add ? ((Vector *)(c + i / V * CM))[i % V] : Vector{};
  for (i64 k = 0; k < depth; ++k, a += AK, b += BK)
#pragma GCC unroll 24
    for (int i = 0; i < R * V; ++i) sum[i / V][i % V] += a[i / V * AM] * ((const Vector *)b)[i % V];
#pragma GCC unroll 24
  for (int i = 0; i < R * V; ++i) ((Vector *)(c + i / V * CM))[i % V] = sum[i / V][i % V];
}

constexpr i64 PANEL = 64, DEPTH = 96;  // A panel of b this size stays in the first-level cache.

template <int R, i64 N, i64 CM, i64 AM, i64 AK, i64 BK>
INLINE void strip(float *c, const float *a, const float *b, i64 depth, bool add) {
  constexpr int V = 4 * R + 6 <= REGISTERS && N % (4 * W) == 0 ? 4 : N % (2 * W) == 0 ? 2 : 1;
  for (i64 j = 0; j < N; j += V * W) block<R, V, CM, AM, AK, BK>(c + j, a, b + j, depth, add);
}

// Rows this far apart share a few sets of the cache, and evict each other.
constexpr bool crowded(i64 stride) { return stride > PANEL && stride % 32 == 0; }

template <i64 M, i64 N, i64 CM, i64 AM, i64 AK, i64 BK>
INLINE void panel(float *c, const float *a, const float *b, i64 depth, bool add) {
  if constexpr (crowded(BK) && M > 6) {
    alignas(64) float near[DEPTH * N];
    for (i64 k = 0; k < depth; ++k) copy<N>(near + k * N, b + k * BK);
    panel<M, N, CM, AM, AK, N>(c, a, near, depth, add);
  } else {
    // A strip of one or two rows has too few sums under way, so it takes two from the one before.
    constexpr i64 FOURS = M < 7 || M % 6 == 0 || M % 6 > 2 ? 0 : 1, LAST = (M - 4 * FOURS) % 6;
    i64 i = 0;
    for (; i < M - 4 * FOURS - LAST; i += 6) strip<6, N, CM, AM, AK, BK>(c + i * CM, a + i * AM, b, depth, add);
    if constexpr (FOURS) strip<4, N, CM, AM, AK, BK>(c + i * CM, a + i * AM, b, depth, add), i += 4;
    if constexpr (LAST) strip<LAST, N, CM, AM, AK, BK>(c + i * CM, a + i * AM, b, depth, add);
  }
}

template <i64 M, i64 N, i64 CM, i64 AM, i64 AK, i64 BK>
static void panels(float *c, const float *a, const float *b, i64 depth, bool add) {
  if constexpr (crowded(AK) && AM == 1) {
    constexpr i64 PITCH = ((M + 15) / 16 | 1) * 16;
    alignas(64) float near[DEPTH * PITCH];
    for (i64 k = 0; k < depth; ++k) copy<M>(near + k * PITCH, a + k * AK);
    panels<M, N, CM, 1, PITCH, BK>(c, near, b, depth, add);
  } else {
    i64 j = 0;
    for (; j + PANEL <= N; j += PANEL) panel<M, PANEL, CM, AM, AK, BK>(c + j, a, b + j, depth, add);
    if constexpr (N % PANEL) panel<M, N % PANEL, CM, AM, AK, BK>(c + j, a, b + j, depth, add);
  }
}

// c = a b, where N is a multiple of 16.
template <i64 M, i64 N, i64 K, i64 CM, i64 AM, i64 AK, i64 BK>
static void gemm(float *c, const float *a, const float *b) {
  constexpr i64 BAND = 192;  // So many rows of a and c stay in the second-level cache.
  if constexpr (M > BAND) {
    i64 i = 0;
    for (; i + BAND <= M; i += BAND) gemm<BAND, N, K, CM, AM, AK, BK>(c + i * CM, a + i * AM, b);
    if constexpr (M % BAND) gemm<M % BAND, N, K, CM, AM, AK, BK>(c + i * CM, a + i * AM, b);
  } else {
    constexpr i64 PASSES = (K + DEPTH - 1) / DEPTH, EACH = (K + PASSES - 1) / PASSES;
    for (i64 k = 0; k < K; k += EACH)
      panels<M, N, CM, AM, AK, BK>(c, a + k * AK, b + k * BK, K - k < EACH ? K - k : EACH, k);
  }
}

// The sums of neighbouring lanes: those of x, and then those of y.
template <int... LANES> INLINE Vector fold(Vector x, Vector y) {
  if constexpr (sizeof...(LANES) < W) {
    return fold<LANES..., sizeof...(LANES)>(x, y);
  } else {
#ifdef __clang__
    return __builtin_shufflevector(x, y, 2 * LANES...) + __builtin_shufflevector(x, y, 2 * LANES + 1 ...);
#else
    typedef i32 Lanes __attribute__((vector_size(4 * W)));
    return __builtin_shuffle(x, y, Lanes{2 * LANES...}) + __builtin_shuffle(x, y, Lanes{2 * LANES + 1 ...});
#endif
  }
}

// The dot products of b with R rows of a, where R is a power of two. Each is spread over W / R lanes.
template <int R, i64 K, i64 AM> CONTRACTED static Vector some_dots(const float *a, const float *b) {
  CONTRACT
  Vector sum[R] = {};
  for (i64 k = 0; k + W <= K; k += W)
#pragma GCC unroll 16
    for (int i = 0; i < R; ++i) sum[i] += *(const Vector *)(a + i * AM + k) * *(const Vector *)(b + k);
#pragma GCC unroll 4
  for (int count = R / 2; count; count /= 2)
#pragma GCC unroll 8
    for (int i = 0; i < count; ++i) sum[i] = fold<>(sum[2 * i], sum[2 * i + 1]);
  return sum[0];
}

template <int R, i64 N, i64 K, i64 CM, i64 CN, i64 AM, i64 BN>
INLINE void dot_rows(float *c, const float *a, const float *b) {
  for (i64 j = 0; j < N; ++j, b += BN) {
    Vector sums = some_dots<R, K, AM>(a, b);
    for (int lanes = W / R; lanes > 1; lanes /= 2) sums = fold<>(sums, sums);
    for (int i = 0; i < R; ++i) {
      float sum = sums[i];
      for (i64 k = K / W * W; k < K; ++k) sum = mad(a[i * AM + k], b[k], sum);
      c[i * CM + j * CN] = sum;
    }
  }
}

// c = a b for a result too narrow to fill a vector. Here a and b are contiguous along K.
template <i64 M, i64 N, i64 K, i64 CM, i64 AM, i64 BN, i64 CN = 1>
static void dots(float *c, const float *a, const float *b) {
  if constexpr (N > M) {
    dots<N, M, K, CN, BN, AM, CM>(c, b, a);
  } else {
    constexpr int R = W < 8 ? W : 8;
    i64 i = 0;
    for (; i + R <= M; i += R) dot_rows<R, N, K, CM, CN, AM, BN>(c + i * CM, a + i * AM, b);
    if constexpr (M % R)
      for (; i < M; ++i) dot_rows<1, N, K, CM, CN, AM, BN>(c + i * CM, a + i * AM, b);
  }
}

typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));

// out[k][j] = b[j][k] for a square of 16, which is whole cache lines on both sides.
template <i64 WIDTH, i64 BN> INLINE void transpose(float *out, const float *b) {
  Quad square[16][4];
  for (int j = 0; j < 4; ++j)
    for (int k = 0; k < 4; ++k) {
      auto row = [&](int i) { return ((const Quad *)(b + (4 * j + i) * BN))[k]; };
      Quad p = row(0), q = row(1), r = row(2), s = row(3);
      Quad t = {p[0], q[0], p[1], q[1]}, u = {r[0], s[0], r[1], s[1]};
      Quad v = {p[2], q[2], p[3], q[3]}, w = {r[2], s[2], r[3], s[3]};
      square[4 * k][j] = Quad{t[0], t[1], u[0], u[1]}, square[4 * k + 1][j] = Quad{t[2], t[3], u[2], u[3]};
      square[4 * k + 2][j] = Quad{v[0], v[1], w[0], w[1]}, square[4 * k + 3][j] = Quad{v[2], v[3], w[2], w[3]};
    }
  for (int k = 0; k < 16; ++k) __builtin_memcpy(out + k * WIDTH, square[k], 64);
}

// Rows of out are PITCH apart, and are filled with zeros from N to WIDTH.
template <i64 K, i64 N, i64 WIDTH, i64 PITCH, i64 BK, i64 BN> INLINE void pack(float *out, const float *b) {
  constexpr i64 ROWS = BK == 1 ? K / 16 * 16 : 0, COLUMNS = N / 16 * 16;
  for (i64 j = 0; j < COLUMNS; j += 16)
    for (i64 k = 0; k < ROWS; k += 16) transpose<PITCH, BN>(out + k * PITCH + j, b + k + j * BN);
  for (i64 k = 0; k < K; ++k) {
    for (i64 j = k < ROWS ? COLUMNS : 0; j < N; ++j) out[k * PITCH + j] = b[k * BK + j * BN];
    for (i64 j = N; j < WIDTH; ++j) out[k * PITCH + j] = 0;
  }
}

}  // namespace rx
