// Random numbers: a Mersenne twister, laid out as torch.Generator.get_state() gives it.

namespace rx {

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
