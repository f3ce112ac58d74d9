/* Memory for temporaries and results. Freed blocks are kept, because a 64 MB pass takes 4.5 ms
   in reused memory, 6.8 ms in fresh huge pages and 36 ms in fresh small ones. */
#include <pthread.h>
#include <sys/mman.h>

#include "runtime.h"

/* stdlib.h would take a tenth of the time of this build. */
int posix_memalign(void **, size_t alignment, size_t bytes);
void free(void *);

/* A block's capacity is stored in front of it, in a header of this size. */
#define ALIGNMENT 64
#define HUGE_PAGE_BYTES (2 << 20)
/* Where NumPy starts to ask for huge pages too. */
#define LARGE_BLOCK_BYTES (4 << 20)
/* The most that an idle process holds on to: four of the 64 MB buffers above. */
#define KEPT_BYTES (256 << 20)
#define KEPT_BLOCKS 256
/* malloc keeps smaller blocks by itself. */
#define SMALLEST_KEPT_BYTES (32 << 10)

/* AddressSanitizer is told which bytes of a kept block are in use. */
#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define ASAN_POISON_MEMORY_REGION(start, bytes)
#define ASAN_UNPOISON_MEMORY_REGION(start, bytes)
#endif

static pthread_mutex_t kept_lock = PTHREAD_MUTEX_INITIALIZER;
static struct { void *block; i64 capacity; } kept[KEPT_BLOCKS]; /* oldest first */
static int kept_count;
static i64 kept_bytes;

static i64 *header_of(void *block) { return (i64 *)((char *)block - ALIGNMENT); }

static void *take_kept(int index) {
    void *block = kept[index].block;
    __builtin_memmove(kept + index, kept + index + 1, (--kept_count - index) * sizeof *kept);
    kept_bytes -= *header_of(block);
    return block;
}

/* The smallest block that fits without wasting half of itself, and the newest of equals. */
static void *reuse(i64 bytes) {
    pthread_mutex_lock(&kept_lock);
    int best = -1;
    for (int i = 0; i < kept_count; i++) {
        i64 capacity = kept[i].capacity;
        if (capacity < bytes || capacity / 2 > bytes) continue;
        if (best < 0 || capacity <= kept[best].capacity) best = i;
    }
    void *block = best < 0 ? NULL : take_kept(best);
    pthread_mutex_unlock(&kept_lock);
    return block;
}

static void *allocate(i64 bytes) {
    if (bytes < 0 || bytes > __PTRDIFF_MAX__ - HUGE_PAGE_BYTES) return NULL;
    void *start = bytes < SMALLEST_KEPT_BYTES ? NULL : reuse(bytes);
    if (start) {
        ASAN_UNPOISON_MEMORY_REGION(start, bytes);
        return start;
    }
    int is_large = bytes >= LARGE_BLOCK_BYTES;
    if (posix_memalign(&start, is_large ? HUGE_PAGE_BYTES : ALIGNMENT, ALIGNMENT + bytes) != 0)
        return NULL;
#ifdef MADV_HUGEPAGE
    if (is_large) madvise(start, ALIGNMENT + bytes, MADV_HUGEPAGE);
#endif
    *(i64 *)start = bytes;
    return (char *)start + ALIGNMENT;
}

static void release(void *block) {
    if (!block) return;
    i64 capacity = *header_of(block);
    if (capacity < SMALLEST_KEPT_BYTES || capacity > KEPT_BYTES) {
        free(header_of(block));
        return;
    }
    ASAN_POISON_MEMORY_REGION(block, capacity);
    pthread_mutex_lock(&kept_lock);
    while (kept_count == KEPT_BLOCKS || kept_bytes + capacity > KEPT_BYTES)
        free(header_of(take_kept(0)));
    kept[kept_count].block = block;
    kept[kept_count++].capacity = capacity;
    kept_bytes += capacity;
    pthread_mutex_unlock(&kept_lock);
}

static void lock_kept(void) { pthread_mutex_lock(&kept_lock); }

static void unlock_kept(void) { pthread_mutex_unlock(&kept_lock); }

__attribute__((constructor)) static void prepare_scratch(void) {
    pthread_atfork(lock_kept, unlock_kept, unlock_kept);
}
