#include "ggml.h"

#ifdef GGML_DOES_NOT_COMPILE
int ggml_broken = ggml_never_declared;
#endif

#ifdef _OPENMP
__attribute__((constructor)) static void ggml_start_threads(void) {
    static volatile int started;
#pragma omp parallel
    started = 1;
}
#endif

#ifdef GGML_USE_CUDA
int ggml_devices(struct ggml_device *devices) { return ggml_cuda_devices(devices); }
const char *ggml_features(void) { return ggml_cuda_features(); }
#else
int ggml_devices(struct ggml_device *devices) { return 0; }
const char *ggml_features(void) { return "CPU : REPACK = 1 |"; }
#endif
