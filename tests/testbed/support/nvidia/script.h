// What a pretend GPU is doing, as a test or a step has scripted it.
//
// A GPU's script is a line of words:
//
//   87 9000     The utilization in percent, and the memory in use in MiB. Either may be N/A
//   pid=123     The two numbers hold only while this process lives, as a real GPU's use ends with its process
//   lively      A tool that loops sees use that varies. A single query sees none, so the GPU counts as free
//   mig         MIG mode, in which there is no utilization
//   denied      The tool may not read the memory, as for a GPU in MIG mode in a container
//   errors=2    Uncorrected memory errors
//   lost        The GPU has fallen off the bus
//   absent      The driver does not know the GPU
//   hang        The tool says nothing, and puts off SIGTERM, until the word is gone
//   crash       The tool dies of SIGSEGV
//
// The agent's script for GPU N is the file ../scripts/N, seen from the tool's folder. A step adds to that with the file
// gpu-use in its $MESOS_SANDBOX. That file has a line for each GPU that the tool is asked about, and its last line also
// holds for the rest.

#include <stdbool.h>

#define NOT_AVAILABLE (-1)
#define TOTAL_MEMORY_MIB 81920

struct State {
  long utilization_percent;
  long used_memory_mib;
  long uncorrected_errors;
  bool is_lively;
  bool is_mig;
  bool is_denied;
  bool is_lost;
  bool is_absent;
  bool hangs;
  bool crashes;
};

// Returns false if the machine has no such GPU.
bool read_agent_script(int minor, struct State* state);

// `position` counts among the GPUs that the tool is asked about.
void add_step_script(int position, struct State* state);
