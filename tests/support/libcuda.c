/* A stand-in libcuda.so.1 that, like the real one, refuses calls until cuInit. */
static int initialised;
int cuInit(unsigned flags) { initialised = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return initialised ? 0 : 3; }
