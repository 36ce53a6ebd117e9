namespace {

struct Grid {
  unsigned blocks, threads, cluster, shared_bytes;
  bool dependent;
};

bool aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

bool usable(const void* pointer) { return pointer && aligned(pointer); }

// A kernel's limits belong to a device, so they are raised at each launch. This also gives the calling
// thread the context that encoding a tensor map needs.
template <class Kernel>
cudaError_t prepare(Kernel* kernel, const Grid& grid) {
  if (grid.cluster > 8)
    if (cudaError_t error = cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1))
      return error;
  return cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, grid.shared_bytes);
}

template <class Kernel, class... Arguments>
cudaError_t launch(Kernel* kernel, const Grid& grid, cudaStream_t stream, const Arguments&... arguments) {
  cudaLaunchAttribute attributes[2] = {};
  unsigned count = 0;
  if (grid.cluster > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {grid.cluster, 1, 1};
  }
  if (grid.dependent) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  const cudaLaunchConfig_t config = {grid.blocks, grid.threads, grid.shared_bytes, stream, attributes, count};
  const void* addresses[] = {&arguments..., nullptr};
  return cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), const_cast<void**>(addresses));
}

}  // namespace
