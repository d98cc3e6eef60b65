/* A stand-in for libvulkan.so.1 that counts and caps storage buffers, and forwards all else to the real loader.
 *
 * COUNTED_VULKAN_LOADER names the real loader, and COUNTED_VULKAN_CAP_BYTES may give the first cap.
 * The few Vulkan types that it needs are spelled out, so that it builds with no headers.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { STORAGE_USAGE = 0x20, OUT_OF_HOST_MEMORY = -1, OUT_OF_DEVICE_MEMORY = -2 };

typedef struct {
    uint32_t type;
    const void *next;
    uint32_t flags;
    uint64_t size;
    uint32_t usage;
} BufferInfo;

typedef struct Buffer {
    uint64_t handle, size;
    struct Buffer *next;
} Buffer;

typedef void *(*Lookup)(void *, const char *);

/* Read and written from Python. */
uint64_t held_bytes, peak_bytes, refusals, cap_bytes = UINT64_MAX;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static Buffer *buffers;
static Lookup real_instance_lookup, real_device_lookup;
static int32_t (*real_create)(void *, const BufferInfo *, const void *, uint64_t *);
static void (*real_destroy)(void *, uint64_t, const void *);

__attribute__((constructor)) static void start(void) {
    const char *path = getenv("COUNTED_VULKAN_LOADER"), *cap = getenv("COUNTED_VULKAN_CAP_BYTES");
    void *loader = path ? dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_DEEPBIND) : NULL;
    if (!loader) {
        fprintf(stderr, "COUNTED_VULKAN_LOADER must name the real Vulkan loader\n");
        abort();
    }
    real_instance_lookup = (Lookup)dlsym(loader, "vkGetInstanceProcAddr");
    if (cap) cap_bytes = strtoull(cap, NULL, 10);
}

static int32_t create_counted(void *device, const BufferInfo *info, const void *allocator, uint64_t *handle) {
    if (held_bytes + info->size > cap_bytes) {
        refusals++;
        return OUT_OF_DEVICE_MEMORY;
    }
    Buffer *buffer = malloc(sizeof *buffer);
    int32_t result = buffer ? real_create(device, info, allocator, handle) : OUT_OF_HOST_MEMORY;
    if (result != 0) {
        free(buffer);
        return result;
    }
    *buffer = (Buffer){*handle, info->size, buffers};
    buffers = buffer;
    held_bytes += info->size;
    if (held_bytes > peak_bytes) peak_bytes = held_bytes;
    return 0;
}

static int32_t create_buffer(void *device, const BufferInfo *info, const void *allocator, uint64_t *handle) {
    if (!(info->usage & STORAGE_USAGE)) return real_create(device, info, allocator, handle);
    pthread_mutex_lock(&lock);
    int32_t result = create_counted(device, info, allocator, handle);
    pthread_mutex_unlock(&lock);
    return result;
}

static void destroy_buffer(void *device, uint64_t handle, const void *allocator) {
    pthread_mutex_lock(&lock);
    for (Buffer **link = &buffers; *link; link = &(*link)->next) {
        Buffer *buffer = *link;
        if (buffer->handle == handle) {
            held_bytes -= buffer->size;
            *link = buffer->next;
            free(buffer);
            break;
        }
    }
    pthread_mutex_unlock(&lock);
    real_destroy(device, handle, allocator);
}

static void *device_lookup(void *device, const char *name) {
    void *real = real_device_lookup(device, name);
    if (real && !strcmp(name, "vkCreateBuffer")) return real_create = real, create_buffer;
    if (real && !strcmp(name, "vkDestroyBuffer")) return real_destroy = real, destroy_buffer;
    return real;
}

void *vkGetInstanceProcAddr(void *instance, const char *name) {
    void *real = real_instance_lookup(instance, name);
    if (real && !strcmp(name, "vkGetDeviceProcAddr")) return real_device_lookup = real, device_lookup;
    return real;
}
