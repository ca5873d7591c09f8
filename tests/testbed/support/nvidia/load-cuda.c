// Loads libcuda.so.1 as the CUDA runtime does, and prints which one it got, or else the loader's error.

#include <dlfcn.h>
#include <stdio.h>

int main(void) {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  const char* (*origin)(void) = library ? dlsym(library, "testbed_origin") : NULL;
  if (!origin) {
    puts(dlerror());
    return 1;
  }
  printf("%s driver\n", origin());
  return 0;
}
