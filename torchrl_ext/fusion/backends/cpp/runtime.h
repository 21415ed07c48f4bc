// What generated kernels call. It includes no header, so that it compiles in a moment.
// The float functions have no branches, so that loops over them vectorise.
typedef unsigned char u8;
typedef signed char i8;
typedef short i16;
typedef int i32;
typedef unsigned u32;
typedef long long i64;
typedef unsigned long long u64;

#define INLINE static inline __attribute__((always_inline))

namespace rx {

// ---- Arithmetic. Contraction is off, so + - * / round exactly as torch's do. ----

#if defined(__FMA__) || defined(__aarch64__)
INLINE float mad(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
INLINE double mad(double a, double b, double c) { return __builtin_fma(a, b, c); }
#else
template <class T> INLINE T mad(T a, T b, T c) { return a * b + c; }
#endif

template <class To, class From> INLINE To bits(From x) {
  To y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}

INLINE float poly(float, float c) { return c; }
template <class... Rest> INLINE float poly(float x, float c, Rest... rest) {
  return mad(poly(x, rest...), x, c);
}

// NaN wins, as in torch.
template <class T> INLINE T max(T a, T b) { return ((a > b) | (a != a)) ? a : b; }
template <class T> INLINE T min(T a, T b) { return ((a < b) | (a != a)) ? a : b; }
template <class T> INLINE T abs(T x) { return x < 0 ? -x : x; }

#define BUILTIN(name, builtin, T) INLINE T name(T x) { return __builtin_##builtin(x); }
#define BOTH(name, builtin) BUILTIN(name, builtin##f, float) BUILTIN(name, builtin, double)
BOTH(abs, fabs) BOTH(sqrt, sqrt) BOTH(floor, floor) BOTH(ceil, ceil) BOTH(trunc, trunc)
BOTH(round, rint) BOTH(tan, tan) BOTH(asin, asin) BOTH(acos, acos) BOTH(atan, atan) BOTH(erf, erf)
BUILTIN(exp, exp, double) BUILTIN(expm1, expm1, double) BUILTIN(log, log, double)
BUILTIN(log1p, log1p, double) BUILTIN(sin, sin, double) BUILTIN(cos, cos, double)
BUILTIN(tanh, tanh, double) BUILTIN(atanh, atanh, double)

#define BINARY(name) \
  INLINE float name(float x, float y) { return __builtin_##name##f(x, y); } \
  INLINE double name(double x, double y) { return __builtin_##name(x, y); }
BINARY(atan2) BINARY(pow) BINARY(fmod)

template <class T> INLINE T remainder(T a, T b, int &fault) {
  T r;
  if constexpr (T(0.5) != T(0) && sizeof(T) > 1) {
    r = fmod(a, b);
  } else {
    fault |= b == 0;
    r = (b == 0 || (T(-1) < 0 && b == T(-1))) ? 0 : a % b;
  }
  return ((r != 0) & ((r < 0) != (b < 0))) ? r + b : r;
}

template <class T> INLINE T floor_divide(T a, T b, int &fault) {
  fault |= b == 0;
  if (b == 0 || (T(-1) < 0 && b == T(-1))) return -a;
  return a / b - ((a % b != 0) & ((a < 0) != (b < 0)));
}

// ---- Elementary functions of floats, each within 4 ulp. ----

// e^r - 1, where x = n ln 2 + r and |r| <= ln 2 / 2.
INLINE float exp_remainder(float x, i32 &n) {
  const float magic = 12582912.f;  // Adding it rounds to a whole number.
  float shifted = mad(x, 1.44269504f, magic), k = shifted - magic;
  n = bits<i32>(shifted) - bits<i32>(magic);
  float r = mad(k, -1.42860682e-6f, mad(k, -0.693145752f, x));
  return mad(r * r, poly(r, 1 / 2.f, 1 / 6.f, 1 / 24.f, 1 / 120.f, 1 / 720.f, 1 / 5040.f), r);
}

INLINE float power_of_two(i32 n) { return bits<float>((u32)(n + 127) << 23); }

INLINE float exp(float x) {
  i32 n;
  float p = exp_remainder(x < -104.f ? -104.f : x > 89.f ? 89.f : x, n);
  return (p + 1) * power_of_two(n >> 1) * power_of_two(n - (n >> 1));
}

INLINE float expm1(float x) {
  i32 n;
  float p = exp_remainder(x < -20.f ? -20.f : x > 89.f ? 89.f : x, n);
  float a = power_of_two(n >> 1), b = power_of_two(n - (n >> 1));
  return n > 24 ? (p + 1) * a * b : mad(p, a * b, a * b - 1);
}

INLINE float log(float x) {
  bool tiny = x < 1.17549435e-38f;
  i32 i = bits<i32>(tiny ? x * 8388608.f : x) - 0x3f3504f3;  // So that m lies around 1.
  float m = bits<float>((i & 0x7fffff) + 0x3f3504f3), n = (i >> 23) - (tiny ? 23 : 0);
  float s = (m - 1) / (m + 1), z = s * s;
  float y = mad(n, 0.693147181f, mad(s * z, poly(z, 2 / 3.f, 2 / 5.f, 2 / 7.f, 2 / 9.f), 2 * s));
  y = x < __builtin_inff() ? y : x;
  return x > 0 ? y : x == 0 ? -__builtin_inff() : __builtin_nanf("");
}

INLINE float log1p(float x) {
  float u = 1 + x, lost = (x - (u - 1)) / u;
  return log(u) + (abs(lost) < 1 ? lost : 0);
}

INLINE float atanh(float x) {
  float a = abs(x);
  return __builtin_copysignf(0.5f * log1p(2 * a / (1 - a)), x);
}

// A minimax fit of tanh(x) / x as a ratio of quartics in x^2.
INLINE float tanh(float x) {
  float c = x < -8.7f ? -8.7f : x > 8.7f ? 8.7f : x, z = c * c;
  float y = c * poly(z, 1.f, 0.13403215f, 0.00352193859f, 2.10437595e-5f, 1.39620793e-8f) /
            poly(z, 1.f, 0.467365396f, 0.025977225f, 0.000332875673f, 8.02389349e-7f);
  return y < -1 ? -1 : y > 1 ? 1 : y;
}

template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

// sin(x + quarters * pi / 2). Reduced in double, which holds for |x| up to 1e9.
INLINE float turn(float x, i32 quarters) {
  const double magic = 6755399441055744.0;
  double shifted = mad((double)x, 0.6366197723675814, magic), k = shifted - magic;
  i32 n = (i32)bits<i64>(shifted) + quarters;
  float r = mad(k, -6.077100506506192e-11, mad(k, -1.5707963267341256, (double)x)), z = r * r;
  float s = mad(r * z, poly(z, -1 / 6.f, 1 / 120.f, -1 / 5040.f, 1 / 362880.f), r);
  float c = poly(z, 1.f, -1 / 2.f, 1 / 24.f, -1 / 720.f, 1 / 40320.f, -1 / 3628800.f);
  float y = n & 1 ? c : s;
  return n & 2 ? -y : y;
}

INLINE bool too_large(float x) { return (abs(x) > 1e9f) & (abs(x) < __builtin_inff()); }
INLINE float sin(float x, int &fault) { return fault |= too_large(x), turn(x, 0); }
INLINE float cos(float x, int &fault) { return fault |= too_large(x), turn(x, 1); }
INLINE double sin(double x, int &) { return sin(x); }
INLINE double cos(double x, int &) { return cos(x); }

// ---- Matrix products. ----

#if defined(__AVX512F__)
constexpr int W = 16;
#elif defined(__AVX__)
constexpr int W = 8;
#else
constexpr int W = 4;
#endif
typedef float Vector __attribute__((vector_size(4 * W), aligned(4), may_alias));

#ifdef __clang__
#define CONTRACTED
#define CONTRACT _Pragma("clang fp contract(fast)")
#else
#define CONTRACTED __attribute__((optimize("fp-contract=fast")))
#define CONTRACT
#endif

// R rows and V vectors of the result, kept in registers.
template <int R, int V, i64 N, i64 AM, i64 AK, i64 BK>
CONTRACTED static void tile(float *c, const float *a, const float *b, i64 depth, bool add) {
  CONTRACT
  Vector sum[R][V];
#pragma GCC unroll 16
  for (int i = 0; i < R * V; ++i) sum[i / V][i % V] = add ? ((Vector *)(c + i / V * N))[i % V] : Vector{};
  for (i64 k = 0; k < depth; ++k, a += AK, b += BK)
#pragma GCC unroll 16
    for (int i = 0; i < R * V; ++i) sum[i / V][i % V] += a[i / V * AM] * ((const Vector *)b)[i % V];
#pragma GCC unroll 16
  for (int i = 0; i < R * V; ++i) ((Vector *)(c + i / V * N))[i % V] = sum[i / V][i % V];
}

constexpr i64 PANEL = 64, DEPTH = 96;  // A panel of b this size stays in the first-level cache.

// R rows of a panel. Rows of a whose elements lie far apart are first copied together.
template <int R, i64 WIDTH, i64 N, i64 AM, i64 AK, i64 BK>
INLINE void strip(float *c, const float *a, const float *b, i64 depth, bool add) {
  constexpr int V = R <= 2 && WIDTH % (4 * W) == 0 ? 4 : WIDTH % (2 * W) == 0 ? 2 : 1;
  if constexpr (AK > PANEL) {
    float near[DEPTH * R];
    for (i64 k = 0; k < depth; ++k)
      for (i64 i = 0; i < R; ++i) near[k * R + i] = a[k * AK + i * AM];
    strip<R, WIDTH, N, 1, R, BK>(c, near, b, depth, add);
  } else {
    for (i64 j = 0; j < WIDTH; j += V * W) tile<R, V, N, AM, AK, BK>(c + j, a, b + j, depth, add);
  }
}

template <i64 M, i64 WIDTH, i64 N, i64 AM, i64 AK, i64 BK>
INLINE void panel(float *c, const float *a, const float *b, i64 depth, bool add) {
  if constexpr (BK > PANEL && M > 6) {  // Rows that far apart would evict each other.
    alignas(64) float near[DEPTH * WIDTH];
    for (i64 k = 0; k < depth; ++k) __builtin_memcpy(near + k * WIDTH, b + k * BK, 4 * WIDTH);
    panel<M, WIDTH, N, AM, AK, WIDTH>(c, a, near, depth, add);
  } else {
    i64 i = 0;
    for (; i + 6 <= M; i += 6) strip<6, WIDTH, N, AM, AK, BK>(c + i * N, a + i * AM, b, depth, add);
    if constexpr (M % 6) strip<M % 6, WIDTH, N, AM, AK, BK>(c + i * N, a + i * AM, b, depth, add);
  }
}

// c[M][N] = a[M][K] b[K][N], where N is a multiple of 16 and the rows of b and c are contiguous.
template <i64 M, i64 N, i64 K, i64 AM, i64 AK, i64 BK>
static void gemm(float *c, const float *a, const float *b) {
  constexpr i64 BAND = 192;  // So many rows of a and c stay in the second-level cache.
  if constexpr (M > BAND) {
    i64 i = 0;
    for (; i + BAND <= M; i += BAND) gemm<BAND, N, K, AM, AK, BK>(c + i * N, a + i * AM, b);
    if constexpr (M % BAND) gemm<M % BAND, N, K, AM, AK, BK>(c + i * N, a + i * AM, b);
  } else {
    for (i64 k = 0; k < K; k += DEPTH, a += DEPTH * AK, b += DEPTH * BK) {
      i64 depth = K - k < DEPTH ? K - k : DEPTH, j = 0;
      for (; j + PANEL <= N; j += PANEL) panel<M, PANEL, N, AM, AK, BK>(c + j, a, b + j, depth, k);
      if constexpr (N % PANEL) panel<M, N % PANEL, N, AM, AK, BK>(c + j, a, b + j, depth, k);
    }
  }
}

// c[M][N] = a[M][K] b[N][K]', for a result too narrow to fill a vector.
template <i64 M, i64 N, i64 K, i64 AM, i64 BN>
CONTRACTED static void dots(float *c, const float *a, const float *b) {
  CONTRACT
  for (i64 i = 0; i < M; ++i)
    for (i64 j = 0; j < N; ++j) {
      float sum = 0;
#pragma omp simd reduction(+ : sum)
      for (i64 k = 0; k < K; ++k) sum += a[i * AM + k] * b[j * BN + k];
      c[i * N + j] = sum;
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

template <i64 K, i64 N, i64 WIDTH, i64 BK, i64 BN> INLINE void pack(float *out, const float *b) {
  constexpr i64 ROWS = BK == 1 ? K / 16 * 16 : 0, COLUMNS = N / 16 * 16;
  for (i64 j = 0; j < COLUMNS; j += 16)
    for (i64 k = 0; k < ROWS; k += 16) transpose<WIDTH, BN>(out + k * WIDTH + j, b + k + j * BN);
  for (i64 k = 0; k < K; ++k) {
    for (i64 j = k < ROWS ? COLUMNS : 0; j < N; ++j) out[k * WIDTH + j] = b[k * BK + j * BN];
    for (i64 j = N; j < WIDTH; ++j) out[k * WIDTH + j] = 0;
  }
}

// ---- Random numbers: a Mersenne twister, laid out as torch.Generator.get_state() gives it. ----

struct Generator {
  u64 seed;
  i32 left, seeded;  // One more than the words that remain.
  u64 next, words[624];
  double unused, spare_normal, unused_too;
  i32 has_spare_normal;
};

INLINE u64 twist(u64 word, u64 following, u64 far) {
  return far ^ (((word & 0x80000000) | (following & 0x7fffffff)) >> 1) ^ (-(following & 1) & 0x9908b0df);
}

static void take(Generator &g, u32 *__restrict out, i64 count) {
  u64 *w = g.words;
  while (count) {
    if (g.left == 1) {
      for (int i = 0; i < 227; ++i) w[i] = twist(w[i], w[i + 1], w[i + 397]);
      for (int i = 227; i < 623; ++i) w[i] = twist(w[i], w[i + 1], w[i - 227]);
      w[623] = twist(w[623], w[0], w[396]);
      g.left = 625, g.next = 0;
    }
    i64 n = count < g.left - 1 ? count : g.left - 1;
    for (i64 i = 0; i < n; ++i) {
      u32 y = w[g.next + i];
      y ^= y >> 11, y ^= (y << 7) & 0x9d2c5680, y ^= (y << 15) & 0xefc60000;
      out[i] = y ^ (y >> 18);
    }
    g.left -= n, g.next += n, out += n, count -= n;
  }
}

// Sets out[i] = convert(words of element i).
template <int WORDS, class T, class F> INLINE int draw(Generator &g, T *out, i64 count, F convert) {
  u32 words[256 * WORDS];
  for (i64 start = 0; start < count; start += 256) {
    i64 n = count - start < 256 ? count - start : 256;
    take(g, words, n * WORDS);
    for (i64 i = 0; i < n; ++i) out[start + i] = convert(words + i * WORDS);
  }
  return 0;
}

INLINE double fraction(const u32 *w) {
  return ((i32)(w[0] & 0x1fffff) * 0x1p32 + ((i32)(w[1] ^ 0x80000000) + 0x1p31)) * 0x1p-53;
}

static int uniform(Generator &g, float *out, i64 count, float low, float high) {
  return draw<1>(g, out, count, [=](const u32 *w) {
    float x = (i32)(*w & 0xffffff) * 0x1p-24f * (high - low) + low;
    return x == high ? low : x;
  });
}

template <class T> static int integers(Generator &g, T *out, i64 count, i64 low, i64 high) {
  return draw<1>(g, out, count, [=](const u32 *w) { return *w % (u32)(high - low) + low; });
}

static int exponential(Generator &g, float *out, i64 count, float rate) {
  return draw<2>(g, out, count, [=](const u32 *w) {
    double rest = 1 - fraction(w);
    float rounded = rest;
    return (-log(rounded) - (float)(rest - rounded) / rounded) / rate;
  });
}

INLINE void box_muller(float *x, float mean, float std) {
#pragma omp simd
  for (int j = 0; j < 8; ++j) {
    float radius = sqrt(-2 * log(1 - x[j])), angle = 6.28318531f * x[j + 8];
    x[j] = radius * turn(angle, 1) * std + mean;
    x[j + 8] = radius * turn(angle, 0) * std + mean;
  }
}

static int normal(Generator &g, float *out, i64 count, double mean, double std) {
  if (count >= 16) {
    uniform(g, out, count, 0, 1);
    for (i64 i = 0; i < count; i += 16) {
      if (i + 16 > count) uniform(g, out + (i = count - 16), 16, 0, 1);
      box_muller(out + i, mean, std);
    }
    return 0;
  }
  for (i64 i = 0; i < count; ++i) {
    double x = g.spare_normal;
    g.spare_normal = 0;
    if ((g.has_spare_normal ^= 1)) {
      u32 w[4];
      take(g, w, 4);
      double radius = sqrt(-2 * log1p(-fraction(w + 2))), angle = 6.283185307179586 * fraction(w);
      x = radius * cos(angle), g.spare_normal = radius * sin(angle);
    }
    out[i] = x * std + mean;
  }
  return 0;
}

template <i64 ROWS, i64 COLUMNS> INLINE int bad_weights(const float *w) {
  int bad = 0;
  for (i64 i = 0; i < ROWS; ++i) {
    int positive = 0;
    for (i64 j = 0; j < COLUMNS; ++j) {
      float x = w[i * COLUMNS + j];
      bad |= !((x >= 0) & (x < __builtin_inff())), positive |= x > 0;
    }
    bad |= !positive;
  }
  return bad;
}

}  // namespace rx
