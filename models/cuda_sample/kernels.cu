// A small GPU library to link against: RMS normalisation, unrolled for each width as such libraries are.
#include "kernels.h"

namespace {

constexpr int kWarp = 32;

// One warp normalises one row, which it holds in registers.
template <int kPerLane>
__global__ void rms_norm_kernel(float* rows) {
  float* row = rows + blockIdx.x * kPerLane * kWarp + threadIdx.x;
  float values[kPerLane];
  float squares = 0;
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) {
    values[i] = row[i * kWarp];
    squares += values[i] * values[i];
  }
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    squares += __shfl_xor_sync(0xffffffff, squares, distance);
  }
  const float scale = rsqrtf(squares / (kPerLane * kWarp));
#pragma unroll
  for (int i = 0; i < kPerLane; ++i) row[i * kWarp] = values[i] * scale;
}

}  // namespace

cudaError_t rms_norm(float* rows, int count, int width) {
  switch (width) {
    case 256: rms_norm_kernel<8><<<count, kWarp>>>(rows); break;
    case 512: rms_norm_kernel<16><<<count, kWarp>>>(rows); break;
    case 768: rms_norm_kernel<24><<<count, kWarp>>>(rows); break;
    case 1024: rms_norm_kernel<32><<<count, kWarp>>>(rows); break;
    default: return cudaErrorInvalidValue;
  }
  return cudaGetLastError();
}
