"""The fused V-trace operation: its plain twin, its CPU and CUDA kernels, and the choice."""
