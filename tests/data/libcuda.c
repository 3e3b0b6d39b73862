/* A made-up driver with one GPU of 80 GiB, and the few calls of NVIDIA's driver API that hcrt makes.
 * As in the real one, nothing works before cuInit, and an error in a kernel lasts as long as the process. */
#include <stddef.h>

enum { NOT_INITIALIZED = 3, INVALID_CONTEXT = 201, ASSERT = 710 };
static int initialised, references, pushed, error;
static size_t used;

int cuInit(unsigned flags) { initialised = 1; return 0; }
int cuDeviceGetCount(int *count) { return initialised ? (*count = 1, 0) : NOT_INITIALIZED; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxGetState(int device, unsigned *flags, int *active) { *active = references > 0; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { references++; *context = &used; return 0; }
int cuDevicePrimaryCtxRelease(int device) { references--; return 0; }
int cuCtxPushCurrent_v2(void *context) { return context == &used ? (pushed++, 0) : INVALID_CONTEXT; }
int cuCtxPopCurrent_v2(void **context) { pushed--; return 0; }
int cuCtxSynchronize(void) { return pushed ? error : INVALID_CONTEXT; }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    *total = (size_t)80 << 30;
    *free = *total - used;
    return cuCtxSynchronize();
}

/* What a job's library would do. */
int use(int gibibytes) {
    initialised = references = 1;
    used += (long)gibibytes * (1L << 30);
    return error;
}
void fail_assertion(void) { error = ASSERT; }
int contexts(void) { return references + pushed; }
