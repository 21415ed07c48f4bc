// `scan_in_python` of state/glance.py, whose arguments it takes. It runs with the GIL held.
// It only compares addresses, so the objects themselves stay out of the processor's cache.

// Functions of CPython's stable ABI, in the order of scan.py. So no header of Python is needed.
struct Python {
  long (*size)(void *);
  long (*as_integer)(void *);
  void *(*list_item)(void *, long);
  int (*dict_next)(void *, long *, void **, void **);
  void *(*dict_item)(void *, void *);
  void *(*as_list)(void *);
  void (*release)(void *);
  void *none;
};

extern "C" long NAME(const Python *py, void *empty, void *sized, void *lengths, void *views,
                     void *dicts, void *names, void *contents) {
  for (long i = 0, count = py->size(empty); i < count; ++i)
    if (py->size(py->list_item(empty, i))) return 0;
  if (py->size(sized) != py->size(lengths)) return 0;
  for (long i = 0, count = py->size(sized); i < count; ++i)
    if (py->size(py->list_item(sized, i)) != py->as_integer(py->list_item(lengths, i))) return 0;

  long at = 0, recorded = py->size(contents);
  auto comes_next = [&](void *item) {
    return at < recorded && item == py->list_item(contents, at++);
  };
  for (long i = 0, count = py->size(views); i < count; ++i) {
    void *dict = py->list_item(dicts, i);
    if (void *keys = py->list_item(names, i); keys != py->none) {
      for (long j = 0, length = py->size(keys); j < length; ++j) {
        void *value = py->dict_item(dict, py->list_item(keys, j));
        if (!comes_next(value ? value : py->none)) return 0;
      }
      continue;
    }
    if (void *key, *value; dict != py->none) {
      for (long position = 0; py->dict_next(dict, &position, &key, &value);)
        if (!comes_next(key)) return 0;
      for (long position = 0; py->dict_next(dict, &position, &key, &value);)
        if (!comes_next(value)) return 0;
      continue;
    }
    void *items = py->as_list(py->list_item(views, i));
    if (!items) return 0;  // ctypes raises the error.
    long same = 0, length = py->size(items);
    while (same < length && comes_next(py->list_item(items, same))) ++same;
    py->release(items);
    if (same < length) return 0;
  }
  return 1;
}
