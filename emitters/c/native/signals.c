/* Lets Python's signal handlers run during a long call. */
#include <pthread.h>

#include "runtime.h"

/* Soon enough for a person. Taking the GIL can mean waiting 5 ms for another thread. */
#define POLL_NANOSECONDS 50000000

/* Handlers run only here. Another thread would take the GIL for nothing, and a daemon might try
   that after the interpreter has gone. */
static pthread_t main_thread;

static int is_interrupted(rc_callback callback, i64 *deadline) {
    if (!pthread_equal(pthread_self(), main_thread) || nanoseconds() < *deadline) return 0;
    if (*deadline && !callback(NULL, 0)) return 1;
    *deadline = nanoseconds() + POLL_NANOSECONDS;
    return 0;
}

static void become_main_thread(void) { main_thread = pthread_self(); }

__attribute__((constructor)) static void prepare_signals(void) {
    pthread_atfork(NULL, NULL, become_main_thread);
}
