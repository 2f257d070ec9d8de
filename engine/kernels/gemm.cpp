#include "engine/kernels/gemm.h"

#include <fmt/core.h>
#include <omp.h>

#include <dnnl.hpp>

#include "common/error.h"
#include "engine/kernels/cpu_kernels.h"

// oneDNN exports this twin of dnnl_sgemm, but leaves it out of its header.
extern "C" dnnl_status_t dnnl_gemm_bf16bf16f32(char transpose_a, char transpose_b, dnnl_dim_t m, dnnl_dim_t n,
                                               dnnl_dim_t k, float alpha, const uint16_t* a,
                                               dnnl_dim_t a_stride, const uint16_t* b, dnnl_dim_t b_stride,
                                               float beta, float* c, dnnl_dim_t c_stride);

namespace lockstep::engine::cpu {
namespace {

bool has_isa(dnnl::cpu_isa isa) {
  const auto bits = static_cast<unsigned>(isa);
  return (static_cast<unsigned>(dnnl::get_effective_cpu_isa()) & bits) == bits;
}

// Keeps a product on the calling thread unless it is long enough to repay waking the others. On a busy
// machine that can take a whole time slice.
class ThreadLimit {
 public:
  explicit ThreadLimit(GemmShape shape) {
    if (shape.m * shape.n * shape.k < kParallelGemm) omp_set_num_threads(1);
  }
  ~ThreadLimit() { omp_set_num_threads(threads_); }
  ThreadLimit(const ThreadLimit&) = delete;
  ThreadLimit& operator=(const ThreadLimit&) = delete;

 private:
  static constexpr int64_t kParallelGemm = int64_t{1} << 24;
  int threads_ = omp_get_max_threads();
};

template <typename T>
dnnl::memory::desc describe(Operand<T> x, int64_t rows, int64_t columns) {
  using Type = dnnl::memory::data_type;
  using Dims = dnnl::memory::dims;
  return {Dims{rows, columns}, std::is_same_v<T, float> ? Type::f32 : Type::bf16,
          x.transposed ? Dims{1, x.stride} : Dims{x.stride, 1}};
}

// oneDNN 3 dropped the separate operation descriptor.
dnnl::matmul make_matmul(const dnnl::engine& engine, const dnnl::memory::desc& a, const dnnl::memory::desc& b,
                         const dnnl::memory::desc& c, const dnnl::primitive_attr& attributes) {
#if DNNL_VERSION_MAJOR >= 3
  return {dnnl::matmul::primitive_desc(engine, a, b, c, attributes)};
#else
  return {dnnl::matmul::primitive_desc(dnnl::matmul::desc(a, b, c), attributes, engine)};
#endif
}

}  // namespace

bool has_bf16_matmul() {
  static const bool has = has_isa(dnnl::cpu_isa::avx512_core_bf16);
  return has;
}

bool multiplies_as_bf16(DType dtype, int64_t multiplications) {
  return dtype == DType::kBF16 && multiplications >= kSmallGemm && has_bf16_matmul();
}

std::string matmul_library() {
  const dnnl_version_t* version = dnnl_version();
  return fmt::format("oneDNN {}.{}.{}", version->major, version->minor, version->patch);
}

template <typename T>
void primitive_gemm(GemmShape shape, Operand<T> a, Operand<T> b, float* c, int64_t c_stride,
                    bool accumulate) {
  thread_local const dnnl::engine engine(dnnl::engine::kind::cpu, 0);
  thread_local dnnl::stream stream(engine);
  const dnnl::memory left(describe(a, shape.m, shape.k), engine, const_cast<T*>(a.data));
  const dnnl::memory right(describe(b, shape.k, shape.n), engine, const_cast<T*>(b.data));
  const dnnl::memory out(describe(Operand<float>{c, c_stride}, shape.m, shape.n), engine, c);
  dnnl::post_ops post_ops;
  if (accumulate) post_ops.append_sum();
  dnnl::primitive_attr attributes;
  attributes.set_post_ops(post_ops);
  // oneDNN caches primitives by their description.
  make_matmul(engine, left.get_desc(), right.get_desc(), out.get_desc(), attributes)
      .execute(stream, {{DNNL_ARG_SRC, left}, {DNNL_ARG_WEIGHTS, right}, {DNNL_ARG_DST, out}});
  stream.wait();
}

template void primitive_gemm(GemmShape, Operand<float>, Operand<float>, float*, int64_t, bool);

void gemm(GemmShape shape, Operand<double> a, Operand<double> b, double* c, int64_t c_stride,
          bool accumulate) {
  const ThreadLimit limit(shape);
  eigen_gemm(shape, a, b, c, c_stride, accumulate);
}

void gemm(GemmShape shape, Operand<float> a, Operand<float> b, float* c, int64_t c_stride, bool accumulate) {
  const ThreadLimit limit(shape);
  if (shape.m * shape.n * shape.k < kSmallGemm) return eigen_gemm(shape, a, b, c, c_stride, accumulate);
  LOCKSTEP_CHECK(dnnl_sgemm(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', shape.m, shape.n, shape.k, 1,
                            a.data, a.stride, b.data, b.stride, accumulate ? 1 : 0, c,
                            c_stride) == dnnl_success);
}

void gemm(GemmShape shape, Operand<uint16_t> a, Operand<uint16_t> b, float* c, int64_t c_stride,
          bool accumulate) {
  const ThreadLimit limit(shape);
  static const bool has_amx = has_isa(dnnl::cpu_isa::avx512_core_amx);
  if (has_amx) return primitive_gemm(shape, a, b, c, c_stride, accumulate);
  // Unlike the primitive, it compiles nothing for each new shape, and experts' shapes change with every step.
  LOCKSTEP_CHECK(dnnl_gemm_bf16bf16f32(a.transposed ? 'T' : 'N', b.transposed ? 'T' : 'N', shape.m, shape.n,
                                       shape.k, 1, a.data, a.stride, b.data, b.stride, accumulate ? 1 : 0, c,
                                       c_stride) == dnnl_success);
}

}  // namespace lockstep::engine::cpu
