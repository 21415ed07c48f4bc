// NCCL for the ranks of one machine, through shared memory. A collective returns when it is done.
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdio>
#include <cstring>
#include <random>

#include "stand_in.h"

namespace {

constexpr size_t CHUNK_BYTES = 1 << 20;
constexpr int PATIENCE_MICROSECONDS = 120'000'000, NAP_MICROSECONDS = 200;
enum Result { SUCCESS, SYSTEM_ERROR = 2, INVALID_USAGE = 5 };
enum DataType { INT64 = 4, FLOAT32 = 7, FLOAT64 = 8 };
enum Reduction { SUM };
constexpr size_t ELEMENT_BYTES[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2};

struct UniqueId {
  char name[128];
};

struct Shared {
  std::atomic<long> arrivals;
  alignas(64) char chunks[DEVICES][CHUNK_BYTES];
};

struct Communicator {
  Shared *shared;
  int rank, size;
  long meetings = 0;

  bool meet() {
    ++shared->arrivals, ++meetings;
    for (int waited = 0; shared->arrivals < meetings * size; waited += NAP_MICROSECONDS) {
      if (waited > PATIENCE_MICROSECONDS) return false;
      usleep(NAP_MICROSECONDS);
    }
    return true;
  }

  // Shows each chunk to all ranks, and calls `combine(target, bytes)` for it.
  template <class Combine> Result exchange(const char *source, char *target, size_t bytes, Combine combine) {
    cudaPointerAttributes attributes;
    cudaPointerGetAttributes(&attributes, target);
    if (bytes && attributes.type != cudaMemoryTypeDevice) return INVALID_USAGE;
    ++stand_in_books.collectives;
    for (size_t at = 0; at < bytes; at += CHUNK_BYTES) {
      size_t length = std::min(CHUNK_BYTES, bytes - at);
      memcpy(shared->chunks[rank], source + at, length);
      if (!meet()) return SYSTEM_ERROR;
      combine(target + at, length);
      if (!meet()) return SYSTEM_ERROR;
    }
    return SUCCESS;
  }

  template <class T> Result sum(const char *source, char *target, size_t count) {
    return exchange(source, target, count * sizeof(T), [&](char *to, size_t bytes) {
      memset(to, 0, bytes);
      for (int each = 0; each < size; ++each)
        for (size_t i = 0; i < bytes / sizeof(T); ++i) ((T *)to)[i] += ((T *)shared->chunks[each])[i];
    });
  }
};

}  // namespace

extern "C" {

int ncclGetVersion(int *version) { return *version = 29999, SUCCESS; }
const char *ncclGetErrorString(int) { return "the stand-in lacks this collective, or a rank did not come"; }
const char *ncclGetLastError(void *) { return ""; }
int ncclCommGetAsyncError(void *, int *error) { return *error = SUCCESS; }

int ncclGetUniqueId(UniqueId *id) {
  snprintf(id->name, sizeof id->name, "/nccl-stand-in-%d-%u", getpid(), std::random_device()());
  return SUCCESS;
}

int ncclCommInitRankConfig(Communicator **made, int size, UniqueId id, int rank) {
  use_current_device();
  int file = shm_open(id.name, O_CREAT | O_RDWR, 0600);
  if (size > DEVICES || file < 0 || ftruncate(file, sizeof(Shared))) return SYSTEM_ERROR;
  void *memory = mmap(nullptr, sizeof(Shared), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
  *made = new Communicator{(Shared *)memory, rank, size};
  bool met = (*made)->meet();
  shm_unlink(id.name);
  return met ? SUCCESS : SYSTEM_ERROR;
}

int ncclAllReduce(const char *source, char *target, size_t count, int type, int reduction, Communicator *ranks) {
  if (reduction == SUM && type == FLOAT32) return ranks->sum<float>(source, target, count);
  if (reduction == SUM && type == FLOAT64) return ranks->sum<double>(source, target, count);
  if (reduction == SUM && type == INT64) return ranks->sum<long>(source, target, count);
  return INVALID_USAGE;
}

int ncclBroadcast(const char *source, char *target, size_t count, int type, int root, Communicator *ranks) {
  return ranks->exchange(source, target, count * ELEMENT_BYTES[type],
                         [&](char *to, size_t bytes) { memcpy(to, ranks->shared->chunks[root], bytes); });
}

int ncclBcast(char *buffer, size_t count, int type, int root, Communicator *ranks) {
  return ncclBroadcast(buffer, buffer, count, type, root, ranks);
}
}
