// A load that transposes. Its layout is that of the vector which it gives.
#tile = #xegpu.layout<sg_layout = [2, 2], sg_data = [8, 16], lane_layout = [1, 16], lane_data = [1, 1]>
gpu.module @kernels [#xevm.target<chip = "pvc">] {
  gpu.func @transpose(%in: memref<64x16xf32>, %out: memref<16x64xf32>) kernel {
    %from = xegpu.create_nd_tdesc %in : memref<64x16xf32> -> !xegpu.tensor_desc<64x16xf32>
    %to = xegpu.create_nd_tdesc %out : memref<16x64xf32> -> !xegpu.tensor_desc<16x64xf32>
    %x = xegpu.load_nd %from[0, 0] <{transpose = array<i64: 1, 0>, layout = #tile}>
      : !xegpu.tensor_desc<64x16xf32> -> vector<16x64xf32>
    xegpu.store_nd %x, %to[0, 0] : vector<16x64xf32>, !xegpu.tensor_desc<16x64xf32>
    gpu.return
  }
}
