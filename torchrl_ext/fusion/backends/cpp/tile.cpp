// Runs one tile of a tiled kernel, whose table is laid out by `TileTable`.
extern "C" int NAME(char **operands, const i64 *table, char *scratch, i64 tile) {
  const i64 *at = table + table[tile + 1 < table[0] ? 2 : 3];
  char **pointers = (char **)__builtin_alloca(table[4] * sizeof(char *));
  while (auto function = (int (*)(char **, const double *))*at++) {
    const double *scalars = (const double *)*at++;
    for (i64 i = 0, count = *at++; i < count; ++i, at += 3)
      pointers[i] = (at[0] < 0 ? scratch : operands[at[0]]) + at[1] + tile * at[2];
    if (function(pointers, scalars)) return 1;
  }
  return 0;
}
