"""Inside one device: XeGPU's layouts, and kernels distributed by them. docs/xegpu.md describes them."""

from shardwright.xegpu.layout import Layout, Owner

__all__ = ["Layout", "Owner"]
