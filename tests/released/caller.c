// A program written against the C interface of folders/tally. With a GPU it also checks the values.
#include "kernel.h"
#include <stdio.h>

#define REQUIRE(claim) \
  if (!(claim)) return fprintf(stderr, "line %d: %s\n", __LINE__, #claim), 1

_Static_assert(tally_ABI_VERSION == 1, "the interface changed");
static size_t (*const workspace_bytes)(const int64_t*) = tally_workspace_bytes;
static int (*const launch)(const void* const*, void* const*, const int64_t*, void*, cudaStream_t) = tally_launch;

typedef struct {
  float x[16], total[4], twice[16];
} Tensors;

static int call(Tensors* at, int64_t n, void* new_total, void* workspace) {
  const void* inputs[] = {at->x, at->total};
  void* outputs[] = {at->twice, new_total};
  return launch(inputs, outputs, &n, workspace, 0);
}

static int compute(int64_t n) {
  Tensors host = {.x = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15}, .total = {100, 100, 100, 100}}, *device;
  void* workspace;
  REQUIRE(!cudaMalloc((void**)&device, sizeof host) && !cudaMalloc(&workspace, workspace_bytes(&n) + 1));
  REQUIRE(!cudaMemset(workspace, 0, workspace_bytes(&n)));
  REQUIRE(!cudaMemcpy(device, &host, sizeof host, cudaMemcpyHostToDevice));
  REQUIRE(call(device, n, device->total, workspace) == 0);
  REQUIRE(!cudaMemcpy(&host, device, sizeof host, cudaMemcpyDeviceToHost));
  for (int i = 0; i < 16; i++) REQUIRE(host.twice[i] == (i < 4 * n ? 2 * i : 0));
  for (int i = 0; i < 4; i++) REQUIRE(host.total[i] == 100 + n * i + 2 * n * (n - 1));
  return 0;
}

int main(void) {
  static _Alignas(256) Tensors host;
  for (int64_t n = 1; n <= 4; n++) REQUIRE(workspace_bytes(&n) <= workspace_bytes(NULL));
  REQUIRE(launch(NULL, NULL, NULL, NULL, 0) == cudaErrorInvalidValue);
  REQUIRE(call(&host, 5, host.total, &host) == cudaErrorInvalidValue);
  REQUIRE(call(&host, 3, host.x, &host) == cudaErrorInvalidValue);
  int gpus = 0;
  if (cudaGetDeviceCount(&gpus) || !gpus) {
    // A right call gets as far as the missing GPU.
    int status = call(&host, 3, host.total, &host);
    REQUIRE(status != 0 && status != cudaErrorInvalidValue);
    return 0;
  }
  for (int64_t n = 1; n <= 4; n++) REQUIRE(compute(n) == 0);
  return puts("computed on the GPU") < 0;
}
