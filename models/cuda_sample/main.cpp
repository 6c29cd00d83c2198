// Normalises rows on the GPU and checks them on the host. With -DWITH_CURAND, cuRAND draws the rows.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <vector>

#include "kernels.h"
#ifdef WITH_CURAND
#include <curand.h>
#endif

static void check(int status, const char* what) {
  if (status == 0) return;
  std::fprintf(stderr, "%s failed with status %d\n", what, status);
  std::exit(1);
}

int main() {
  const int count = 64, width = 768;
  std::vector<float> host(count * width);
  const size_t bytes = host.size() * sizeof(float);
  float* rows;
  check(cudaMalloc(reinterpret_cast<void**>(&rows), bytes), "cudaMalloc");
#ifdef WITH_CURAND
  curandGenerator_t generator;
  check(curandCreateGenerator(&generator, CURAND_RNG_PSEUDO_PHILOX4_32_10), "curandCreateGenerator");
  check(curandGenerateNormal(generator, rows, host.size(), 0, 3), "curandGenerateNormal");
#else
  for (size_t i = 0; i < host.size(); ++i) host[i] = i % 7;
  check(cudaMemcpy(rows, host.data(), bytes, cudaMemcpyHostToDevice), "the copy to the GPU");
#endif
  check(rms_norm(rows, count, width), "rms_norm");
  check(cudaMemcpy(host.data(), rows, bytes, cudaMemcpyDeviceToHost), "the copy from the GPU");
  double squares = 0;
  for (float value : host) squares += value * value;
  const double rms = std::sqrt(squares / host.size());
  std::printf("root mean square %.4f\n", rms);
  return std::abs(rms - 1) < 1e-3 ? 0 : 1;
}
