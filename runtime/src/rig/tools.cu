// Draws inputs and compares outputs where they lie. Each kernel takes one struct, mirrored in tools.rs.
typedef unsigned long long u64;
typedef long long i64;

enum Type : u64 { F32, F16, BF16, F8E4M3, F8E5M2, I64, I32, I8, U8, BOOL };

__device__ u64 first_thread() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
__device__ u64 all_threads() { return (u64)gridDim.x * blockDim.x; }

// The finaliser of SplitMix64.
__device__ u64 mix(u64 x) {
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9ull;
  x = (x ^ (x >> 27)) * 0x94d049bb133111ebull;
  return x ^ (x >> 31);
}
__device__ u64 draw(u64 seed, u64 position) { return mix(seed + (position + 1) * 0x9e3779b97f4a7c15ull); }

__device__ unsigned short to_f8(float value, int mantissa, int least_exponent, int overflow) {
  const float size = fminf(fabsf(value), 65536.0f);
  const int exponent = max(ilogbf(size), least_exponent);
  const int code = ((exponent - least_exponent) << mantissa) + (int)rintf(ldexpf(size, mantissa - exponent));
  return (__float_as_uint(value) >> 24 & 0x80) | (isnan(value) ? 0x7f : min(code, overflow));
}

__device__ unsigned short narrow(float value, Type type) {
  if (type == F8E4M3) return to_f8(value, 3, -6, 0x7f);
  if (type == F8E5M2) return to_f8(value, 2, -14, 0x7c);
  unsigned short bits;
  if (type == F16) asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  else asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

__device__ float widen(unsigned short bits, Type type) {
  float value = __uint_as_float((unsigned)bits << 16);
  // An 8-bit float goes by way of f16, in which the exponent of an f8e4m3 is 8 too low.
  if (type == F8E4M3) bits = (bits & 0x7f) == 0x7f ? 0x7fff : (bits & 0x80) << 8 | (bits & 0x7f) << 7;
  if (type == F8E5M2) bits <<= 8;
  if (type != BF16) asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return type == F8E4M3 ? 256 * value : value;
}

__device__ float round_to(float value, Type type) { return type == F32 ? value : widen(narrow(value, type), type); }

enum Order : u64 { RANDOM, SORTED, PERMUTATION };

struct Sample {
  char* data;
  Type type;
  u64 elements, copies, stride_bytes, seed;
  double mean, deviation;
  u64 low, range;
  Order order;
  u64 cycle_length, cycle_step;
  // Each row of floats starts with this many -inf.
  u64 row_length, prefix;
};

// How far an integer lies above `low`, given a uniform draw from the range.
__device__ u64 ordered(const Sample& s, u64 copy, u64 i, u64 drawn) {
  if (s.order == RANDOM) return drawn;
  if (s.order == PERMUTATION) return (i + (unsigned)draw(~s.seed, copy)) % s.cycle_length * s.cycle_step % s.cycle_length;
  // (at * range + drawn) / row, in parts that fit 64 bits.
  const u64 row = s.row_length, at = i % row;
  return at * (s.range / row) + drawn / row + (at * (s.range % row) + drawn % row) / row;
}

extern "C" __global__ void __launch_bounds__(1024) sample(const Sample s) {
  for (u64 copy = 0; copy < s.copies; copy++) {
    char* data = s.data + copy * s.stride_bytes;
    for (u64 i = first_thread(); i < s.elements; i += all_threads()) {
      const u64 bits = draw(s.seed, copy * s.elements + i);
      const float radius = sqrtf(-2.0f * logf(((unsigned)(bits >> 40) + 1) * 0x1p-24f));
      float real = (float)s.mean + (float)s.deviation * radius * cospif(((unsigned)bits >> 8) * 0x1p-23f);
      if (s.type == F8E4M3) real = fminf(fmaxf(real, -448.0f), 448.0f);
      if (s.type == F8E5M2) real = fminf(fmaxf(real, -57344.0f), 57344.0f);
      if (s.prefix && i % s.row_length < s.prefix) real = __uint_as_float(0xff800000);
      const u64 integer = s.low + ordered(s, copy, i, __umul64hi(bits, s.range));
      if (s.type == F32) ((float*)data)[i] = real;
      else if (s.type <= BF16) ((unsigned short*)data)[i] = narrow(real, s.type);
      else if (s.type <= F8E5M2) data[i] = (char)narrow(real, s.type);
      else if (s.type == I64) ((u64*)data)[i] = integer;
      else if (s.type == I32) ((unsigned*)data)[i] = (unsigned)integer;
      else data[i] = (char)integer;
    }
  }
}

// Sums of squares. The bits of non-negative doubles order as integers do.
struct Totals {
  double size, miss;
  u64 worst_row, digest;
};

// `exact` is f32 if `type` is a float type. A row is shared by `lanes` threads: a block, or part of a warp.
struct Compare {
  const char *got, *exact;
  Type type;
  u64 elements, row_length, lanes;
  double typical_size;
  // Leaves out elements whose exact value is not finite, nearly overflows, or is the least i32 or i64.
  u64 finite_only;
  Totals* totals;
};

template <typename Word>
__device__ bool differs(const Compare& c, u64 i) {
  const Word exact = ((const Word*)c.exact)[i], least = Word(1) << (8 * sizeof(Word) - 1);
  return ((const Word*)c.got)[i] != exact && !(c.finite_only && exact == least);
}

__device__ void add_element(const Compare& c, u64 i, double& size, double& miss) {
  if (c.type > F8E5M2) {
    if (c.type == I64) miss += differs<u64>(c, i);
    else if (c.type == I32) miss += differs<unsigned>(c, i);
    else miss += c.got[i] != c.exact[i];
    return;
  }
  const float exact = ((const float*)c.exact)[i];
  const unsigned short bits = c.type <= BF16 ? ((const unsigned short*)c.got)[i] : (unsigned char)c.got[i];
  const float got = c.type == F32 ? ((const float*)c.got)[i] : widen(bits, c.type);
  if (c.finite_only && !isfinite(round_to(2 * exact, c.type))) return;
  const float rounded = round_to(exact, c.type);
  if (isfinite(rounded)) size += (double)exact * exact;
  if (isfinite(rounded) && isfinite(got)) miss += ((double)got - exact) * ((double)got - exact);
  else if (got != rounded && !(isnan(got) && isnan(rounded))) miss = __longlong_as_double(0x7ff0000000000000ll);
}

__device__ double sum_over(double value, u64 lanes) {
  __shared__ double of_warp[32];
  for (unsigned step = 1; step < 32 && step < lanes; step *= 2) value += __shfl_xor_sync(~0u, value, step);
  if (lanes <= 32) return value;
  __syncthreads();
  of_warp[threadIdx.x / 32] = value;
  __syncthreads();
  value = 0;
  for (unsigned warp = 0; warp < blockDim.x / 32; warp++) value += of_warp[warp];
  return value;
}

extern "C" __global__ void __launch_bounds__(1024) compare(const Compare c) {
  const u64 rows_in_block = blockDim.x / c.lanes, lane = threadIdx.x % c.lanes, own_row = threadIdx.x / c.lanes;
  double all_size = 0, all_miss = 0, worst = 0;
  // Every thread of a block makes the same number of turns, since `sum_over` needs them all.
  for (u64 row = blockIdx.x * rows_in_block; row * c.row_length < c.elements; row += gridDim.x * rows_in_block) {
    const u64 start = (row + own_row) * c.row_length, end = min(start + c.row_length, c.elements);
    double size = 0, miss = 0;
#pragma unroll 4
    for (u64 i = start + lane; i < end; i += c.lanes) add_element(c, i, size, miss);
    all_size += size;
    all_miss += miss;
    size = sum_over(size, c.lanes);
    miss = sum_over(miss, c.lanes);
    worst = fmax(worst, miss / fmax(size, c.typical_size));
  }
  all_size = sum_over(all_size, 32);
  all_miss = sum_over(all_miss, 32);
  for (unsigned step = 1; step < 32; step *= 2) worst = fmax(worst, __shfl_xor_sync(~0u, worst, step));
  if (threadIdx.x % 32 == 0) {
    atomicAdd(&c.totals->size, all_size);
    atomicAdd(&c.totals->miss, all_miss);
    atomicMax(&c.totals->worst_row, (u64)__double_as_longlong(worst));
  }
}

struct Digest {
  const u64* words;
  u64 count;
  Totals* totals;
};

extern "C" __global__ void __launch_bounds__(1024) digest(const Digest d) {
  u64 sum = 0;
  for (u64 i = first_thread(); i < d.count; i += all_threads()) sum += draw(d.words[i], i);
  for (unsigned step = 1; step < 32; step *= 2) sum += __shfl_xor_sync(~0u, sum, step);
  if (threadIdx.x % 32 == 0) atomicAdd(&d.totals->digest, sum);
}
