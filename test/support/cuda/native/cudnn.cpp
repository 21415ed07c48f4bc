// cuDNN: enough of its descriptors that torch's host code lays out weights and workspaces.
#include <cstdlib>

#include "stand_in.h"

namespace {

constexpr long WORKSPACE_BYTES = 1024;
enum Cell { RELU, TANH, LSTM, GRU };
enum DataType { FLOAT, DOUBLE };  // The others that a recurrent network can have take two bytes.

struct Handle {
  void *stream;
};

struct TensorDescriptor {
  int elements;
};

struct AlgorithmResult {
  int algorithm, status;
  float time;
  size_t memory;
  int determinism, math_type, reserved[3];
};

// Its weights lie in one buffer: the matrices of all layers, and then all biases.
struct Rnn {
  int gates, directions, element_bytes, inputs, hidden, outputs, layers;

  bool projects() const { return outputs != hidden; }
  int matrices() const { return 2 * gates + projects(); }

  // A "pseudo layer" is one direction of one layer.
  long matrix_size(int pseudo_layer, int matrix) const {
    int below = pseudo_layer < directions ? inputs : outputs * directions;
    return (long)hidden * (matrix < gates ? below : outputs);
  }

  long matrix_offset(int pseudo_layer, int matrix) const {
    long offset = 0;
    for (int i = 0; i < pseudo_layer * matrices() + matrix; ++i) offset += matrix_size(i / matrices(), i % matrices());
    return offset;
  }

  long bias_offset(int pseudo_layer, int bias) const {
    return matrix_offset(layers * directions, 0) + (long)(pseudo_layer * 2 * gates + bias) * hidden;
  }
};

int create(void **descriptor) { return *descriptor = calloc(1, 64), 0; }
int give_workspace(long *bytes) { return *bytes = WORKSPACE_BYTES, 0; }
int give_algorithm(int *count, AlgorithmResult *results) { return *count = 1, *results = {.algorithm = 1, .determinism = 1}, 0; }

}  // namespace

#define CREATES(name) int name(void **descriptor) { return create(descriptor); }
#define LAUNCHES(name) int name(Handle *handle) { return launch(handle->stream); }
#define CONVOLUTION(pass)                                                                                       \
  LAUNCHES(cudnnConvolution##pass)                                                                              \
  int cudnnGetConvolution##pass##Algorithm_v7(void *, void *, void *, void *, void *, int, int *count,          \
                                              AlgorithmResult *results) {                                       \
    return give_algorithm(count, results);                                                                      \
  }                                                                                                             \
  int cudnnFindConvolution##pass##AlgorithmEx(void *, void *, void *, void *, void *, void *, void *, void *,   \
                                              int, int *count, AlgorithmResult *results) {                      \
    return give_algorithm(count, results);                                                                      \
  }                                                                                                             \
  int cudnnGetConvolution##pass##WorkspaceSize(void *, void *, void *, void *, void *, int, long *bytes) {      \
    return give_workspace(bytes);                                                                               \
  }

extern "C" {

// 9.99.0 is newer than any that torch was built with.
long cudnnGetVersion() { return 99900; }
int cudnnGetProperty(int part, int *value) { return *value = part == 0 ? 9 : part == 1 ? 99 : 0, 0; }
const char *cudnnGetErrorString(int status) { return cudaGetErrorString((cudaError_t)status); }
int cudnnSetStream(Handle *handle, void *stream) { return handle->stream = stream, 0; }
int cudnnDropoutGetStatesSize(void *, long *bytes) { return give_workspace(bytes); }

CREATES(cudnnCreate)
CREATES(cudnnCreateTensorDescriptor)
CREATES(cudnnCreateFilterDescriptor)
CREATES(cudnnCreateConvolutionDescriptor)
CREATES(cudnnCreateDropoutDescriptor)
CREATES(cudnnCreateRNNDescriptor)
CREATES(cudnnCreateRNNDataDescriptor)

CONVOLUTION(Forward)
CONVOLUTION(BackwardData)
CONVOLUTION(BackwardFilter)

LAUNCHES(cudnnBatchNormalizationForwardTrainingEx)
LAUNCHES(cudnnBatchNormalizationForwardInference)
LAUNCHES(cudnnBatchNormalizationBackwardEx)

int cudnnGetBatchNormalizationForwardTrainingExWorkspaceSize(void *, int, int, void *, void *, void *, void *, void *,
                                                             long *bytes) {
  return give_workspace(bytes);
}

int cudnnGetBatchNormalizationBackwardExWorkspaceSize(void *, int, int, void *, void *, void *, void *, void *, void *,
                                                      void *, long *bytes) {
  return give_workspace(bytes);
}

int cudnnGetBatchNormalizationTrainingExReserveSpaceSize(void *, int, int, void *, void *, long *bytes) {
  return give_workspace(bytes);
}

LAUNCHES(cudnnRNNForward)
LAUNCHES(cudnnRNNBackwardData_v8)
LAUNCHES(cudnnRNNBackwardWeights_v8)

int cudnnSetRNNDescriptor_v8(Rnn *rnn, int, Cell cell, int, int bidirectional, int, DataType type, int, int, int inputs,
                             int hidden, int outputs, int layers) {
  int gates = cell == LSTM ? 4 : cell == GRU ? 3 : 1, bytes = type == FLOAT ? 4 : type == DOUBLE ? 8 : 2;
  *rnn = {gates, 1 + bidirectional, bytes, inputs, hidden, outputs ? outputs : hidden, layers};
  return 0;
}

int cudnnGetRNNWeightSpaceSize(void *, Rnn *rnn, long *bytes) {
  return *bytes = rnn->bias_offset(rnn->layers * rnn->directions, 0) * rnn->element_bytes, 0;
}

int cudnnGetRNNWeightParams(void *, Rnn *rnn, int pseudo_layer, long, char *weights, int index,
                            TensorDescriptor *matrix_size, char **matrix, TensorDescriptor *bias_size, char **bias) {
  if (matrix) *matrix = weights + rnn->matrix_offset(pseudo_layer, index) * rnn->element_bytes;
  if (matrix_size) matrix_size->elements = rnn->matrix_size(pseudo_layer, index);
  if (bias) *bias = weights + rnn->bias_offset(pseudo_layer, index) * rnn->element_bytes;
  if (bias_size) bias_size->elements = rnn->hidden;
  return 0;
}

int cudnnGetTensorNdDescriptor(TensorDescriptor *tensor, int, int *type, int *dimensions, int *sizes, int *) {
  *type = FLOAT, *dimensions = 3;
  sizes[0] = sizes[2] = 1, sizes[1] = tensor->elements;
  return 0;
}

int cudnnGetRNNTempSpaceSizes(void *, void *, int, void *, long *workspace, long *reserve) {
  if (reserve) give_workspace(reserve);
  return give_workspace(workspace);
}
}
