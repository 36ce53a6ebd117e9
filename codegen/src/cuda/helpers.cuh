float infinity() { return __uint_as_float(0x7f800000u); }

float max(float a, float b) {
  float r;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
  return r;
}

float min(float a, float b) {
  float r;
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(r) : "f"(a), "f"(b));
  return r;
}

// Both arms are computed first, so there is no branch.
float choose(bool holds, float then, float otherwise) { return holds ? then : otherwise; }

float approx_exp2(float a) {
  float r;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a));
  return r;
}

float approx_recip(float a) {
  float r;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a));
  return r;
}

float approx_rsqrt(float a) {
  float r;
  asm("rsqrt.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a));
  return r;
}

float approx_log2(float a) {
  float r;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(r) : "f"(a));
  return r;
}

float real_floor_div(double a, double b) {
  if (b == 0) return a / b;
  const double rest = fmod(a, b);
  return round((a - rest) / b) - (rest * copysign(1.0, b) < 0);
}

float real_mod(float a, float b) {
  const float rest = fmodf(a, b);
  return rest * copysignf(1.0f, b) < 0 ? rest + b : rest;
}

int div(unsigned a, unsigned b) { return a / b; }

int rem(unsigned a, unsigned b) { return a % b; }

int opaque_div(unsigned a, unsigned b) {
  int r = a / b;
  asm("" : "+r"(r));
  return r;
}

int opaque_rem(unsigned a, unsigned b) {
  int r = a % b;
  asm("" : "+r"(r));
  return r;
}

u64 abs(u64 a) { return (i64)a < 0 ? -a : a; }

u64 floor_div(i64 a, i64 b) {
  if (b == 0) return 0;
  if (b == -1) return -(u64)a;
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}

u64 mod(i64 a, i64 b) {
  if (b == 0 || b == -1) return 0;
  return a % b + (a % b != 0 && (a < 0) != (b < 0) ? b : 0);
}

u64 pow(i64 a, i64 b) {
  if (b < 0 && a != 1 && a != -1) return 0;
  u64 power = 1;
  for (u64 square = a, bits = b; bits != 0; square *= square, bits /= 2)
    if (bits % 2) power *= square;
  return power;
}

u64 shl(i64 a, i64 count) { return (u64)count < 64 ? (u64)a << count : 0; }

u64 shr(i64 a, i64 count) { return a >> ((u64)count < 64 ? count : 63); }

u64 truncate(float a) { return a != a ? 0 : __float2ll_rz(a); }

float round_f16(float a) {
  float r;
  asm("{ .reg .b16 h; cvt.rn.f16.f32 h, %1; cvt.f32.f16 %0, h; }" : "=f"(r) : "f"(a));
  return r;
}

float round_bf16(float a) {
  unsigned r;
  asm("cvt.rn.bf16x2.f32 %0, %1, 0f00000000;" : "=r"(r) : "f"(a));
  return __uint_as_float(r);
}

// A sum with `large` keeps three bits of the mantissa. The instruction for this saturates, where PyTorch gives NaN.
float round_f8e4m3(float a) {
  const float large = __uint_as_float((__float_as_uint(fmaxf(fabsf(a), 0.015625f)) & 0x7f800000u) + (20u << 23));
  const float size = fabsf(a) <= 464.0f ? __fsub_rn(__fadd_rn(fabsf(a), large), large) : __uint_as_float(0x7fc00000u);
  return __uint_as_float(__float_as_uint(size) | (__float_as_uint(a) & 0x80000000u));
}

// A sum with `large` keeps two bits of the mantissa. The instruction for this saturates, where PyTorch overflows.
float round_f8e5m2(float a) {
  const float large = __uint_as_float((__float_as_uint(fmaxf(fabsf(a), 6.103515625e-5f)) & 0x7f800000u) + (21u << 23));
  if (!(fabsf(a) < 61440.0f)) return a * __uint_as_float(0x7f800000u);
  return copysignf(__fsub_rn(__fadd_rn(fabsf(a), large), large), a);
}

// The last bits of a sum with `large` count the type's steps. 480 has the bits of NaN.
unsigned f8e4m3_bits(float a) {
  const float size = fabsf(a) < 480.0f ? fabsf(a) : 480.0f;
  const unsigned large = (__float_as_uint(fmaxf(size, 0.015625f)) & 0x7f800000u) + (20u << 23);
  const unsigned steps = __float_as_uint(__fadd_rn(size, __uint_as_float(large))) - large;
  return (__float_as_uint(a) >> 24 & 0x80u) | (steps + (large >> 20) - (141u << 3));
}

// The last bits of a sum with `large` count the type's steps. 65536 has the bits of infinity.
unsigned f8e5m2_bits(float a) {
  const float size = fabsf(a) < 65536.0f ? fabsf(a) : 65536.0f;
  const unsigned large = (__float_as_uint(fmaxf(size, 6.103515625e-5f)) & 0x7f800000u) + (21u << 23);
  const unsigned steps = __float_as_uint(__fadd_rn(size, __uint_as_float(large))) - large;
  return (__float_as_uint(a) >> 24 & 0x80u) | (a != a ? 0x7fu : steps + (large >> 21) - (134u << 2));
}

// Without the instruction, the bits move to their places in an f16, whose exponent is then 8 too low.
float f8e4m3_as_float(unsigned word, int part) {
  float r;
#if __CUDA_ARCH__ >= 890
  unsigned pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"((unsigned short)(word >> part / 2 * 16)));
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"((unsigned short)(pair >> part % 2 * 16)));
  return r;
#else
  const unsigned bytes = word >> part % 2 * 8, sizes = bytes & 0x007f007fu, nans = (sizes + 0x00010001u) & 0x00800080u;
  const unsigned pair = (bytes & 0x00800080u) << 8 | (sizes | nans) << 7;
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"((unsigned short)(pair >> part / 2 * 16)));
  return r * 256.0f;
#endif
}

// It is the high byte of an f16.
float f8e5m2_as_float(unsigned word, int part) {
  const unsigned pair = (part % 2 ? word : word << 8) & 0xff00ff00u;
  float r;
  asm("cvt.f32.f16 %0, %1;" : "=f"(r) : "h"((unsigned short)(pair >> part / 2 * 16)));
  return r;
}

float f16_as_float(unsigned word, int part) {
  float low, high;
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, l; }" : "=f"(low) : "r"(word));
  asm("{ .reg .b16 l, h; mov.b32 {l, h}, %1; cvt.f32.f16 %0, h; }" : "=f"(high) : "r"(word));
  return part ? high : low;
}

float bf16_as_float(unsigned word, int part) { return __uint_as_float(part ? word & 0xffff0000u : word << 16); }

// The byte, biased by 128, becomes the low bits of 2^23.
float i8_as_float(unsigned word, int part) {
  return __fsub_rn(__uint_as_float(__byte_perm(word ^ 0x80808080u, 0x4b000000u, 0x7650 + part)), 8388736.0f);
}

// The byte becomes the low bits of 2^23.
float u8_as_float(unsigned word, int part) {
  return __fsub_rn(__uint_as_float(__byte_perm(word, 0x4b000000u, 0x7650 + part)), 8388608.0f);
}

// The field stays where it is, under the power of two at which its lowest bit counts 1.
template <int Shift, int Bits, int Zero>
float field_as_float(unsigned word, int part) {
  const unsigned at = part % 2 * 8 + Shift, base = (150 - at) << 23;
  unsigned r;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(r) : "r"(word >> part / 2 * 16), "r"(((1 << Bits) - 1) << at), "r"(base));
  return __fsub_rn(__uint_as_float(r), __uint_as_float(base) + Zero);
}

// The fields become the low bits of two 1024s.
template <int Shift, int Bits, int Zero>
unsigned fields_as_f16(unsigned low, int low_part, unsigned high, int high_part) {
  unsigned r = __byte_perm(low, high, low_part | (4 + high_part) << 8) >> Shift;
  asm("lop3.b32 %0, %0, %1, 0x64006400, 0xea;" : "+r"(r) : "r"(((1 << Bits) - 1) * 0x10001));
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(r) : "r"(0x3c003c00), "r"((0xe400u + Zero) * 0x10001));
  return r;
}

// The fields become the low bits of two 128s.
template <int Shift, int Bits, int Zero>
unsigned fields_as_bf16(unsigned low, int low_part, unsigned high, int high_part) {
  unsigned r = __byte_perm(low, high, low_part | (4 + high_part) << 8) >> Shift;
  asm("lop3.b32 %0, %0, %1, 0x43004300, 0xea;" : "+r"(r) : "r"(((1 << Bits) - 1) * 0x10001));
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(r) : "r"(0x3f803f80), "r"((0xc300u + Zero) * 0x10001));
  return r;
}

unsigned fused_f16(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

unsigned fused_bf16(unsigned a, unsigned b, unsigned c) {
  asm("fma.rn.bf16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
  return a;
}

u64 i8_at(unsigned word, int part) { return (signed char)(word >> 8 * part); }

u64 u8_at(unsigned word, int part) { return word >> 8 * part & 255; }

bool bool_at(unsigned word, int part) { return (word >> 8 * part & 255) != 0; }

unsigned pack_f16(float low, float high = 0) {
  unsigned r;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}

unsigned pack_bf16(float low, float high = 0) {
  unsigned r;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(r) : "f"(high), "f"(low));
  return r;
}

unsigned pack_bytes(u64 a, u64 b = 0, u64 c = 0, u64 d = 0) {
  return __byte_perm(__byte_perm(a, b, 0x40), __byte_perm(c, d, 0x40), 0x5410);
}

template <class T, int N>
void fill(T (&array)[N], T value) {
#pragma unroll
  for (int i = 0; i < N; ++i) array[i] = value;
}

// Where the block of this rank in the cluster has a shared address.
int peer(int address, int rank) {
  int r;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(r) : "r"(address), "r"(rank));
  return r;
}

void prefetch(const char* address) { asm volatile("prefetch.global.L2 [%0];" ::"l"(address)); }

// The descriptor of a matrix with the 128-byte swizzle, `chunks` 16-byte units into shared memory.
u64 matrix(int smem, int chunks, int leading, int stride) {
  const unsigned low = (smem & 0x3ffff) / 16 + (leading / 16 << 16) + chunks;
  u64 r;
  asm("mov.b64 %0, {%1, %2};" : "=l"(r) : "r"(low), "r"(stride / 16 | 1 << 30));
  return r;
}

// The same for rows of 64 or 32 bytes, of which `stride` spans eight.
u64 narrow_matrix(int smem, int chunks, int leading, int stride) {
  const unsigned low = (smem & 0x3ffff) / 16 + (leading / 16 << 16) + chunks;
  u64 r;
  asm("mov.b64 %0, {%1, %2};" : "=l"(r) : "r"(low), "r"(stride / 16 | (stride == 512 ? 2u : 3u) << 30));
  return r;
}

void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Running>
void wgmma_wait() { asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Running) : "memory"); }

template <int N>
void pin(float (&array)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+f"(array[i])::"memory");
}

template <class Integer, int N>
void pin(Integer (&array)[N]) {
#pragma unroll
  for (int i = 0; i < N; ++i) asm volatile("" : "+r"(array[i])::"memory");
}

// A store that never runs, since no grid is empty. Without it, CUDA 12.8 to 13.0 may reuse these registers within the loop.
template <int N>
void keep_alive(const unsigned (&array)[N]) {
#pragma unroll
  for (int i = 0; i < N; i += 4)
    asm volatile("{ .reg .pred never; .reg .b32 z; mov.u32 z, %%nctaid.z; setp.eq.u32 never, z, 0;\n"
        "@never st.shared.v4.b32 [z], {%0, %1, %2, %3}; }"
        :: "r"(array[i]), "r"(array[i + 1]), "r"(array[i + 2]), "r"(array[i + 3]));
}

template <int Count>
void raise_registers() { asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count)); }

template <int Count>
void lower_registers() { asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count)); }

template <int Id, int Threads>
void barrier() { asm volatile("bar.sync %0, %1;" ::"n"(Id), "n"(Threads) : "memory"); }

void cluster_arrive() { asm volatile("barrier.cluster.arrive.release.aligned;" ::: "memory"); }

void cluster_arrive_relaxed() { asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory"); }

void cluster_wait() { asm volatile("barrier.cluster.wait.acquire.aligned;" ::: "memory"); }

void mbarrier_init(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

void mbarrier_init_fenced(int barrier, int arrivals) {
  asm volatile("mbarrier.init.shared.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

void mbarrier_arrive(int barrier) { asm volatile("mbarrier.arrive.shared.b64 _, [%0];" ::"r"(barrier) : "memory"); }

void mbarrier_arrive_expect(int barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The braces make the label local to each inlined copy.
void mbarrier_wait(int barrier, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

// The braces make the label local to each inlined copy.
void mbarrier_poll(int barrier, int parity) {
  asm volatile("{ .reg .pred done; again: mbarrier.test_wait.parity.shared.b64 done, [%0], %1; @!done bra again; }"
               ::"r"(barrier), "r"(parity) : "memory");
}

u64 evict_first() {
  u64 policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
  return policy;
}

template <int Reading>
void tma_store_wait() { asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Reading) : "memory"); }

void async_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

void copy_async(int to, const char* from, bool valid) {
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(from), "r"(valid ? 16 : 0) : "memory");
}

void copy_async_arrive(int barrier) {
  asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(barrier) : "memory");
}

void launch_dependents() { asm volatile("griddepcontrol.launch_dependents;" ::: "memory"); }

void wait_for_previous() { asm volatile("griddepcontrol.wait;" ::: "memory"); }
