"""The CUDA driver, device memory and DLPack, without torch."""
