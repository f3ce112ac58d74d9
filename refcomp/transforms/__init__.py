"""Gradients, batching and the partitioner: functions from one functional graph to another."""
