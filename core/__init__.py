"""What the compiler and the runtime share: errors, files, the contract, weight formats and kernels."""
