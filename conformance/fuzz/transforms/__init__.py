"""A fuzzer of derivatives, against finite differences, and of `rc.vmap`, against a loop.

It draws the statements of `control` over a grammar of float64 functions that are smooth almost
everywhere. `claims` leaves out the calls that are near a kink or a change of branch.
"""
