// Runs a table of instructions until the rollout ends or one of them needs Python.
// The layouts here are mirrored in driver.py.

enum { PYTHON, KERNEL, COPY, BRANCH, STORE, FINISH, SKIP };
enum { DONE = -1, FAULT = -2 };

struct Instruction {
  i64 code;
  char **pointers;
  i64 a, b;
};

// A column of the batch, shaped [rows][steps][bytes]. Writing one step would touch a cache line in
// every row, so narrow columns gather `depth` steps in a stage and are written together.
struct Column {
  char *data, *stage;
  i64 bytes, pitch;
};

struct Machine {
  i64 step, stop, flushed, steps, rows, depth, width, entry, finished;
  Column *columns;
  Instruction *table;
};

template <int BYTES> static void spread(const Machine &m, const Column &c, i64 bytes) {
  const i64 size = BYTES ? BYTES : bytes, count = m.step - m.flushed, pitch = c.pitch;
  for (i64 row = 0; row < m.rows; ++row) {
    char *__restrict out = c.data + (row * m.steps + m.flushed) * size;
    const char *__restrict in = c.stage + row * size;
    for (i64 t = 0; t < count; ++t) __builtin_memcpy(out + t * size, in + t * pitch, size);
  }
}

static void flush(Machine &m) {
  for (Column *c = m.columns; c < m.columns + m.width; ++c) {
    if (!c->stage) continue;
    switch (c->bytes) {
      case 1: spread<1>(m, *c, 0); break;
      case 4: spread<4>(m, *c, 0); break;
      case 8: spread<8>(m, *c, 0); break;
      case 12: spread<12>(m, *c, 0); break;
      case 16: spread<16>(m, *c, 0); break;
      default: spread<0>(m, *c, c->bytes);
    }
  }
  m.flushed = m.step;
}

static void store(const Machine &m, char **sources) {
  for (i64 i = 0; i < m.width; ++i) {
    const Column &c = m.columns[i];
    if (c.stage)
      __builtin_memcpy(c.stage + (m.step - m.flushed) * c.pitch, sources[i], m.rows * c.bytes);
    else
      for (i64 row = 0; row < m.rows; ++row)
        __builtin_memcpy(c.data + (row * m.steps + m.step) * c.bytes, sources[i] + row * c.bytes, c.bytes);
  }
}

// Returns the position of an instruction for Python, DONE or FAULT. A negative position flushes.
extern "C" int NAME(Machine *machine, int at) {
  Machine &m = *machine;
  if (at < 0) return flush(m), DONE;
  for (;;) {
    const Instruction &i = m.table[at++];
    switch (i.code) {
      case PYTHON:
        return at - 1;
      case KERNEL:
        if (((int (*)(char **, const double *))i.a)(i.pointers, (const double *)i.b)) return FAULT;
        break;
      case COPY:
        __builtin_memcpy(i.pointers[0], i.pointers[1], i.a);
        break;
      case BRANCH:
        at = *i.pointers[0] ? i.b : i.a;
        break;
      case STORE:
        store(m, i.pointers);
        break;
      case FINISH:
        m.finished = at - 1, m.entry = at = i.a;
        if (++m.step - m.flushed == m.depth) flush(m);
        if (m.step == m.stop) return DONE;
    }
  }
}
