// A libcuda for two H100s whose memory is the host's. It runs no kernel, and prints the work that it is given.
// The variables HOLLOW_CUDA, HOLLOW_SM and HOLLOW_INTEGRATED make it another driver or another GPU.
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

enum { MULTIPROCESSORS = 16, INTEGRATED = 18, MAJOR = 75, MINOR = 76, SHARED_LIMIT = 97 };
enum { INVALID_VALUE = 1, INVALID_CONTEXT = 201, FIRST_CONTEXT = 100 };

static int succeed() { return 0; }
static int setting(const char* name, int usual) { return getenv(name) ? atoi(getenv(name)) : usual; }

int cuDriverGetVersion(int* version) { return *version = setting("HOLLOW_CUDA", 13000), 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }
int cuDeviceGetName(char* name) { return strcpy(name, "hollow GPU"), 0; }
int cuDeviceGetAttribute(int* value, int which) {
    switch (which) {
        case MAJOR: return *value = setting("HOLLOW_SM", 90) / 10, 0;
        case MINOR: return *value = setting("HOLLOW_SM", 90) % 10, 0;
        case INTEGRATED: return *value = setting("HOLLOW_INTEGRATED", 0), 0;
        case SHARED_LIMIT: return *value = 227 << 10, 0;
        case MULTIPROCESSORS: return *value = 132, 0;
        default: return *value = 0, 0;
    }
}

// Each thread has a stack of contexts, with none at its bottom. GPU n has the context FIRST_CONTEXT + n.
static __thread size_t contexts[64], depth;
int cuDevicePrimaryCtxRetain(size_t* context, int device) { return *context = FIRST_CONTEXT + device, 0; }
int cuCtxGetCurrent(size_t* context) { return *context = contexts[depth], 0; }
int cuCtxSetCurrent(size_t context) { return contexts[depth] = context, 0; }
int cuCtxPushCurrent(size_t context) { return contexts[++depth] = context, 0; }
int cuCtxPopCurrent(size_t* context) { return *context = contexts[depth--], 0; }

// Each GPU gets the streams 77 and 78.
int cuStreamCreate(size_t* stream) {
    static int count;
    return *stream = 77 + count++ % 2, 0;
}

int cuMemGetInfo(size_t* available, size_t* total) { return *available = *total = 80ull << 30, 0; }
int cuMemAlloc(void** address, size_t size) { return contexts[depth] ? posix_memalign(address, 256, size) : INVALID_CONTEXT; }
int cuMemHostAlloc(void** address, size_t size) { return cuMemAlloc(address, size); }
int cuMemFree(void* address) { return free(address), 0; }
int cuMemsetD8Async(void* to, unsigned char byte, size_t size) { return memset(to, byte, size), 0; }
int cuMemcpyDtoH(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoHAsync(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyHtoDAsync(void* to, void* from, size_t size) { return memcpy(to, from, size), 0; }

int cuModuleLoadData(void* module, char* image) { return memcmp(image, "\177ELF", 4) ? SAY("PTX\n") : 0; }
int cuModuleGetFunction(char** function, void* module, char* name) { return *function = strdup(name), 0; }
int cuModuleGetGlobal(void** address, size_t* size) {
    static int launch_shape[2] = {128, 0};
    return *address = launch_shape, *size = sizeof launch_shape, 0;
}
int cuTensorMapEncodeTiled(size_t map, int type, int rank, size_t address) { return map % 64 || address % 16 ? INVALID_VALUE : 0; }

int cuLaunchKernelEx(Config* config, char* name) {
    if (!contexts[depth]) return INVALID_CONTEXT;
    const char* place = contexts[depth] == FIRST_CONTEXT ? "" : " of the second GPU";
    return SAY("%s on %zu%s%s\n", name, config->stream, place, config->attribute_count ? ", early" : "");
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
