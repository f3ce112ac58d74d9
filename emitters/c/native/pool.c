/* The thread pool. OpenMP hangs after fork, and its spinning starves NumPy's BLAS.

   There is one job at a time. The caller takes chunks too, and waits for chunks, never for
   workers, so a worker that is asleep or that failed to start costs nothing. */
#define _GNU_SOURCE 1
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <time.h>

#include "runtime.h"

/* Waking a sleeper takes about 16 us. Longer spins slowed NumPy's BLAS when calls alternate. */
#define SPIN_NANOSECONDS 100000
/* Reading the clock costs about as much as one pause. */
#define PAUSES_PER_CLOCK_READING 32
/* Uneven work, or a core lost to another process, idles a thread for at most an eighth of a job. */
#define CHUNKS_PER_THREAD 8
/* As much as a main thread has. The default of some C libraries is as little as 128 KB. */
#define WORKER_STACK_BYTES (8 << 20)
#define MOST_THREADS 4096 /* as in cores.py */

/* A counter that threads can wait on. Each has its own cache line. */
typedef struct {
    _Alignas(64) _Atomic i64 value;
    atomic_int sleepers;
    pthread_mutex_t lock;
    pthread_cond_t changed;
} counter;

static int thread_count = 1;

static struct {
    atomic_int is_busy;
    int has_workers, started, avoided_cpu;
    pthread_t workers[MOST_THREADS];
    /* The job. A thread reads it only while it holds a chunk, so it cannot change meanwhile. */
    rc_task task;
    const void *context;
    i64 items, chunks;
    /* The caller works from the front and the workers from the back, so that a repeated job
       tends to find its data in the same core's cache. */
    i64 front;
    _Atomic i64 back;
    counter unclaimed, unfinished;
} pool;

static i64 nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (i64)now.tv_sec * 1000000000 + now.tv_nsec;
}

static void pause_briefly(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static void wait_until(counter *watched, int is_zero) {
    for (i64 deadline = nanoseconds() + SPIN_NANOSECONDS; nanoseconds() < deadline;)
        for (int i = 0; i < PAUSES_PER_CLOCK_READING; i++) {
            if ((watched->value == 0) == is_zero) return;
            pause_briefly();
        }
    /* A sleeper counts itself and then looks, and a waker writes and then looks for sleepers, so
       at least one sees the other. */
    pthread_mutex_lock(&watched->lock);
    watched->sleepers++;
    while ((watched->value == 0) != is_zero) pthread_cond_wait(&watched->changed, &watched->lock);
    watched->sleepers--;
    pthread_mutex_unlock(&watched->lock);
}

static void wake(counter *watched) {
    if (watched->sleepers == 0) return;
    pthread_mutex_lock(&watched->lock);
    pthread_mutex_unlock(&watched->lock);
    pthread_cond_broadcast(&watched->changed);
}

static int claim_chunk(void) {
    i64 left = pool.unclaimed.value;
    while (left > 0)
        if (atomic_compare_exchange_weak(&pool.unclaimed.value, &left, left - 1)) return 1;
    return 0;
}

static i64 start_of_chunk(i64 chunk) {
    i64 longer_chunks = pool.items % pool.chunks;
    return pool.items / pool.chunks * chunk + (chunk < longer_chunks ? chunk : longer_chunks);
}

static void run_chunk(i64 chunk) {
    pool.task(pool.context, start_of_chunk(chunk), start_of_chunk(chunk + 1));
    if (--pool.unfinished.value == 0) wake(&pool.unfinished);
}

static void *work(void *unused) {
    for (;;) {
        wait_until(&pool.unclaimed, 0);
        while (claim_chunk()) run_chunk(--pool.back);
    }
    return unused;
}

static void start_workers(void) {
    /* Workers inherit the mask, so signals keep going to threads that Python knows. */
    sigset_t all, previous;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setdetachstate(&attributes, PTHREAD_CREATE_DETACHED);
    pthread_attr_setstacksize(&attributes, WORKER_STACK_BYTES);
    for (; pool.started < thread_count - 1 && pool.started < MOST_THREADS; pool.started++)
        if (pthread_create(pool.workers + pool.started, &attributes, work, NULL) != 0) break;
    pthread_attr_destroy(&attributes);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    pool.has_workers = 1;
}

/* Linux often wakes a thread on its waker's CPU, although another is idle, and leaves it there for
   many calls, which then run at the speed of one core. So workers get the caller's other CPUs. */
static void keep_workers_off_this_cpu(void) {
#ifdef __linux__
    const int cpu = sched_getcpu();
    cpu_set_t others;
    if (cpu < 0 || cpu == pool.avoided_cpu) return;
    pool.avoided_cpu = cpu;
    if (sched_getaffinity(0, sizeof others, &others) != 0 || CPU_COUNT(&others) < 2) return;
    CPU_CLR(cpu, &others);
    for (int i = 0; i < pool.started; i++)
        pthread_setaffinity_np(pool.workers[i], sizeof others, &others);
#endif
}

static void parallel(rc_task task, const void *context, i64 items, i64 grain) {
    if (items <= 0) return;
    i64 chunks = grain > 1 ? items / grain : items;
    /* If another thread has the pool, or this is a task of it, the cores are in use already. */
    if (chunks < 2 || thread_count == 1 || atomic_exchange(&pool.is_busy, 1)) {
        task(context, 0, items);
        return;
    }
    const int is_first = !pool.has_workers;
    if (is_first) start_workers();
    if (is_first || pool.unclaimed.sleepers) keep_workers_off_this_cpu();
    if (chunks > thread_count * CHUNKS_PER_THREAD) chunks = thread_count * CHUNKS_PER_THREAD;
    /* Three equal chunks would leave one of two threads idle for half of the time. */
    if (chunks > thread_count) chunks -= chunks % thread_count;

    pool.task = task;
    pool.context = context;
    pool.items = items;
    pool.front = 0;
    pool.back = pool.chunks = chunks;
    pool.unfinished.value = chunks;
    pool.unclaimed.value = chunks;
    wake(&pool.unclaimed);

    while (claim_chunk()) run_chunk(pool.front++);
    if (pool.unfinished.value != 0) wait_until(&pool.unfinished, 1);
    pool.is_busy = 0;
}

static void reset_counter(counter *stale) {
    *stale = (counter){.lock = PTHREAD_MUTEX_INITIALIZER, .changed = PTHREAD_COND_INITIALIZER};
}

/* A forked child has none of the workers, and no use for another thread's job. */
static void reset_pool(void) {
    pool.is_busy = pool.has_workers = pool.started = 0;
    pool.avoided_cpu = -1;
    reset_counter(&pool.unclaimed);
    reset_counter(&pool.unfinished);
}

__attribute__((constructor)) static void prepare_pool(void) {
    reset_pool();
    pthread_atfork(NULL, NULL, reset_pool);
}
