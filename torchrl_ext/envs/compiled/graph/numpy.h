// Operations as NumPy defines them, for the code that cpp.py generates.
#ifndef ENV_NUMPY
#define ENV_NUMPY
namespace np {
typedef unsigned long long u64;

#define MATH1(name, c) \
  inline double name(double x) { return __builtin_##c(x); } \
  inline float name(float x) { return __builtin_##c##f(x); }
#define MATH2(name, c) \
  inline double name(double x, double y) { return __builtin_##c(x, y); } \
  inline float name(float x, float y) { return __builtin_##c##f(x, y); }
MATH1(exp, exp) MATH1(expm1, expm1) MATH1(exp2, exp2) MATH1(log, log) MATH1(log1p, log1p)
MATH1(log2, log2) MATH1(log10, log10) MATH1(erf, erf) MATH1(lgamma, lgamma) MATH1(sqrt, sqrt)
MATH1(sin, sin) MATH1(cos, cos) MATH1(tan, tan) MATH1(sinh, sinh) MATH1(cosh, cosh) MATH1(tanh, tanh)
MATH1(arcsin, asin) MATH1(arccos, acos) MATH1(arctan, atan)
MATH1(arcsinh, asinh) MATH1(arccosh, acosh) MATH1(arctanh, atanh)
MATH1(floor, floor) MATH1(ceil, ceil) MATH1(trunc, trunc) MATH1(rint, rint) MATH1(absolute, fabs)
MATH2(power, pow) MATH2(hypot, hypot) MATH2(arctan2, atan2) MATH2(copysign, copysign) MATH2(fmod, fmod)

inline i64 absolute(i64 x) { return x < 0 ? -x : x; }
inline i64 left_shift(i64 x, i64 by) { return (u64)by < 64 ? (i64)((u64)x << by) : 0; }
inline i64 right_shift(i64 x, i64 by) { return x >> ((u64)by < 64 ? by : 63); }
template <class T> inline T minimum(T a, T b) { return (a < b) | (a != a) ? a : b; }
template <class T> inline T maximum(T a, T b) { return (a > b) | (a != a) ? a : b; }
inline i64 within(i64 at, i64 size) { return (u64)at < (u64)size ? at : at < 0 ? 0 : size - 1; }
template <class T> inline i64 integer(T x) { return absolute(x) < (T)0x1p63 ? (i64)x : 0; }
template <class T, class U> inline T reinterpreted(U x) {
  T y;
  __builtin_memcpy(&y, &x, sizeof y);
  return y;
}
// g++ 12 drops a cast to float and back when it vectorises the two. It cannot see that `zero` is 0.
inline float narrowed(double x, int zero) { return reinterpreted<float>(reinterpreted<int>((float)x) ^ zero); }

inline i64 fmod(i64 a, i64 b) { return b == 0 || b == -1 ? 0 : a % b; }
inline i64 floor_divide(i64 a, i64 b) {
  return b == 0 || b == -1 ? a * b : a / b - (a % b != 0 && (a < 0) != (b < 0));
}
template <class T> inline T floor_divide(T a, T b) {
  if (b == 0) return a / b;
  T rest = fmod(a, b), quotient = (a - rest) / b;
  if (rest != 0 && (b < 0) != (rest < 0)) quotient -= 1;
  if (quotient == 0) return copysign((T)0, a / b);
  T whole = floor(quotient);
  return quotient - whole > (T)0.5 ? whole + 1 : whole;
}
inline i64 remainder(i64 a, i64 b) {
  i64 rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> inline T remainder(T a, T b) {
  T rest = absolute(a) < absolute(b) ? a : fmod(a, b);
  return rest == 0 ? copysign((T)0, b) : (b < 0) != (rest < 0) ? rest + b : rest;
}

// In the order in which NumPy adds a contiguous row, so that the sum rounds alike.
template <class T> inline T sum(const T *x, i64 n) {
  if (n > 128) return sum(x, n / 16 * 8) + sum(x + n / 16 * 8, n - n / 16 * 8);
  T total = 0;
  i64 i = 0;
  if (n >= 8) {
    T lanes[8] = {};
    for (; i + 8 <= n; i += 8)
      for (int k = 0; k < 8; ++k) lanes[k] += x[i + k];
    total = ((lanes[0] + lanes[1]) + (lanes[2] + lanes[3])) + ((lanes[4] + lanes[5]) + (lanes[6] + lanes[7]));
  }
  for (; i < n; ++i) total += x[i];
  return total;
}
inline i64 sum(const i64 *x, i64 n) {
  i64 total = 0;
  for (i64 i = 0; i < n; ++i) total += x[i];
  return total;
}

template <class T> inline bool before(T a, T b) { return (a < b) | ((b != b) & (a == a)); }
inline bool before(bool a, bool b) { return !a & b; }

template <class T> inline i64 argmax(const T *x, i64 n) {
  i64 best = 0;
  for (i64 i = 1; i < n; ++i) best = before(x[best], x[i]) ? i : best;
  return best;
}
inline i64 argmax(const bool *x, i64 n) {
  const bool *first = (const bool *)__builtin_memchr(x, 1, n);
  return first ? first - x : 0;
}

// Shell's method, with ties decided by position.
template <class T> void argsort(const T *x, i64 *order, i64 n) {
  for (i64 i = 0; i < n; ++i) order[i] = i;
  for (i64 gap = n / 3 + 1;; gap = gap / 3 + 1) {
    for (i64 i = gap; i < n; ++i) {
      i64 k = order[i], j = i;
      for (; j >= gap; j -= gap) {
        i64 other = order[j - gap];
        if (!(before(x[k], x[other]) || (!before(x[other], x[k]) && k < other))) break;
        order[j] = other;
      }
      order[j] = k;
    }
    if (gap == 1) return;
  }
}

// As `hashed` in samplers/stream.py.
inline i64 bits(i64 counter) {
  u64 word = (u64)counter * 0x9E3779B97F4A7C15ull;
  word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ull;
  word = (word ^ word >> 27) * 0x94D049BB133111EBull;
  return (word ^ word >> 31) >> 11;
}
inline double unit(i64 counter) { return bits(counter) * 0x1p-53; }
}  // namespace np
#endif
