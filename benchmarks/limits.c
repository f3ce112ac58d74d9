/* Loops that do nothing but move memory, or nothing but multiply and add. limits.py defines V. */

typedef struct { V *data; i64 vectors, repeats; } job;

#define UNROLLED _Pragma("GCC unroll 16")

/* Four streams, as one does not keep a core's loads in flight. */
int only_read(const job *j) {
    const i64 quarter = j->vectors / 4;
    V sums[4] = {0};
    for (i64 turn = 0; turn < j->repeats; turn++)
        for (i64 i = 0; i < quarter; i++)
            UNROLLED for (int k = 0; k < 4; k++) sums[k] += j->data[k * quarter + i];
    j->data[0] = sums[0] + sums[1] + sums[2] + sums[3];
    return 0;
}

/* A store reads its line first, so this costs what a result in other memory does. */
int read_and_write(const job *j) {
    V *const data = j->data;
    const i64 quarter = j->vectors / 4;
    for (i64 turn = 0; turn < j->repeats; turn++)
        for (i64 i = 0; i < quarter; i++)
            UNROLLED for (int k = 0; k < 4; k++) data[k * quarter + i] = -data[k * quarter + i];
    return 0;
}

/* Twelve chains hide the latency of two units. */
int multiply_and_add(const job *j) {
    V sums[12], factor = j->data[12];
    UNROLLED for (int k = 0; k < 12; k++) sums[k] = j->data[k];
    for (i64 turn = 0; turn < j->repeats; turn++)
        UNROLLED for (int k = 0; k < 12; k++) sums[k] = MULTIPLY_ADD(factor, factor, sums[k]);
    UNROLLED for (int k = 0; k < 12; k++) j->data[k] = sums[k];
    return 0;
}
