/* What Python calls on every call: the guards on arrays, the way into a module, and the allocator
   of results. Python's and NumPy's headers are not needed, as both keep this much of their ABI. */
#include "runtime.h"

typedef struct object object;
typedef __PTRDIFF_TYPE__ length;

char *PyBytes_AsString(object *);
object *PyTuple_GetItem(object *, length);
object *PyBool_FromLong(long);
object *PyLong_FromLong(long);
int PyObject_RichCompareBool(object *, object *, int operation);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);
enum { EQUAL = 2, FAST_CALL = 0x80 };

typedef struct {
    const char *name;
    object *(*function)(object *self, object *const *arguments, length count);
    int convention;
    const char *documentation;
} method;

/* The end of any object's header, and what follows it in an array. */
typedef struct {
    object *type;
    char *data;
    int rank;
    const length *shape, *strides;
    object *base, *dtype;
    int flags;
} array;

static i64 header_bytes;

typedef struct {
    object *type, *dtype;
    length flags, rank; /* a negative rank stands for any layout */
    length shape_and_strides[];
} expectation;

/* `self` is a tuple that starts with bytes: one expectation after another. */
static object *fits(object *self, object *const *arguments, length count) {
    const expectation *wanted = (void *)PyBytes_AsString(PyTuple_GetItem(self, 0));
    for (length k = 0; k < count; k++) {
        const array *x = (void *)((char *)arguments[k] + header_bytes - sizeof(object *));
        if (x->type != wanted->type || (x->flags & wanted->flags) != wanted->flags ||
            (wanted->rank >= 0 && x->rank != wanted->rank))
            return PyBool_FromLong(0);
        const length *next = wanted->shape_and_strides;
        for (length axis = 0; axis < wanted->rank; axis++, next += 2)
            if (x->shape[axis] != next[0] || x->strides[axis] != next[1]) return PyBool_FromLong(0);
        if (x->dtype != wanted->dtype) {
            const int is_equal = PyObject_RichCompareBool(x->dtype, wanted->dtype, EQUAL);
            if (is_equal <= 0) return is_equal ? 0 : PyBool_FromLong(0);
        }
        wanted = (const void *)next;
    }
    return PyBool_FromLong(1);
}

/* The first argument is bytes that start with a module's entry point. The rest are arrays. */
static object *call(object *self, object *const *arguments, length count) {
    int (**packed)(const void *, object *const *) = (void *)PyBytes_AsString(arguments[0]);
    void *thread = PyEval_SaveThread();
    const int status = (*packed)(packed, arguments + 1);
    PyEval_RestoreThread(thread);
    return PyLong_FromLong(status);
}

static const method fits_method = {"fits", fits, FAST_CALL}, call_method = {"call", call, FAST_CALL};

/* An array owns memory from this handler as it owns any other, until its last view has died. */

static void *take(void *context, size_t bytes) { return allocate(bytes); }

static void *take_zeros(void *context, size_t count, size_t size) {
    void *block = __builtin_mul_overflow(count, size, &size) ? 0 : allocate(size);
    return block ? __builtin_memset(block, 0, size) : 0;
}

static void *resize(void *context, void *old, size_t bytes) {
    void *block = allocate(bytes);
    if (block && old) {
        __builtin_memcpy(block, old, bytes < *header_of(old) ? bytes : *header_of(old));
        release(old);
    }
    return block;
}

static void give_back(void *context, void *block, size_t bytes) { release(block); }

static const struct {
    char name[127];
    u8 version;
    void *context, *malloc, *calloc, *realloc, *free;
} handler = {"refcomp", 1, 0, take, take_zeros, resize, give_back};
