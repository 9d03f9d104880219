// The softmax of each row. A row lies across two subgroups and their lanes, so both reductions cross both.
!tile = !xegpu.tensor_desc<8x64xf32, #xegpu.layout<sg_layout = [2, 2], sg_data = [4, 32], lane_layout = [1, 16], lane_data = [1, 1]>>
gpu.module @kernels [#xevm.target<chip = "pvc">] {
  gpu.func @softmax(%in: memref<8x64xf32>, %out: memref<8x64xf32>) kernel {
    %from = xegpu.create_nd_tdesc %in : memref<8x64xf32> -> !tile
    %to = xegpu.create_nd_tdesc %out : memref<8x64xf32> -> !tile
    %x = xegpu.load_nd %from[0, 0] : !tile -> vector<8x64xf32>
    %lowest = arith.constant dense<0xFF800000> : vector<8xf32>
    %max = vector.multi_reduction <maximumf>, %x, %lowest [1] : vector<8x64xf32> to vector<8xf32>
    %max_column = vector.shape_cast %max : vector<8xf32> to vector<8x1xf32>
    %maxima = vector.broadcast %max_column : vector<8x1xf32> to vector<8x64xf32>
    %shifted = arith.subf %x, %maxima : vector<8x64xf32>
    %e = math.exp %shifted : vector<8x64xf32>
    %zero = arith.constant dense<0.0> : vector<8xf32>
    %sum = vector.multi_reduction <add>, %e, %zero [1] : vector<8x64xf32> to vector<8xf32>
    %sum_column = vector.shape_cast %sum : vector<8xf32> to vector<8x1xf32>
    %sums = vector.broadcast %sum_column : vector<8x1xf32> to vector<8x64xf32>
    %y = arith.divf %e, %sums : vector<8x64xf32>
    xegpu.store_nd %y, %to[0, 0] : vector<8x64xf32>, !tile
    gpu.return
  }
}
