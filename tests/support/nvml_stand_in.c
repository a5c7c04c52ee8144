// A libnvidia-ml.so.1 that knows nothing itself. Every call looks its answer up in the file
// `answers` beside the library, which nvml.py writes: one "Call@subject status values" a line.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum {
    HANG = -1,
    SUCCESS = 0,
    UNINITIALIZED = 1,
    NOT_SUPPORTED = 3,
    NOT_FOUND = 6,
    INSUFFICIENT_SIZE = 7,
    TIMEOUT = 10,
};
enum { LINE = 4096, POLL_MS = 20, XID_EVENTS = 8, MOST_CARDS = 64 };

typedef unsigned long long u64;
// A handle is a number, never an address: a card's index + 1, plus 1000 * (MIG instance + 1).
typedef uintptr_t device;
#define SYSTEM 0

typedef struct { u64 total, free, used; } memory_v1;
typedef struct { unsigned version; u64 total, reserved, free, used; } memory_v2;
typedef struct { char short_id[16]; unsigned domain, bus, device, id, subsystem; char bus_id[32]; } pci;
typedef struct { unsigned pid; u64 memory; unsigned gpu_instance, compute_instance; } process;
typedef struct { device source; u64 type, data; unsigned gpu_instance, compute_instance; } event;
typedef struct { unsigned next; char registered[MOST_CARDS + 1]; } event_set;

static _Atomic int sessions;
// A thread left over from an earlier test must not end a session that this test began.
static _Thread_local int own_sessions;

static int read_answer(const char *call, device subject, char values[LINE]) {
    Dl_info self;
    char path[LINE], key[128], line[LINE];
    dladdr((void *)read_answer, &self);
    int folder_length = strrchr(self.dli_fname, '/') - self.dli_fname;
    snprintf(path, sizeof path, "%.*s/answers", folder_length, self.dli_fname);
    int key_length = snprintf(key, sizeof key, "%s@%lu ", call, subject);

    int status = NOT_SUPPORTED;
    FILE *file = fopen(path, "re");
    while (file && fgets(line, sizeof line, file)) {
        if (strncmp(line, key, key_length) == 0) {
            char *rest;
            line[strcspn(line, "\n")] = '\0';
            status = strtol(line + key_length, &rest, 10);
            strcpy(values, rest + 1);
            break;
        }
    }
    if (file) fclose(file);
    return status;
}

static int answer(const char *call, device subject, char values[LINE]) {
    if (sessions == 0 && strcmp(call, "Init") != 0) return UNINITIALIZED;
    int status;
    while ((status = read_answer(call, subject, values)) == HANG) usleep(POLL_MS * 1000);
    return status;
}

static int scan(const char *call, device subject, const char *format, ...) {
    char values[LINE];
    int status = answer(call, subject, values);
    if (status == SUCCESS) {
        va_list outputs;
        va_start(outputs, format);
        vsscanf(values, format, outputs);
        va_end(outputs);
    }
    return status;
}

static int text(const char *call, device subject, char *output, unsigned size) {
    char values[LINE];
    int status = answer(call, subject, values);
    if (status != SUCCESS) return status;
    if (strlen(values) >= size) return INSUFFICIENT_SIZE;
    strcpy(output, values);
    return SUCCESS;
}

int nvmlInitWithFlags(unsigned flags) {
    int status = scan("Init", SYSTEM, "");
    if (status == SUCCESS) sessions++, own_sessions++;
    return status;
}

int nvmlShutdown(void) {
    if (own_sessions == 0) return UNINITIALIZED;
    sessions--, own_sessions--;
    return SUCCESS;
}

const char *nvmlErrorString(int status) { return "Unknown Error"; }

int nvmlSystemGetDriverVersion(char *version, unsigned size) {
    return text("DriverVersion", SYSTEM, version, size);
}
int nvmlSystemGetCudaDriverVersion(int *version) {
    return scan("CudaDriverVersion", SYSTEM, "%d", version);
}
int nvmlSystemGetCudaDriverVersion_v2(int *version) {
    return scan("CudaDriverVersion_v2", SYSTEM, "%d", version);
}
int nvmlDeviceGetCount_v2(unsigned *count) { return scan("Count", SYSTEM, "%u", count); }

int nvmlDeviceGetHandleByIndex_v2(unsigned index, device *handle) {
    *handle = index + 1;
    return scan("Handle", *handle, "");
}

int nvmlDeviceGetHandleByUUID(const char *uuid, device *handle) {
    int status = scan(uuid, SYSTEM, "%lu", handle);
    if (status == NOT_SUPPORTED) return NOT_FOUND;
    return status == SUCCESS ? scan("Handle", *handle, "") : status;
}

int nvmlDeviceGetMigDeviceHandleByIndex(device card, unsigned index, device *handle) {
    *handle = card + 1000 * (index + 1);
    int status = scan("Handle", *handle, "");
    return status == NOT_SUPPORTED ? NOT_FOUND : status;
}

#define NUMBER(call, type, format) \
    int nvmlDeviceGet##call(device d, type *value) { return scan(#call, d, format, value); }
NUMBER(Index, unsigned, "%u")
NUMBER(MemoryBusWidth, unsigned, "%u")
NUMBER(NumGpuCores, unsigned, "%u")
NUMBER(MaxPcieLinkGeneration, unsigned, "%u")
NUMBER(CurrPcieLinkWidth, unsigned, "%u")
NUMBER(MaxPcieLinkWidth, unsigned, "%u")
NUMBER(PowerUsage, unsigned, "%u")
NUMBER(EnforcedPowerLimit, unsigned, "%u")
NUMBER(PowerManagementLimit, unsigned, "%u")
NUMBER(MaxMigDeviceCount, unsigned, "%u")
NUMBER(TotalEnergyConsumption, u64, "%llu")
NUMBER(CurrentClocksEventReasons, u64, "%llu")
NUMBER(CurrentClocksThrottleReasons, u64, "%llu")

int nvmlDeviceGetName(device d, char *name, unsigned size) { return text("Name", d, name, size); }
int nvmlDeviceGetUUID(device d, char *uuid, unsigned size) { return text("UUID", d, uuid, size); }

int nvmlDeviceGetCudaComputeCapability(device d, int *major, int *minor) {
    return scan("CudaComputeCapability", d, "%d.%d", major, minor);
}
int nvmlDeviceGetMigMode(device d, unsigned *current, unsigned *pending) {
    return scan("MigMode", d, "%u %u", current, pending);
}
int nvmlDeviceGetUtilizationRates(device d, unsigned rates[2]) {
    return scan("UtilizationRates", d, "%u %u", &rates[0], &rates[1]);
}
int nvmlDeviceGetTemperature(device d, int sensor, unsigned *celsius) {
    return scan("Temperature", d, "%u", celsius);
}
int nvmlDeviceGetTemperatureV(device d, unsigned version_sensor_celsius[3]) {
    return scan("TemperatureV", d, "%u", &version_sensor_celsius[2]);
}
int nvmlDeviceGetPcieThroughput(device d, int is_received, unsigned *kilobytes) {
    return scan("PcieThroughput", d, is_received ? "%u" : "%*u %u", kilobytes);
}
int nvmlDeviceGetMaxClockInfo(device d, int clock, unsigned *mhz) {
    const int memory_clock = 2;
    return clock == memory_clock ? scan("MaxClockInfo", d, "%u", mhz) : NOT_SUPPORTED;
}

int nvmlDeviceGetMemoryInfo_v2(device d, memory_v2 *m) {
    return scan("MemoryInfo_v2", d, "%llu %llu %llu %llu", &m->total, &m->reserved, &m->free, &m->used);
}
int nvmlDeviceGetMemoryInfo(device d, memory_v1 *m) {
    return scan("MemoryInfo", d, "%llu %llu %llu", &m->total, &m->free, &m->used);
}

int nvmlDeviceGetPciInfo_v3(device d, pci *info) {
    int status = scan("PciInfo", d, "%u", &info->bus);
    sprintf(info->short_id, "0000:%02X:00.0", info->bus & 0xff);
    sprintf(info->bus_id, "00000000:%02X:00.0", info->bus & 0xff);
    return status;
}

static int running(const char *call, device d, unsigned *count, process *processes) {
    char values[LINE];
    int status = answer(call, d, values), length;
    if (status != SUCCESS) return status;
    unsigned room = *count;
    process found = {.gpu_instance = -1, .compute_instance = -1};
    *count = 0;
    for (char *rest = values; sscanf(rest, "%u %llu%n", &found.pid, &found.memory, &length) == 2;
         rest += length) {
        if (*count < room) processes[*count] = found;
        ++*count;
    }
    return *count > room ? INSUFFICIENT_SIZE : SUCCESS;
}

int nvmlDeviceGetComputeRunningProcesses_v3(device d, unsigned *count, process *processes) {
    return running("ComputeRunningProcesses", d, count, processes);
}
int nvmlDeviceGetGraphicsRunningProcesses_v3(device d, unsigned *count, process *processes) {
    return running("GraphicsRunningProcesses", d, count, processes);
}

int nvmlDeviceGetSupportedEventTypes(device d, u64 *types) {
    *types = XID_EVENTS;
    return scan("RegisterEvents", d, "");
}

// A new set starts after the Xids already raised: the driver does not replay them.
int nvmlEventSetCreate(event_set **set) {
    unsigned raised;
    int status = scan("EventSetCreate", SYSTEM, "%u", &raised);
    if (status == SUCCESS) {
        *set = calloc(1, sizeof **set);
        (*set)->next = raised;
    }
    return status;
}

int nvmlDeviceRegisterEvents(device d, u64 types, event_set *set) {
    int status = scan("RegisterEvents", d, "");
    if (status == SUCCESS && d <= MOST_CARDS) set->registered[d] = (types & XID_EVENTS) != 0;
    return status;
}

int nvmlEventSetWait_v2(event_set *set, event *found, unsigned timeout_ms) {
    *found = (event){.type = XID_EVENTS, .gpu_instance = -1, .compute_instance = -1};
    for (unsigned waited = 0;; waited += POLL_MS) {
        int status = scan("EventSetWait", SYSTEM, "");
        if (status != SUCCESS) return status;
        while (scan("Xid", set->next, "%lu %llu", &found->source, &found->data) == SUCCESS) {
            set->next++;
            if (set->registered[found->source]) return SUCCESS;
        }
        if (waited >= timeout_ms) return TIMEOUT;
        usleep(POLL_MS * 1000);
    }
}

int nvmlEventSetFree(event_set *set) {
    free(set);
    return SUCCESS;
}
