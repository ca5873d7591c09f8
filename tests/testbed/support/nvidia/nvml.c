// A libnvidia-ml.so.1 with the six calls that Mesos makes. The machine has one GPU for each device file.

#include <stdint.h>
#include <stdio.h>
#include <unistd.h>

#include "driver.h"

enum { SUCCESS = 0, INVALID_ARGUMENT = 2, INSUFFICIENT_SIZE = 7 };

static unsigned count_gpus(void) {
  int count = 0;
  for (; count < MAX_GPUS; count++) {
    char path[32];
    snprintf(path, sizeof path, DEVICE_FILE, count);
    if (access(path, F_OK) != 0) break;
  }
  return count;
}

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlSystemGetDriverVersion(char* version, unsigned size) {
  if (size < sizeof DRIVER_VERSION) return INSUFFICIENT_SIZE;
  snprintf(version, size, "%s", DRIVER_VERSION);
  return SUCCESS;
}

int nvmlDeviceGetCount(unsigned* count) {
  *count = count_gpus();
  return SUCCESS;
}

// A handle is as large as a pointer, and is the index plus one so that none is null.
int nvmlDeviceGetHandleByIndex(unsigned index, uintptr_t* handle) {
  if (index >= count_gpus()) return INVALID_ARGUMENT;
  *handle = index + 1;
  return SUCCESS;
}

int nvmlDeviceGetMinorNumber(uintptr_t handle, unsigned* minor) {
  *minor = handle - 1;
  return SUCCESS;
}

const char* nvmlErrorString(int code) { return code == INSUFFICIENT_SIZE ? "Insufficient Size" : "Invalid Argument"; }
