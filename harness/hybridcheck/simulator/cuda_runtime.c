/* CUDA's runtime for a native library that only copies. Device memory is host memory.

   A copy on a stream is made as late as CUDA allows: when someone waits for that stream. So a missing wait shows. */

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

enum { SUCCESS = 0, OUT_OF_MEMORY = 2, NOT_SUPPORTED = 801, HEADER_BYTES = 4096 };

typedef struct Copy {
    void *target;
    const void *source;
    size_t size;
    struct Copy *next;
} Copy;

typedef struct {
    Copy *first, *last;
    pthread_mutex_t lock;
} Stream;

void (*before_copy)(void); /* which Python may set */
long num_copies;

int cudaMemcpy(void *target, const void *source, size_t size, int direction) {
    __atomic_add_fetch(&num_copies, 1, __ATOMIC_RELAXED);
    if (before_copy) before_copy();
    memcpy(target, source, size);
    return SUCCESS;
}

int cudaMemcpyAsync(void *target, const void *source, size_t size, int direction, Stream *stream) {
    if (!stream) return cudaMemcpy(target, source, size, direction);
    Copy *copy = malloc(sizeof *copy);
    *copy = (Copy){target, source, size, NULL};
    pthread_mutex_lock(&stream->lock);
    if (stream->first) stream->last->next = copy;
    else stream->first = copy;
    stream->last = copy;
    pthread_mutex_unlock(&stream->lock);
    return SUCCESS;
}

int cudaStreamSynchronize(Stream *stream) {
    if (!stream) return SUCCESS;
    pthread_mutex_lock(&stream->lock);
    for (Copy *copy; (copy = stream->first); free(copy)) {
        cudaMemcpy(copy->target, copy->source, copy->size, 0);
        stream->first = copy->next;
    }
    pthread_mutex_unlock(&stream->lock);
    return SUCCESS;
}

int cudaStreamAddCallback(Stream *stream, void (*callback)(Stream *, int, void *), void *argument, unsigned flags) {
    callback(stream, cudaStreamSynchronize(stream), argument);
    return SUCCESS;
}

int cudaStreamCreateWithFlags(Stream **stream, unsigned flags) {
    *stream = malloc(sizeof **stream);
    **stream = (Stream){NULL, NULL, PTHREAD_MUTEX_INITIALIZER};
    return SUCCESS;
}

int cudaStreamDestroy(Stream *stream) {
    cudaStreamSynchronize(stream);
    free(stream);
    return SUCCESS;
}

/* A buffer of gigabytes costs only the pages that are touched. Its size is kept in a page before it. */
int cudaMalloc(void **address, size_t size) {
    size_t *header = mmap(NULL, HEADER_BYTES + size, PROT_READ | PROT_WRITE,
                          MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (header == MAP_FAILED) return OUT_OF_MEMORY;
    *header = HEADER_BYTES + size;
    *address = (char *)header + HEADER_BYTES;
    return SUCCESS;
}

int cudaFree(void *address) {
    if (address) {
        size_t *header = (size_t *)((char *)address - HEADER_BYTES);
        munmap(header, *header);
    }
    return SUCCESS;
}

int cudaMallocHost(void **address, size_t size) { return cudaMalloc(address, size); }
int cudaFreeHost(void *address) { return cudaFree(address); }

int cudaMemset(void *target, int value, size_t size) {
    memset(target, value, size);
    return SUCCESS;
}

int cudaHostGetDevicePointer(void **on_device, void *on_host, unsigned flags) {
    *on_device = on_host;
    return SUCCESS;
}

const char *cudaGetErrorString(int error) { return "hybridcheck's stand-in for CUDA runs no kernel"; }

static __thread int last_error;

int cudaGetLastError(void) {
    int error = last_error;
    last_error = SUCCESS;
    return error;
}

int __cudaLaunchKernel(void) { return last_error = NOT_SUPPORTED; }

void *__cudaRegisterFatBinary(void) {
    static void *handle;
    return &handle;
}

#define DOES_NOTHING(name) \
    int name(void) { return SUCCESS; }

DOES_NOTHING(cudaDeviceReset)
DOES_NOTHING(cudaHostRegister)
DOES_NOTHING(cudaHostUnregister)
DOES_NOTHING(cudaSetDevice)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(__cudaGetKernel)
DOES_NOTHING(__cudaPopCallConfiguration)
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(__cudaRegisterFatBinaryEnd)
DOES_NOTHING(__cudaRegisterFunction)
DOES_NOTHING(__cudaUnregisterFatBinary)
