namespace {

// A strided view of a tensor, innermost axis first, and the box that one TMA copy moves.
struct View {
  size_t offset_bytes;
  CUtensorMapDataType element;
  unsigned rank;
  cuuint64_t extents[5], stride_bytes[5];
  cuuint32_t box[5];
  CUtensorMapSwizzle swizzle;
};

// The driver's function is found at run time, so that nothing links against libcuda.
cudaError_t encode(op::TensorMap* map, const void* tensor, const View& view) {
  static std::atomic<void*> found;
  void* function = found.load();
  if (!function) {
    if (cudaError_t error =
            cudaGetDriverEntryPointByVersion("cuTensorMapEncodeTiled", &function, 12000, cudaEnableDefault, nullptr))
      return error;
    if (!function) return cudaErrorNotSupported;
    found.store(function);
  }
  const cuuint32_t steps[5] = {1, 1, 1, 1, 1};
  CUtensorMap encoded;
  const CUresult result = reinterpret_cast<decltype(&cuTensorMapEncodeTiled)>(function)(
      &encoded, view.element, view.rank, (char*)tensor + view.offset_bytes, view.extents, view.stride_bytes + 1,
      view.box, steps, CU_TENSOR_MAP_INTERLEAVE_NONE, view.swizzle, CU_TENSOR_MAP_L2_PROMOTION_L2_256B,
      CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  if (result != CUDA_SUCCESS) return cudaErrorInvalidValue;
  memcpy(map, &encoded, sizeof *map);
  return cudaSuccess;
}

}  // namespace
