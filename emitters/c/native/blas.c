/* Loads OpenBLAS without its threads, and keeps count of the threads that are inside it. */
#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>

#include "runtime.h"

/* The wheel is built for 64 threads, and has work buffers for not many more. */
#define MOST_BLAS_CALLERS 64

enum { ROW_MAJOR = 101, AS_STORED = 111, TRANSPOSED = 112 };

#define GEMM_PARAMETERS(type) \
    int, int, int, int, int, int, type, const void *, int, const void *, int, type, void *, int
#define GEMV_PARAMETERS(type) \
    int, int, int, int, type, const void *, int, const void *, int, type, void *, int

static struct {
    void (*sgemm)(GEMM_PARAMETERS(f32));
    void (*dgemm)(GEMM_PARAMETERS(f64));
    void (*sgemv)(GEMV_PARAMETERS(f32));
    void (*dgemv)(GEMV_PARAMETERS(f64));
    int (*count_threads)(void);
} blas;

static pthread_mutex_t blas_lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t blas_changed = PTHREAD_COND_INITIALIZER;
static int blas_callers, pending_forks;

static void enter_blas(void) {
    pthread_mutex_lock(&blas_lock);
    while (pending_forks || blas_callers == MOST_BLAS_CALLERS)
        pthread_cond_wait(&blas_changed, &blas_lock);
    blas_callers++;
    pthread_mutex_unlock(&blas_lock);
}

static void leave_blas(void) {
    pthread_mutex_lock(&blas_lock);
    blas_callers--;
    pthread_cond_broadcast(&blas_changed);
    pthread_mutex_unlock(&blas_lock);
}

/* A thread inside OpenBLAS may hold one of its locks, which a child could never release. */
static void empty_blas_before_fork(void) {
    pthread_mutex_lock(&blas_lock);
    pending_forks++;
    while (blas_callers) pthread_cond_wait(&blas_changed, &blas_lock);
}

static void reopen_blas_in_parent(void) {
    pending_forks--;
    pthread_cond_broadcast(&blas_changed);
    pthread_mutex_unlock(&blas_lock);
}

static void reopen_blas_in_child(void) {
    pending_forks = 0;
    blas_changed = (pthread_cond_t)PTHREAD_COND_INITIALIZER;
    pthread_mutex_unlock(&blas_lock);
}

/* As it loads, OpenBLAS starts a thread for each further CPU that the loading thread may use.
   Narrowing that is private to this thread, where setting a variable would reach every BLAS. */
static void *open_without_threads(const char *path) {
#ifdef __linux__
    cpu_set_t allowed, single;
    int cpu = sched_getcpu();
    CPU_ZERO(&single);
    if (cpu >= 0) CPU_SET(cpu, &single);
    int is_narrowed = sched_getaffinity(0, sizeof allowed, &allowed) == 0 &&
                      sched_setaffinity(0, sizeof single, &single) == 0;
#endif
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);
#ifdef __linux__
    if (is_narrowed) sched_setaffinity(0, sizeof allowed, &allowed);
#endif
    if (!library) return NULL;
    void (*set_threads)(int) = dlsym(library, "scipy_openblas_set_num_threads");
    if (set_threads) set_threads(1);
    return library;
}

/* Returns NULL, or what went wrong. */
static const char *open_blas(const char *path) {
    /* If the program has loaded this very library for itself, its settings are left alone. */
    void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL | RTLD_NOLOAD);
    if (!library && !(library = open_without_threads(path))) return dlerror();
    if (!(blas.sgemm = dlsym(library, "scipy_cblas_sgemm")) ||
        !(blas.dgemm = dlsym(library, "scipy_cblas_dgemm")) ||
        !(blas.sgemv = dlsym(library, "scipy_cblas_sgemv")) ||
        !(blas.dgemv = dlsym(library, "scipy_cblas_dgemv")) ||
        !(blas.count_threads = dlsym(library, "scipy_openblas_get_num_threads")))
        return dlerror();
    pthread_atfork(empty_blas_before_fork, reopen_blas_in_parent, reopen_blas_in_child);
    return NULL;
}
