"""Get programs from JAX, and run per-device programs in it.

trace       a JAX function to a module for one device
registered  the JAX primitive for a function that was given a rule
kernels     functions with their own sharding rule, which are traced again for their tiles
cudnn       cuDNN's attention and scaled matmuls, which cross the planner as their custom calls
callbacks   host callbacks, which cross the planner as custom calls
unreduced   unreduced arrays on a module's boundary
runner      run a per-device module on whole arrays
primitive   the JAX primitive that stands for a per-device module
convention  how JAX calls such a module
cluster     processes compare their plans before they run them
arrays      keys, refs, kinds of memory, and putting arrays on devices
uneven      arrays whose sharding JAX cannot hold
shardings   a `Sharding` as JAX's own objects
context     which mesh is set, and whether a `sw.jit` is tracing
calibrate   measure the devices at hand
portable    a module for other versions of jaxlib
private     every use of JAX's private names
"""
