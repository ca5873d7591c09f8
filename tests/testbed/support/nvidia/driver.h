// What the parts of the stand-in for NVIDIA's driver agree on.

#define DRIVER_VERSION "580.65.06"
#define MAX_GPUS 16
// The number is the GPU's minor number, which is also its index on the whole machine.
#define DEVICE_FILE "/dev/nvidia%d"
