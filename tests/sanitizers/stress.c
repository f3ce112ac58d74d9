/* Several threads share the pool and the scratch allocator. run.py puts their sources first. */
#include <sched.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { CALLERS = 4, ROUNDS = 1500, MOST_ITEMS = 600 };

typedef struct {
    const i64 *source;
    i64 *target;
} job;

/* Plain accesses, which only the pool puts in order with those of the caller. */
static void add_one(const void *context, i64 begin, i64 end) {
    const job *given = context;
    if (begin % 3 == 0) sched_yield(); /* so that workers get chunks even on one core */
    for (i64 i = begin; i < end; i++) given->target[i] = given->source[i] + 1;
}

static void add_one_through_scratch(const void *context, i64 begin, i64 end) {
    const job *given = context;
    i64 *own = allocate((end - begin) * sizeof *own);
    parallel(add_one, &(job){given->source + begin, own}, end - begin, 1);
    memcpy(given->target + begin, own, (end - begin) * sizeof *own);
    release(own);
}

static void *call_repeatedly(void *seed) {
    unsigned state = (uintptr_t)seed;
    for (i64 round = 0; round < ROUNDS; round++) {
        i64 items = rand_r(&state) % MOST_ITEMS, grain = 1 + rand_r(&state) % 40;
        i64 *source = allocate(items * sizeof *source), *target = allocate(SMALLEST_KEPT_BYTES + items);
        for (i64 i = 0; i < items; i++) source[i] = round + i;
        parallel(round % 4 ? add_one : add_one_through_scratch, &(job){source, target}, items, grain);
        for (i64 i = 0; i < items; i++)
            if (target[i] != round + i + 1) {
                fputs("wrong result\n", stderr);
                exit(1);
            }
        release(source);
        release(target);
        /* Long enough for the workers to stop spinning and sleep. */
        if (round % 50 == 0) nanosleep(&(struct timespec){0, 5 * SPIN_NANOSECONDS}, NULL);
    }
    return NULL;
}

int main(void) {
    thread_count = 4;
    pthread_t callers[CALLERS];
    for (uintptr_t k = 0; k < CALLERS; k++)
        if (pthread_create(callers + k, NULL, call_repeatedly, (void *)k) != 0) return 1;
    for (int k = 0; k < CALLERS; k++) pthread_join(callers[k], NULL);
    call_repeatedly((void *)CALLERS); /* alone, so that every job goes to the workers */
    return 0;
}
