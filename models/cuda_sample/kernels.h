#pragma once
#include <cuda_runtime_api.h>

// Scales each of `count` rows in device memory to a root mean square of 1.
cudaError_t rms_norm(float* rows, int count, int width);
