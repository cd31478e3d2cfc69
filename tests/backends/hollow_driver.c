// A libcuda for an H100 whose memory is the host's. It runs no kernel, and prints the work that it is given.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SAY(...) (printf(__VA_ARGS__), fflush(stdout), 0)

typedef struct {
    unsigned grid[3], block[3], shared_bytes;
    size_t stream;
    void* attributes;
    unsigned attribute_count;
} Config;

enum { MULTIPROCESSORS = 16, MAJOR = 75, SHARED_LIMIT = 97, INVALID_VALUE = 1 };

static int succeed() { return 0; }

int cuDriverGetVersion(int* version) { return *version = 13000, 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "hollow H100"), 0; }
int cuDeviceGetAttribute(int* value, int which) {
    return *value = which == MAJOR ? 9 : which == SHARED_LIMIT ? 227 << 10 : which == MULTIPROCESSORS ? 132 : 0, 0;
}
int cuStreamCreate(size_t* stream) { return *stream = 77, 0; }

int cuMemGetInfo(size_t* available, size_t* total) { return *available = *total = 80ull << 30, 0; }
int cuMemAlloc(void** address, size_t size) { return posix_memalign(address, 256, size); }
int cuMemHostAlloc(void** address, size_t size) { return cuMemAlloc(address, size); }
int cuMemFree(void* address) { return free(address), 0; }
int cuMemsetD8Async(void* to, unsigned char byte, size_t size) { return memset(to, byte, size), 0; }
int cuMemcpyDtoH(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoHAsync(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyHtoDAsync(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }

int cuModuleGetFunction(char** function, void* module, char* name) { return *function = strdup(name), 0; }
int cuModuleGetGlobal(void** address, size_t* size) {
    static int launch_shape[2] = {128, 0};
    return *address = launch_shape, *size = sizeof launch_shape, 0;
}
int cuTensorMapEncodeTiled(size_t map, int type, int rank, size_t address) { return map % 64 || address % 16 ? INVALID_VALUE : 0; }

int cuLaunchKernelEx(Config* config, char* name) {
    return SAY("%s on %zu%s\n", name, config->stream, config->attribute_count ? ", early" : "");
}
int cuEventRecord(void* event, size_t stream) { return SAY("mark %zu\n", stream); }
int cuStreamWaitEvent(size_t stream) { return SAY("hold %zu\n", stream); }
int cuGraphLaunch(void* graph, size_t stream) { return SAY("graph on %zu\n", stream); }

// Whatever is not defined above succeeds.
int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* status) {
    *function = strcmp(name, "cuGetProcAddress") ? dlsym(RTLD_DEFAULT, name) : cuGetProcAddress_v2;
    if (!*function) *function = succeed;
    if (status) *status = 0;
    return 0;
}
