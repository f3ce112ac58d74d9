/* What runtime.py calls. Each takes packed arguments, as a generated module does. */
#include <stdio.h>
#include <string.h>

#include "runtime.h"

static const rc_runtime runtime = {parallel, allocate, release, matmul, is_interrupted};

int rc_start(const char *packed) {
    struct { i64 threads; pthread_t main_thread; const rc_runtime **address; } arguments;
    memcpy(&arguments, packed, sizeof arguments);
    thread_count = arguments.threads;
    main_thread = arguments.main_thread;
    *arguments.address = &runtime;
    return 0;
}

int rc_open_blas(const char *packed) {
    struct { const char *path; char *message; size_t capacity; } arguments;
    memcpy(&arguments, packed, sizeof arguments);
    const char *failure = open_blas(arguments.path);
    if (failure) snprintf(arguments.message, arguments.capacity, "%s", failure);
    return failure != NULL;
}
