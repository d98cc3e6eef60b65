/* A stand-in for libcudart.so.13 with one A10, whose "device" memory is the host's and is counted.
 *
 * Every function that is not here does nothing and succeeds, kernel launches included.
 */
#include <malloc.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { OUT_OF_MEMORY = 2, ALIGNMENT = 256, VERSION = 13000 };
#define TOTAL_BYTES (24ul << 30)

/* Read from Python. */
uint64_t held_bytes, peak_bytes;

/* The size is kept just before the block. */
int cudaMalloc(void **block, size_t size) {
    char *start = memalign(ALIGNMENT, ALIGNMENT + size);
    if (!start) return OUT_OF_MEMORY;
    *(size_t *)start = size;
    *block = start + ALIGNMENT;
    memset(*block, 0, size);
    held_bytes += size;
    if (held_bytes > peak_bytes) peak_bytes = held_bytes;
    return 0;
}

int cudaFree(void *block) {
    if (block) {
        char *start = (char *)block - ALIGNMENT;
        held_bytes -= *(size_t *)start;
        free(start);
    }
    return 0;
}

int cudaMallocHost(void **block, size_t size) { return (*block = memalign(ALIGNMENT, size)) ? 0 : OUT_OF_MEMORY; }
int cudaFreeHost(void *block) { return free(block), 0; }
int cudaMemcpy(void *to, const void *from, size_t size) { return memmove(to, from, size), 0; }
int cudaMemcpyAsync(void *to, const void *from, size_t size) { return memmove(to, from, size), 0; }
int cudaMemGetInfo(size_t *left, size_t *total) { return *left = TOTAL_BYTES - held_bytes, *total = TOTAL_BYTES, 0; }

int cudaGetDeviceCount(int *count) { return *count = 1, 0; }
int cudaGetDevice(int *device) { return *device = 0, 0; }
int cudaRuntimeGetVersion(int *version) { return *version = VERSION, 0; }
int cudaDriverGetVersion(int *version) { return *version = VERSION, 0; }
const char *cudaGetErrorString(void) { return "an error in the stand-in runtime"; }

int cudaStreamCreateWithFlags(void **stream) { return *stream = malloc(1), 0; }
int cudaEventCreateWithFlags(void **event) { return *event = malloc(1), 0; }
int cudaStreamIsCapturing(void *stream, int *status) { return *status = 0, 0; }
int cudaLaunchHostFunc(void *stream, void (*function)(void *), void *data) { return function(data), 0; }

/* By their offsets in CUDA 13's cudaDeviceProp, so that this builds with no headers. */
int cudaGetDeviceProperties(char *properties) {
    static const int32_t fields[][2] = {
        {296, 49152},                                    /* shared memory for a block */
        {308, 32},        {320, 1024},                   /* threads in a warp, and in a block */
        {324, 1024},      {328, 1024},  {332, 64},       /* a block's dimensions */
        {336, INT32_MAX}, {340, 65535}, {344, 65535},    /* a grid's dimensions */
        {360, 8},         {364, 6},                      /* compute capability */
        {384, 72},        {604, 1536},                   /* multiprocessors, and threads on each */
    };
    memset(properties, 0, 1008);
    *(uint64_t *)(properties + 288) = TOTAL_BYTES;
    for (size_t i = 0; i < sizeof fields / sizeof *fields; i++) *(int32_t *)(properties + fields[i][0]) = fields[i][1];
    return 0;
}
