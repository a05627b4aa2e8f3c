"""How frameworks say that memory has run out."""

import re

GPU = re.compile(
    rb"CUDA out of memory|CUDA error: out of memory|CUDA_ERROR_OUT_OF_MEMORY"
    rb"|CUBLAS_STATUS_ALLOC_FAILED|CUDNN_STATUS_ALLOC_FAILED"
    rb"|Cuda failure (?:\d+ )?'out of memory'|Failed to CUDA calloc"
    rb"|ResourceExhaustedError|OOM when allocating tensor|RESOURCE_EXHAUSTED: Out of memory"
)
#: Often a lack of memory, but they have other causes too.
MAYBE_GPU = re.compile(rb"CUBLAS_STATUS_NOT_INITIALIZED|CUDNN_STATUS_NOT_SUPPORTED")
#: TensorFlow uses the same words for both kinds, and then names the device.
HOST = re.compile(
    rb"DefaultCPUAllocator: can't allocate memory|(?<![A-Za-z])(?:Array)?MemoryError|std::bad_alloc"
    rb"|OOM when allocating tensor[^\n]*device:CPU"
)
#: Every text that GPU finds has one of these in it, and they are much quicker to look for.
GPU_HINTS = (b"of memory", b"OF_MEMORY", b"ALLOC_FAILED", b"CUDA calloc", b"Exhausted", b"OOM when")
