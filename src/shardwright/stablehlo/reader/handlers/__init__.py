"""How to read each op that is not just copied, by its name. A handler adds what stands for the op to a block."""

from shardwright.stablehlo.reader.handlers import calls, devices, hlo, shardy, top_k

HANDLERS = calls.HANDLERS | devices.HANDLERS | hlo.HANDLERS | shardy.HANDLERS | top_k.HANDLERS
