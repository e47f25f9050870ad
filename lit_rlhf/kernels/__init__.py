"""Fused kernels: a few fp32 ones for CPUs, which are compiled on first use, and Triton ones for GPUs.

Wherever a kernel cannot run, its caller has a plain torch version.
"""
