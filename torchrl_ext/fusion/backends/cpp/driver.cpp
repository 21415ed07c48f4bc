// Runs a table of instructions until the rollout ends or one of them needs Python.
// The layouts here are mirrored in driver.py.

enum { PYTHON, KERNEL, COPY, BRANCH, STORE, FINISH, SKIP, TILED, CALL };
enum { DONE = -1, FAULT = -2, FLUSH = -3, PAUSED = -4 };

constexpr i64 PART_BYTES = 32768;  // Copies are shared among threads in parts of about this size.

constexpr i64 SAMPLED_CALLS = 17;  // Python makes one in so many calls, and those of a run's last step.

struct Call {
  i64 (*function)(char **, i64);
  char **pointers;
  i64 count, made;
};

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
  i64 step, stop, flushed, steps, rows, row_bytes, depth, width, entry, finished;
  Column *columns;
  Instruction *table;
  i64 threads, scratch_bytes;
  char *scratch;  // So many bytes for each thread.
  int (*parallel_for)(i64 begin, i64 end, i64 grain, void (*)(i64, i64, void *), void *);
  void (*resize_pool)(int);  // If there is one, the pool's other threads do not wake and spin.
  i64 pool_threads;
  Tuner tuner;
};

static_assert(sizeof(Tuner) == 9 * 8);

template <int BYTES> static void spread(const Machine &m, const Column &c, i64 begin, i64 end) {
  const i64 size = BYTES ? BYTES : c.bytes, count = m.step - m.flushed, pitch = c.pitch;
  for (i64 row = begin; row < end; ++row) {
    char *__restrict out = c.data + (row * m.steps + m.flushed) * size;
    const char *__restrict in = c.stage + row * size;
    for (i64 b = 0; b < count * size; b += 64) __builtin_prefetch(out + 8 * m.steps * size + b, 1);
    for (i64 t = 0; t < count; ++t) __builtin_memcpy(out + t * size, in + t * pitch, size);
  }
}

static void flush_rows(const Machine &m, i64 begin, i64 end) {
  for (Column *c = m.columns; c < m.columns + m.width; ++c) {
    if (!c->stage) continue;
    switch (c->bytes) {
      case 1: spread<1>(m, *c, begin, end); break;
      case 4: spread<4>(m, *c, begin, end); break;
      case 8: spread<8>(m, *c, begin, end); break;
      case 12: spread<12>(m, *c, begin, end); break;
      case 16: spread<16>(m, *c, begin, end); break;
      default: spread<0>(m, *c, begin, end);
    }
  }
}

static void store_rows(const Machine &m, char **sources, i64 begin, i64 end) {
  for (i64 i = 0; i < m.width; ++i) {
    const Column &c = m.columns[i];
    if (c.stage)
      __builtin_memcpy(c.stage + (m.step - m.flushed) * c.pitch + begin * c.bytes,
                       sources[i] + begin * c.bytes, (end - begin) * c.bytes);
    else
      for (i64 row = begin; row < end; ++row)
        __builtin_memcpy(c.data + (row * m.steps + m.step) * c.bytes, sources[i] + row * c.bytes, c.bytes);
  }
}

// One call of the driver. It runs alone up to the first tiled kernel, and from there on, if the
// tuner says so, inside one parallel region of torch's.
struct Runner {
  Machine &m;
  int at, result;
  i64 began = 0;  // When this stretch reached a tiled kernel.
  Team *team = nullptr;

  template <class Work> int share(i64 parts, Work work) {
    if (team && parts > 1)
      return team->lead([](void *w, i64 thread, i64 part) { return (*(Work *)w)(thread, part); }, &work, parts);
    for (i64 part = 0; part < parts; ++part)
      if (work(0, part)) return 1;
    return 0;
  }

  template <class Copy> void share_rows(i64 rows, i64 row_bytes, Copy copy) {
    i64 parts = team ? rows * row_bytes / PART_BYTES : 1;
    parts = parts < 1 ? 1 : parts < rows ? parts : rows;
    share(parts, [=](i64, i64 part) { return copy(part * rows / parts, (part + 1) * rows / parts), 0; });
  }

  void flush() {
    share_rows(m.rows, m.row_bytes * (m.step - m.flushed), [&](i64 a, i64 b) { flush_rows(m, a, b); });
    m.flushed = m.step;
  }

  int tiled(const Instruction &i) {
    auto run = (int (*)(char **, const i64 *, char *, i64))i.a;
    const i64 *table = (const i64 *)i.b;
    m.tuner.work += table[1];
    return share(table[0], [=, scratch = m.scratch, bytes = m.scratch_bytes](i64 thread, i64 tile) {
      return run(i.pointers, table, scratch + thread * bytes, tile);
    });
  }

  int interpret() {
    for (;;) {
      const Instruction &i = m.table[at++];
      switch (i.code) {
        case PYTHON:
          return at - 1;
        case KERNEL:
          if (((int (*)(char **, const double *))i.a)(i.pointers, (const double *)i.b)) return FAULT;
          break;
        case TILED:
          if (!began && m.tuner.limit > 1) return --at, PAUSED;
          if (tiled(i)) return FAULT;
          break;
        case CALL: {
          Call &c = *(Call *)i.a;
          if (m.step + 1 >= m.stop || ++c.made % SAMPLED_CALLS == 0 || c.function(c.pointers, c.count)) return at - 1;
          at = i.b;
          break;
        }
        case COPY:
          share_rows(i.a, 1, [&](i64 a, i64 b) { __builtin_memcpy(i.pointers[0] + a, i.pointers[1] + a, b - a); });
          break;
        case BRANCH:
          at = *i.pointers[0] ? i.b : i.a;
          break;
        case STORE:
          share_rows(m.rows, m.row_bytes, [&](i64 a, i64 b) { store_rows(m, i.pointers, a, b); });
          break;
        case FINISH:
          m.finished = at - 1, m.entry = at = i.a;
          if (++m.step - m.flushed == m.depth) flush();
          if (m.step == m.stop) return DONE;
          if (began && m.tuner.time + nanoseconds() - began >= Tuner::WINDOW) return PAUSED;
      }
    }
  }

  // A pool that has no thread to spare calls this once, and the leader then does all the work.
  static void in_region(i64 thread, i64, void *self) {
    Runner &runner = *(Runner *)self;
    if (thread) return runner.team->help(thread);
    runner.result = runner.interpret();
    runner.team->dismiss();
  }

  void timed_stretch() {
    began = nanoseconds(), result = FAULT;
    if (m.tuner.threads > 1) {
      Team threads(m.tuner.threads);
      if (m.resize_pool) m.resize_pool(m.tuner.threads);
      team = &threads, m.parallel_for(0, m.tuner.threads, 1, in_region, this), team = nullptr;
      if (m.resize_pool) m.resize_pool(m.pool_threads);
    } else {
      result = interpret();
    }
    m.tuner.record(nanoseconds() - began);
  }
};

// Returns the position of an instruction for Python, DONE or FAULT.
extern "C" int NAME(Machine *machine, int at) {
  Runner runner{*machine, at};
  if (at == FLUSH) return runner.flush(), DONE;
  machine->tuner.allow(machine->threads);
  for (runner.result = runner.interpret(); runner.result == PAUSED;) runner.timed_stretch();
  return runner.result;
}
