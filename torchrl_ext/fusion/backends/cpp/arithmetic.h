// The arithmetic of generated kernels. They include no system header, to compile in a moment.
// The float functions have no branches, so that loops over them vectorise.
typedef unsigned char u8;
typedef signed char i8;
typedef short i16;
typedef unsigned short u16;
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

INLINE float widen(u16 x) { return bits<float>((u32)x << 16); }
INLINE u16 bfloat16(float x) {  // The nearest, and of two the even one.
  u32 word = bits<u32>(x);
  return (x != x ? 0x7fc00000 : word + 0x7fff + (word >> 16 & 1)) >> 16;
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
BUILTIN(sin, sin, double) BUILTIN(cos, cos, double)
BUILTIN(tanh, tanh, double) BUILTIN(atanh, atanh, double)

#define BINARY(name) \
  INLINE float name(float x, float y) { return __builtin_##name##f(x, y); } \
  INLINE double name(double x, double y) { return __builtin_##name(x, y); }
BINARY(atan2) BINARY(copysign) BINARY(pow) BINARY(fmod)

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
  return copysign(n > 24 ? (p + 1) * a * b : mad(p, a * b, a * b - 1), x);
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

// As in torch, halving loses the least subnormal number. So softplus reaches 0 at the same place.
INLINE double log1p(double x) { return __builtin_log1p(x) * 0.5 * 2; }
INLINE float log1p(float x) {
  float u = 1 + x, lost = (x - (u - 1)) / u;
  return copysign(log(u) + (abs(lost) < 1 ? lost * 0.5f * 2 : 0), x);
}

INLINE float atanh(float x) {
  float a = abs(x);
  return copysign(0.5f * log1p(2 * a / (1 - a)), x);
}

// ---- Functions that reach 1 or -1. They do so where torch's do: from |x| = limit on. ----

template <class T> INLINE T saturate(T y, bool reached) {
  const T below = sizeof(T) == 4 ? 1 - 0x1p-24 : 1 - 0x1p-53;
  return copysign(reached ? 1 : abs(y) > below ? below : abs(y), y);
}

template <class T> INLINE T erf(T x, T limit) { return saturate(erf(x), abs(x) >= limit); }

template <class T> INLINE T expm1(T x, T limit) {
  T y = expm1(x);
  return x < 0 ? saturate(y, x <= -limit) : y;
}

INLINE double tanh(double x, double limit) { return saturate(tanh(x), abs(x) >= limit); }

// Below 7, a minimax fit of tanh(x) / x as a ratio of quartics in x^2. From there on, its error
// would be much of 1 - tanh(x), which is 2^-25 e^(2d) for d = 13 ln 2 - x. The cubic is e^(d/2).
INLINE float tanh(float x, float limit) {
  float z = x * x, a = abs(x), d = a < limit ? 9.010913f - a : 0;
  float y = x * poly(z, 1.f, 0.13403215f, 0.00352193859f, 2.10437595e-5f, 1.39620793e-8f) /
            poly(z, 1.f, 0.467365396f, 0.025977225f, 0.000332875673f, 8.02389349e-7f);
  float q = poly(d, 1.f, 0.504600585f, 0.110069305f, 0.033501856f), square = q * q;
  return a >= 7 ? copysign(mad(square * square, -0x1p-25f, 1.f), x) : y;
}

template <class T> INLINE T sigmoid(T x) { return 1 / (1 + exp(-x)); }

// The sigmoid again. Far out it is e^x / (1 + e^x) as in torch, which reaches 0 and 1 elsewhere.
template <class T> INLINE T softplus_slope(T x) {
  bool far = abs(x) > 16;
  T power = exp(far ? x : -x);
  return (far ? power : 1) / (1 + power);
}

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

}  // namespace rx
