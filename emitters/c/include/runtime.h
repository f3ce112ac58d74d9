/* What the native runtime offers. A module is handed an rc_runtime, and does not link to it. */
#pragma once
#include "base.h"

typedef void (*rc_task)(const void *context, i64 begin, i64 end);

/* Takes the GIL and runs Python's signal handlers. With a `caller`, it also allocates that call's
   output number `output`, and gives the array object. It gives NULL if Python raised. */
typedef void *(*rc_callback)(void *caller, i64 output);

typedef struct rc_runtime {
    /* Covers [0, items) in chunks of at least `grain` items, and returns when all are done. */
    void (*parallel)(rc_task task, const void *context, i64 items, i64 grain);

    /* Scratch for one call, aligned to 64 bytes, or NULL if there is no memory. */
    void *(*allocate)(i64 bytes);

    /* Gives back what `allocate` returned, which may be NULL. */
    void (*release)(void *block);

    /* Whether a signal handler raised. `deadline` says when to ask Python next, and starts at 0. */
    int (*is_interrupted)(rc_callback callback, i64 *deadline);
    i64 (*now)(void); /* in nanoseconds */

    i64 threads; /* that `parallel` uses, the caller included */
} rc_runtime;
