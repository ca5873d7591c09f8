#include "script.h"

#include <errno.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define MAX_LINE 256

static bool parse_amount(const char* word, long* amount) {
  if (strcmp(word, "N/A") == 0) {
    *amount = NOT_AVAILABLE;
    return true;
  }
  char* end;
  *amount = strtol(word, &end, 10);
  return *end == '\0';
}

static bool has_ended(long pid) { return kill(pid, 0) != 0 && errno == ESRCH; }

static void apply_line(char* line, struct State* state) {
  long amounts[2] = {0, 0};
  int amount_count = 0;
  long owner = 0;
  for (const char* word = strtok(line, " \n"); word; word = strtok(NULL, " \n")) {
    if (amount_count < 2 && parse_amount(word, &amounts[amount_count])) {
      amount_count++;
    } else if (strcmp(word, "lively") == 0) {
      state->is_lively = true;
    } else if (strcmp(word, "mig") == 0) {
      state->is_mig = true;
    } else if (strcmp(word, "denied") == 0) {
      state->is_denied = true;
    } else if (strcmp(word, "lost") == 0) {
      state->is_lost = true;
    } else if (strcmp(word, "absent") == 0) {
      state->is_absent = true;
    } else if (strcmp(word, "hang") == 0) {
      state->hangs = true;
    } else if (strcmp(word, "crash") == 0) {
      state->crashes = true;
    } else if (sscanf(word, "pid=%ld", &owner) != 1 && sscanf(word, "errors=%ld", &state->uncorrected_errors) != 1) {
      fprintf(stderr, "a pretend GPU's script has the unknown word \"%s\"; script.h lists the words\n", word);
      exit(255);
    }
  }
  if (amount_count > 0 && !(owner > 0 && has_ended(owner))) {
    state->utilization_percent = amounts[0];
    state->used_memory_mib = amounts[1];
    state->is_lively = false;
  }
}

// Applies the file's line at `position`, or else its last line. Returns false if there is no such file.
static bool apply_file(const char* folder, const char* name, int position, struct State* state) {
  char path[PATH_MAX + MAX_LINE];
  snprintf(path, sizeof path, "%s/%s", folder, name);
  FILE* file = fopen(path, "r");
  if (!file) return false;
  char line[MAX_LINE] = "";
  for (int number = 0; number <= position; number++) {
    if (!fgets(line, sizeof line, file)) break;
  }
  fclose(file);
  apply_line(line, state);
  return true;
}

static const char* own_folder(void) {
  static char folder[PATH_MAX];
  if (!folder[0] && readlink("/proc/self/exe", folder, sizeof folder - 1) > 0) *strrchr(folder, '/') = '\0';
  return folder;
}

bool read_agent_script(int minor, struct State* state) {
  char name[32];
  snprintf(name, sizeof name, "../scripts/%d", minor);
  *state = (struct State){0};
  return apply_file(own_folder(), name, 0, state);
}

void add_step_script(int position, struct State* state) {
  const char* sandbox = getenv("MESOS_SANDBOX");
  if (!sandbox) return;
  // The step's $MESOS_SANDBOX is a folder in the executor's, and either of the two may run the tool.
  if (!apply_file(sandbox, "gpujob-work/gpu-use", position, state)) apply_file(sandbox, "gpu-use", position, state);
}
