// What the stand-ins for NVIDIA's libraries share. They are built as one library: see install.py.
#pragma once
#include <cuda_runtime_api.h>

constexpr int DEVICES = 2;

// Python reads and writes this: `Books` in runtime.py has the same fields.
struct Books {
  long launches;  // Kernels, copies and library calls outside any graph.
  long synchronisations;     // All that makes the host wait for a device.
  long uploads, downloads, streams, captures, replays, collectives;
  long has_context[DEVICES];  // A context takes hundreds of megabytes of a real GPU.
  long used_bytes[DEVICES], total_bytes[DEVICES];
};
extern "C" Books stand_in_books;

// The device of this thread, which has a context from now on.
int use_current_device();
int current_device();

// Counts a launch, or adds it to the capture of its stream. It computes nothing.
cudaError_t launch(void *stream);

int device_attribute(int attribute);
