/* How a module asks for attention. native/attention.c is built once for each type. */
#pragma once
#include "runtime.h"

/* [batch, head, row, element], where a row's elements are adjacent. Strides count elements. */
typedef struct {
    const void *data;
    i64 batch, head, row;
} rc_heads;

/* Some scores, as rows of lanes. The lanes run along the queries, or when decoding along the keys.
   `lanes` is a whole number of vectors. Those beyond position `last` are idle. */
typedef struct {
    i64 b, h;
    i64 first_row, rows, stride;
    i64 first_lane, lanes, last;
} rc_scores;

/* What a module has made of the mods. `keep` holds integers as wide as a score: 0 or -1. */
typedef void (*rc_mod)(const i64 *context, const rc_scores *at, void *scores, void *keep, void *g);

typedef struct {
    i64 batch, heads, key_heads, queries, keys, width, value_width;
    f64 scale;
    rc_heads q, k, v;
    void *results[3]; /* dense: out, lse and lost, or the gradients of q, k and v */

    i64 block;     /* or 0, without a block mask */
    rc_heads runs; /* by rows of blocks. Each has two lists: of full blocks, and of partial ones. */
    i64 list_length;
    const i32 *pages; /* or NULL */
    i64 pages_stride;
    i64 splits, is_decoding, keeps_nan;

    rc_mod mask;   /* fills `keep` */
    rc_mod modify; /* changes `scores`; or NULL */
    rc_mod derive; /* changes `g` to the gradient of `scores` as they were before; or NULL */
    const i64 *context;
    i64 has_taps; /* if so, `derive` also adds to memory that all threads share */

    const void *lse, *delta; /* dense. These three are for a gradient. */
    rc_heads g;
} rc_attention;

/* Gives 0, or else there was no memory to work in. */
typedef int (*rc_attend)(const rc_runtime *runtime, const rc_attention *problem);
