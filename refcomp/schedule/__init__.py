"""From a functional graph to kernels and a host program. The same for every emitter.

`schedule.schedule` lists the steps. `loops` and `program` define what an emitter is given.
"""
