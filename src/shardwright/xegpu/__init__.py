"""Inside one device: XeGPU's layouts, and kernels distributed by them. docs/xegpu.md describes them."""
