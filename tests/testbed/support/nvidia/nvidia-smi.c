// A stand-in for nvidia-smi, whose GPUs do what their scripts say (see script.h). It takes these arguments:
//
//   -L, --list-gpus
//   --query-gpu=FIELD,... --format=csv[,noheader][,nounits]
//   -i, --id=INDEX|UUID|ADDRESS,...
//   -l, --loop[=SECONDS]    -lms, --loop-ms=MILLISECONDS
//
// The real tool prints its errors on stdout, so this one does too. With no arguments this one prints a few fields as CSV
// in place of the real tool's table.

#include <errno.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <sys/prctl.h>
#include <time.h>
#include <unistd.h>

#include "driver.h"
#include "script.h"

#define MODEL "NVIDIA A100-SXM4-80GB"
#define MAX_FIELDS 32
#define DEFAULT_LOOP_MILLIS 5000
// An error names a GPU by an address whose domain has four digits, and a query by one whose domain has eight.
#define EXTRA_DOMAIN_DIGITS 4

// From the section RETURN VALUE of the tool's manual.
enum { INVALID_ARGUMENT = 2, NOT_FOUND = 6, FALLEN_OFF_THE_BUS = 15 };

enum Field { INDEX, NAME, UUID, ADDRESS, DRIVER, UTILIZATION, TRAFFIC, USED, FREE, TOTAL, ERRORS, MIG_MODE, FIELD_COUNT };

static const struct {
  const char* name;
  const char* unit;
} FIELDS[FIELD_COUNT] = {
    [INDEX] = {"index", NULL},
    [NAME] = {"name", NULL},
    [UUID] = {"uuid", NULL},
    [ADDRESS] = {"pci.bus_id", NULL},
    [DRIVER] = {"driver_version", NULL},
    [UTILIZATION] = {"utilization.gpu", "%"},
    [TRAFFIC] = {"utilization.memory", "%"},
    [USED] = {"memory.used", "MiB"},
    [FREE] = {"memory.free", "MiB"},
    [TOTAL] = {"memory.total", "MiB"},
    [ERRORS] = {"ecc.errors.uncorrected.volatile.total", NULL},
    [MIG_MODE] = {"mig.mode.current", NULL},
};

struct Request {
  enum Field fields[MAX_FIELDS];
  int field_count;
  bool lists;
  bool is_csv;
  bool omits_header;
  bool omits_units;
  char* ids;
  long loop_millis;
};

struct Gpu {
  int minor;
  // Among the GPUs that this process may open.
  int index;
  char address[32];
  char uuid[48];
  struct State state;
};

struct Gpus {
  struct Gpu all[MAX_GPUS];
  int count;
};

static _Noreturn void refuse_arguments(void) {
  puts("Invalid combination of input arguments. Please run 'nvidia-smi -h' for help.\n");
  exit(INVALID_ARGUMENT);
}

static _Noreturn void find_nothing(void) {
  puts("No devices were found");
  exit(NOT_FOUND);
}

static void parse_fields(char* list, struct Request* request) {
  for (const char* name = strtok(list, ","); name; name = strtok(NULL, ",")) {
    enum Field field = INDEX;
    while (field < FIELD_COUNT && strcmp(FIELDS[field].name, name) != 0) field++;
    if (field == FIELD_COUNT) {
      printf("Field \"%s\" is not a valid field to query.\n\n", name);
      exit(INVALID_ARGUMENT);
    }
    if (request->field_count == MAX_FIELDS) refuse_arguments();
    request->fields[request->field_count++] = field;
  }
}

static void parse_format(char* list, struct Request* request) {
  for (const char* word = strtok(list, ","); word; word = strtok(NULL, ",")) {
    if (strcmp(word, "csv") == 0) {
      request->is_csv = true;
    } else if (strcmp(word, "noheader") == 0) {
      request->omits_header = true;
    } else if (strcmp(word, "nounits") == 0) {
      request->omits_units = true;
    } else {
      refuse_arguments();
    }
  }
}

static long parse_period(const char* text) {
  char* end;
  const long period = strtol(text, &end, 10);
  if (*end != '\0' || period <= 0) refuse_arguments();
  return period;
}

static bool is_flag(const char* flag, const char* short_name, const char* long_name) {
  return strcmp(flag, short_name) == 0 || strcmp(flag, long_name) == 0;
}

static struct Request parse_arguments(int argc, char** argv) {
  struct Request request = {0};
  for (int position = 1; position < argc; position++) {
    char* value = argv[position];
    const char* flag = strsep(&value, "=");
    if (!value && position + 1 < argc && argv[position + 1][0] != '-') value = argv[++position];
    if (is_flag(flag, "-L", "--list-gpus") && !value) {
      request.lists = true;
    } else if (is_flag(flag, "-l", "--loop")) {
      request.loop_millis = value ? 1000 * parse_period(value) : DEFAULT_LOOP_MILLIS;
    } else if (is_flag(flag, "-lms", "--loop-ms") && value) {
      request.loop_millis = parse_period(value);
    } else if (is_flag(flag, "-i", "--id") && value) {
      request.ids = value;
    } else if (strcmp(flag, "--query-gpu") == 0 && value) {
      parse_fields(value, &request);
    } else if (strcmp(flag, "--format") == 0 && value) {
      parse_format(value, &request);
    } else {
      refuse_arguments();
    }
  }
  const bool queries = request.field_count > 0;
  if (queries != request.is_csv || (queries && request.lists)) refuse_arguments();
  if (!queries) {
    char usual[] = "index,name,utilization.gpu,memory.used,memory.total";
    parse_fields(usual, &request);
  }
  return request;
}

// An agent without root has no device files, and so fences nothing. The device cgroup also answers access(), which
// unlike open() does not make the kernel look for a driver.
static bool is_fenced_off(int minor) {
  char path[32];
  snprintf(path, sizeof path, DEVICE_FILE, minor);
  return access(path, R_OK | W_OK) != 0 && errno != ENOENT;
}

static struct Gpus find_gpus(void) {
  struct Gpus found = {0};
  for (int minor = 0; minor < MAX_GPUS; minor++) {
    struct Gpu gpu = {.minor = minor, .index = found.count};
    if (!read_agent_script(minor, &gpu.state)) break;
    if (gpu.state.is_absent || is_fenced_off(minor)) continue;
    snprintf(gpu.address, sizeof gpu.address, "00000000:%02X:00.0", 0x1A + minor);
    snprintf(gpu.uuid, sizeof gpu.uuid, "GPU-7e57bed0-0000-4000-8000-%012x", minor);
    found.all[found.count++] = gpu;
  }
  return found;
}

static bool is_named(const struct Gpu* gpu, const char* id) {
  char index[16];
  snprintf(index, sizeof index, "%d", gpu->index);
  return strcmp(id, index) == 0 || strcmp(id, gpu->uuid) == 0 || strcasecmp(id, gpu->address) == 0 ||
         strcasecmp(id, gpu->address + EXTRA_DOMAIN_DIGITS) == 0;
}

static struct Gpus select_gpus(const struct Gpus* found, char* ids) {
  struct Gpus selected = {0};
  for (const char* id = strtok(ids, ","); id; id = strtok(NULL, ",")) {
    int position = 0;
    while (position < found->count && !is_named(&found->all[position], id)) position++;
    if (position == found->count) find_nothing();
    if (selected.count == MAX_GPUS) refuse_arguments();
    selected.all[selected.count++] = found->all[position];
  }
  return selected;
}

static void sleep_millis(long millis) {
  const struct timespec period = {.tv_sec = millis / 1000, .tv_nsec = millis % 1000 * 1000000};
  nanosleep(&period, NULL);
}

// Returns false if the tool is to hang.
static bool try_to_read(struct Gpus* gpus) {
  for (int position = 0; position < gpus->count; position++) {
    struct Gpu* gpu = &gpus->all[position];
    read_agent_script(gpu->minor, &gpu->state);
    add_step_script(position, &gpu->state);
    if (gpu->state.crashes) {
      // No core file may land in a task's sandbox.
      prctl(PR_SET_DUMPABLE, 0);
      raise(SIGSEGV);
    }
    if (gpu->state.hangs) return false;
  }
  return true;
}

static void read_states(struct Gpus* gpus) {
  if (try_to_read(gpus)) return;
  sigset_t terminate, before;
  sigemptyset(&terminate);
  sigaddset(&terminate, SIGTERM);
  sigprocmask(SIG_BLOCK, &terminate, &before);
  while (!try_to_read(gpus)) sleep_millis(250);
  sigprocmask(SIG_SETMASK, &before, NULL);
}

// Like a training run: memory fills in the first rounds, and utilization dips while data is loaded.
static void make_up_use(struct Gpu* gpu, long round) {
  const long filled_quarters = round < 3 ? round + 1 : 4;
  const bool loads_data = (round + gpu->minor) % 11 == 10;
  gpu->state.used_memory_mib = (36000 + 7000 * (gpu->minor % 5)) * filled_quarters / 4;
  gpu->state.utilization_percent = (loads_data ? 30 : 78) + rand() % 22;
}

static void print_amount(long amount, const char* unit) {
  if (amount == NOT_AVAILABLE) {
    printf("[N/A]");
  } else if (unit) {
    printf("%ld %s", amount, unit);
  } else {
    printf("%ld", amount);
  }
}

static void print_value(const struct Gpu* gpu, enum Field field, bool omits_units) {
  const struct State* state = &gpu->state;
  const char* unit = omits_units ? NULL : FIELDS[field].unit;
  const bool has_memory = state->used_memory_mib != NOT_AVAILABLE;
  const bool asks_the_device = field >= UTILIZATION;
  if (asks_the_device && (state->is_lost || state->is_absent)) {
    printf("[GPU is lost]");
    return;
  }
  if (state->is_denied && (field == USED || field == FREE || field == TOTAL)) {
    printf("[Insufficient Permissions]");
    return;
  }
  switch (field) {
    case INDEX: print_amount(gpu->index, unit); break;
    case NAME: printf(MODEL); break;
    case UUID: printf("%s", gpu->uuid); break;
    case ADDRESS: printf("%s", gpu->address); break;
    case DRIVER: printf(DRIVER_VERSION); break;
    case UTILIZATION:
    case TRAFFIC: print_amount(state->is_mig ? NOT_AVAILABLE : state->utilization_percent, unit); break;
    case USED: print_amount(state->used_memory_mib, unit); break;
    case FREE: print_amount(has_memory ? TOTAL_MEMORY_MIB - state->used_memory_mib : NOT_AVAILABLE, unit); break;
    case TOTAL: print_amount(has_memory ? TOTAL_MEMORY_MIB : NOT_AVAILABLE, unit); break;
    case ERRORS: print_amount(state->uncorrected_errors, unit); break;
    case MIG_MODE: printf(state->is_mig ? "Enabled" : "Disabled"); break;
    case FIELD_COUNT: break;
  }
}

static void print_header(const struct Request* request) {
  for (int column = 0; column < request->field_count; column++) {
    const enum Field field = request->fields[column];
    printf("%s%s", column > 0 ? ", " : "", FIELDS[field].name);
    if (FIELDS[field].unit) printf(" [%s]", FIELDS[field].unit);
  }
  putchar('\n');
}

static void print_row(const struct Gpu* gpu, const struct Request* request) {
  if (request->lists) {
    printf("GPU %d: " MODEL " (UUID: %s)\n", gpu->index, gpu->uuid);
    return;
  }
  for (int column = 0; column < request->field_count; column++) {
    if (column > 0) printf(", ");
    print_value(gpu, request->fields[column], request->omits_units);
  }
  putchar('\n');
}

// A GPU that is lost at the start ends the tool. A GPU that is lost later keeps its row.
static void require_handles(const struct Gpus* gpus) {
  for (int position = 0; position < gpus->count; position++) {
    const struct Gpu* gpu = &gpus->all[position];
    if (gpu->state.is_lost || gpu->state.is_absent) {
      printf("Unable to determine the device handle for GPU %s: GPU is lost.  Reboot the system to recover this GPU\n\n",
             gpu->address + EXTRA_DOMAIN_DIGITS);
      exit(FALLEN_OFF_THE_BUS);
    }
  }
}

int main(int argc, char** argv) {
  const struct Request request = parse_arguments(argc, argv);
  const struct Gpus found = find_gpus();
  struct Gpus gpus = request.ids ? select_gpus(&found, request.ids) : found;
  if (gpus.count == 0) find_nothing();
  srand(getpid());

  read_states(&gpus);
  require_handles(&gpus);
  if (!request.lists && !request.omits_header) print_header(&request);
  for (long round = 0;; round++) {
    for (int position = 0; position < gpus.count; position++) {
      struct Gpu* gpu = &gpus.all[position];
      if (gpu->state.is_lively && request.loop_millis > 0) make_up_use(gpu, round);
      print_row(gpu, &request);
    }
    if (fflush(stdout) != 0 || request.loop_millis == 0) return 0;
    sleep_millis(request.loop_millis);
    read_states(&gpus);
  }
}
