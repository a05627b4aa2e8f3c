/* A stand-in libnvidia-ml.so.1. Its state is the folder named by STAND_IN_GPUS: see gpus.py. */
#include <dirent.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef unsigned long long u64;
enum { OK = 0, INVALID = 2, NOT_SUPPORTED = 3, NOT_FOUND = 6, TOO_SMALL = 7, MOST = 256 };
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } Process;
typedef struct { unsigned pid; u64 time; unsigned busy, memory, encoder, decoder; } Sample;
typedef struct { unsigned gpu, memory; } Rates;
typedef struct { unsigned version, sensor; int degrees; } Temperature;
typedef struct { u64 total, free, used; } Memory;
typedef struct { unsigned version; u64 total, reserved, free, used; } MemoryV2;
typedef struct { char old_id[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } Pci;

static FILE *open_state(const char *name) {
  char path[4096];
  snprintf(path, sizeof path, "%s/%s", getenv("STAND_IN_GPUS"), name);
  return fopen(path, "r");
}

/* The number in the file "CARD.KEY", or in "driver.KEY" for a null card. */
static u64 get(void *card, const char *key) {
  char name[64];
  u64 value = 0;
  if (card) snprintf(name, sizeof name, "%d.%s", (int)(intptr_t)card - 1, key);
  else snprintf(name, sizeof name, "driver.%s", key);
  FILE *file = open_state(name);
  if (file) {
    if (fscanf(file, "%llu", &value) != 1) value = 0;
    fclose(file);
  }
  return value;
}

static int trouble(void *card) {
  while (get(card, "hang")) usleep(10000);
  return get(card, "error");
}
#define CHECK(card) do { int code = trouble(card); if (code) return code; } while (0)

/* Each file "use.CARD.PID" holds bytes, utilisation and whether it is graphics. As on a real card,
   they count only while the process lives. */
static unsigned users(void *card, int graphics, Process *found, u64 *used, unsigned *busy) {
  unsigned count = 0, pid, load;
  int index, is_graphics;
  u64 bytes;
  DIR *folder = opendir(getenv("STAND_IN_GPUS"));
  *used = get(card, "leaked"), *busy = 0;
  for (struct dirent *entry; folder && (entry = readdir(folder)) && count < MOST;) {
    if (sscanf(entry->d_name, "use.%d.%u", &index, &pid) != 2) continue;
    if (index != (intptr_t)card - 1 || kill(pid, 0)) continue;
    FILE *file = open_state(entry->d_name);
    if (!file) continue;
    if (fscanf(file, "%llu %u %d", &bytes, &load, &is_graphics) == 3) {
      *used += bytes, *busy += load;
      if (is_graphics == graphics || is_graphics == 2) /* 2 is both */
        found[count++] = /* its load rides in a field that hpd doesn't read */
            (Process){pid + get(NULL, "pid_offset"), get(NULL, "wsl") ? ~0ULL : bytes, load};
    }
    fclose(file);
  }
  if (folder) closedir(folder);
  return count;
}

static int list(void *card, int graphics, unsigned *room, Process *out) {
  Process found[MOST];
  u64 used;
  unsigned busy, given = *room;
  CHECK(card);
  *room = users(card, graphics, found, &used, &busy);
  if (*room > given) return TOO_SMALL;
  if (out) memcpy(out, found, *room * sizeof *out);
  return OK;
}

int nvmlInitWithFlags(unsigned flags) { return get(NULL, "init_error") ?: trouble(NULL); }
int nvmlShutdown(void) { return OK; }
const char *nvmlErrorString(int code) { return "stand-in error"; }
int nvmlDeviceGetCount_v2(unsigned *count) { CHECK(NULL); *count = get(NULL, "count"); return OK; }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, void **card) {
  *card = (void *)(intptr_t)(index + 1);
  return index < get(NULL, "count") ? trouble(*card) : INVALID;
}

int nvmlDeviceGetUUID(void *card, char *text, unsigned size) {
  snprintf(text, size, "GPU-%08d-0000-0000-0000-000000000000", (int)(intptr_t)card - 1);
  return trouble(card);
}

int nvmlDeviceGetName(void *card, char *text, unsigned size) {
  snprintf(text, size, "Stand-in %lluG", get(card, "total") >> 30);
  return trouble(card);
}

int nvmlDeviceGetPciInfo_v3(void *card, Pci *pci) {
  *pci = (Pci){.bus = get(card, "bus")};
  return trouble(card);
}

int nvmlDeviceGetMemoryInfo_v2(void *card, MemoryV2 *memory) {
  Process found[MOST];
  unsigned busy;
  CHECK(card);
  if (get(card, "unified") || get(NULL, "old")) return NOT_SUPPORTED;
  users(card, 0, found, &memory->used, &busy);
  memory->total = get(card, "total"), memory->reserved = get(card, "reserved");
  memory->free = memory->total - memory->reserved - memory->used;
  return OK;
}

int nvmlDeviceGetMemoryInfo(void *card, Memory *memory) {
  Process found[MOST];
  unsigned busy;
  CHECK(card);
  if (get(card, "unified")) return NOT_SUPPORTED;
  users(card, 0, found, &memory->used, &busy);
  memory->total = get(card, "total"), memory->used += get(card, "reserved");
  memory->free = memory->total - memory->used;
  return OK;
}

int nvmlDeviceGetUtilizationRates(void *card, Rates *rates) {
  Process found[MOST];
  u64 used;
  CHECK(card);
  if (get(card, "mig")) return NOT_SUPPORTED;
  users(card, 0, found, &used, &rates->gpu);
  if (rates->gpu > 100) rates->gpu = 100;
  return OK;
}

int nvmlDeviceGetTemperature(void *card, int sensor, unsigned *degrees) {
  CHECK(card);
  return !get(NULL, "new") && (*degrees = get(card, "temperature")) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetTemperatureV(void *card, Temperature *out) {
  CHECK(card);
  return get(NULL, "new") && (out->degrees = get(card, "temperature")) ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetComputeRunningProcesses_v3(void *card, unsigned *room, Process *out) {
  return list(card, 0, room, out);
}

int nvmlDeviceGetGraphicsRunningProcesses_v3(void *card, unsigned *room, Process *out) {
  return list(card, 1, room, out);
}

int nvmlDeviceGetProcessUtilization(void *card, Sample *out, unsigned *room, u64 since) {
  Process found[MOST];
  u64 used;
  unsigned busy, count = 0;
  CHECK(card);
  if (get(NULL, "wsl") || get(NULL, "old")) return NOT_SUPPORTED;
  if (!out) return *room = MOST, TOO_SMALL;
  for (int graphics = 0; graphics < 2; graphics++)
    for (unsigned at = users(card, graphics, found, &used, &busy); at-- && count < MOST;)
      out[count++] = (Sample){.pid = found[at].pid, .busy = found[at].gpu_instance};
  return (*room = count) ? OK : NOT_FOUND;
}

int nvmlDeviceGetComputeMode(void *card, int *mode) { *mode = get(card, "mode"); return trouble(card); }

int nvmlDeviceGetMigMode(void *card, unsigned *current, unsigned *pending) {
  *current = *pending = get(card, "mig");
  return *current ? OK : NOT_SUPPORTED;
}

int nvmlDeviceGetTopologyCommonAncestor(void *one, void *other, int *level) {
  *level = get(one, "switch") == get(other, "switch") ? 10 : 50;
  return OK;
}

int nvmlDeviceGetP2PStatus(void *one, void *other, int kind, int *status) {
  *status = get(one, "nvlink") && get(one, "nvlink") == get(other, "nvlink") ? 0 : 5;
  return OK;
}
