// A libcuda.so.1 that only says which one it is. The compiler's command line defines ORIGIN and CUDA_VERSION.

int cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return 0;
}

const char* testbed_origin(void) { return ORIGIN; }
