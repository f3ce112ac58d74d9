/* What runtime.py calls. */
#include "runtime.h"

static rc_runtime runtime = {parallel, allocate, release, is_interrupted, nanoseconds};

typedef struct {
    i64 threads, header_bytes;
    pthread_t main_thread;
    const void **addresses; /* to be filled in, in the order of `Native` in runtime.py */
} settings;

int rc_start(const settings *given) {
    runtime.threads = thread_count = given->threads;
    header_bytes = given->header_bytes;
    main_thread = given->main_thread;
    const void *offered[] = {&runtime, &fits_method, &call_method, &handler, "mem_handler"};
    __builtin_memcpy(given->addresses, offered, sizeof offered);
    return 0;
}
