/* A stand-in libcuda.so.1 that, like the real one, refuses calls until cuInit.
 * It has enough for NVIDIA's runtime to get as far as cuInit, and no further.
 * Each process that loads it or calls cuInit adds a line to the file that STAND_IN_CUDA_LOG names. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum { SUCCESS = 0, NOT_INITIALIZED = 3, NOT_SUPPORTED = 801 };
static int initialised;

static void record(const char *event) {
  const char *path = getenv("STAND_IN_CUDA_LOG");
  FILE *log = path ? fopen(path, "a") : NULL;
  if (log) {
    fprintf(log, "%s %d\n", event, getpid());
    fclose(log);
  }
}

__attribute__((constructor)) static void loaded(void) { record("load"); }
static int anything_else(void) { return initialised ? NOT_SUPPORTED : NOT_INITIALIZED; }

int cuInit(unsigned flags) { record("cuInit"); initialised = 1; return SUCCESS; }
int cuDeviceGetCount(int *count) { *count = 1; return initialised ? SUCCESS : NOT_INITIALIZED; }
int cuDriverGetVersion(int *version) { *version = 13000; return SUCCESS; }

/* The runtime finds every function through this. */
int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long flags,
                        int *status) {
  void *self = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_NOLOAD);
  void *found = dlsym(self, name);
  *function = found ? found : (void *)anything_else;
  if (status) *status = 0;
  return SUCCESS;
}

int cuGetProcAddress(const char *name, void **function, int version, unsigned long flags) {
  return cuGetProcAddress_v2(name, function, version, flags, NULL);
}
