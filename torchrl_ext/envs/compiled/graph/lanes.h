// Functions of all lanes of a tile, which compilers can vectorise. They follow numpy.h.
#ifndef ENV_LANES
#define ENV_LANES
namespace lanes {
constexpr int COUNT = 32;

// Each gives NaN for what it leaves to libm. `remainder` is exact. The others are within 1 ulp,
// and have the polynomials of fdlibm.
namespace usual {
#define USUAL __attribute__((always_inline)) inline double
constexpr double LEFT = __builtin_nan(""), LN2 = 0x1.62e42feep-1, LN2_REST = 0x1.a39ef35793c76p-33;
constexpr double ROUNDER = 0x1.8p52;  // A sum with it has the nearest integer in its low bits.
using np::reinterpreted, np::u64;

USUAL fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
USUAL polynomial(double, double c) { return c; }
template <class... T> USUAL polynomial(double x, double c, T... higher) {
  return fma(polynomial(x, higher...), x, c);
}

// The sine of x and some quarters of a turn. `r + tail` is what whole quarters leave of x.
USUAL sine(double x, u64 quarters) {
  double rounded = fma(x, 0x1.45f306dc9c883p-1, ROUNDER), n = rounded - ROUNDER;
  double rough = fma(-n, 0x1.921fb54442d18p0, x), excess = n * 0x1.1a62633145c07p-54;
  double r = rough - excess, z = r * r, cube = z * r, half = 0.5 * z, w = 1 - half;
  double tail = rough - r - excess - fma(n, 0x1.1a62633145c07p-54, -excess) + n * 0x1.f1976b7ed8fbcp-110;
  double s = polynomial(z, 8.33333333332248946124e-03, -1.98412698298579493134e-04,
      2.75573137070700676789e-06, -2.50507602534068634195e-08, 1.58969099521155010221e-10);
  double c = polynomial(z, 4.16666666666666019037e-02, -1.38888888888741095749e-03, 2.48015872894767294178e-05,
      -2.75573143513906633035e-07, 2.08757232129817482790e-09, -1.13596475577881948265e-11);
  s = r - fma(cube, 1.66666666666666324348e-01, fma(z, fma(-cube, s, 0.5 * tail), -tail));
  c = w + (1 - w - half + fma(z * z, c, -r * tail));
  quarters += reinterpreted<u64>(rounded);
  double y = reinterpreted<double>(reinterpreted<u64>(quarters & 1 ? c : s) ^ quarters >> 1 << 63);
  return np::absolute(x) < 0x1p30 ? y : LEFT;
}
USUAL sin(double x) { return np::absolute(x) < 0x1p-27 ? x : sine(x, 0); }
USUAL cos(double x) { return sine(x, 1); }

USUAL exp(double x) {
  double rounded = fma(x, 0x1.71547652b82fep0, ROUNDER), n = rounded - ROUNDER;
  double rough = fma(-n, LN2, x), excess = n * LN2_REST, r = rough - excess, z = r * r;
  double c = r - z * polynomial(z, 1.66666666666666019037e-01, -2.77777777770155933842e-03,
      6.61375632143793436117e-05, -1.65339022054652515390e-06, 4.13813679705723846039e-08);
  double y = 1 - (excess - r * c / (2 - c) - rough);
  y = reinterpreted<double>(reinterpreted<u64>(y) + (reinterpreted<u64>(rounded) << 52));
  return np::absolute(x) < 700 ? y : LEFT;
}

// log(x) + extra, where x is 2^n (1 + f), and 1 + f is within a factor of the root of 2 from 1.
USUAL logarithm(double x, double extra) {
  i64 power = (reinterpreted<i64>(x) - 0x3fe6a09e667f3bcd) >> 52;
  double n = reinterpreted<double>(reinterpreted<i64>(ROUNDER) + power) - ROUNDER;
  double f = reinterpreted<double>(reinterpreted<u64>(x) - ((u64)power << 52)) - 1;
  double half = 0.5 * f * f, s = f / (2 + f), z = s * s;
  double rest = z * polynomial(z, 6.666666666666735130e-01, 3.999999999940941908e-01, 2.857142874366239149e-01,
      2.222219843214978396e-01, 1.818357216161805012e-01, 1.531383769920937332e-01, 1.479819860511658591e-01);
  double y = fma(n, LN2, fma(s, half + rest, fma(n, LN2_REST, extra)) - half + f);
  return (x > 0x1p-1000) & (x < 0x1p1000) ? y : LEFT;
}
USUAL log(double x) { return logarithm(x, 0); }
USUAL log1p(double x) {
  double sum = 1 + x, y = logarithm(sum, (x - (sum - 1)) / sum);
  return np::absolute(x) < 0x1p-54 ? x : y;
}

// A quotient that was rounded up to a whole number leaves an exact rest of the other sign.
template <class T> USUAL remainder(T a, T b) {
  double quotient = np::trunc((double)a / b);
  T rest = fma(-quotient, b, a), moved = rest + b;
  rest = rest == 0 ? np::copysign((T)0, b) : (b < 0) != (rest < 0) ? moved : rest;
  return np::absolute(quotient) < 0x1p52 ? rest : LEFT;
}
#undef USUAL
}  // namespace usual

template <class T> inline T at(T x, int) { return x; }
template <class T> inline T at(T *x, int lane) { return x[lane]; }

// Arguments are lanes or constants. Only the first `used` lanes hold envs.
#define OF_LANES(name) \
  template <class T, class... A> __attribute__((noinline)) void name(int used, T *__restrict y, A... x) { \
    i64 left = 0; \
    for (int l = 0; l < COUNT; ++l) y[l] = usual::name(at(x, l)...), left |= y[l] != y[l]; \
    for (int l = 0; left && l < used; ++l) \
      if (y[l] != y[l]) y[l] = np::name(at(x, l)...); \
  }
OF_LANES(sin) OF_LANES(cos) OF_LANES(exp) OF_LANES(log) OF_LANES(log1p) OF_LANES(remainder)
#undef OF_LANES

// Lists the envs of the next tile, from `next` on. Gives their number.
inline int fill(i64 *envs, i64 &next, i64 count, const bool *mask) {
  int used = 0;
  if (mask) {
    for (; next < count && used < COUNT; ++next) envs[used] = next, used += mask[next];
    return used;
  }
  for (int l = 0; l < COUNT; ++l) envs[l] = next + l;
  used = np::minimum<i64>(COUNT, count - next);
  next += used;
  return used;
}
}  // namespace lanes
#endif
