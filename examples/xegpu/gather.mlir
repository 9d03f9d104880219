// Look up 32 rows of 4 numbers in a flat table. Where an id is negative, the output stays as it is.
#rows = #xegpu.layout<sg_layout = [2, 1], sg_data = [16, 4], lane_layout = [16, 1], lane_data = [1, 1]>
!rows = !xegpu.tensor_desc<32x4xf32, #xegpu.scatter_tdesc_attr<chunk_size = 4>, #rows>
gpu.module @kernels [#xevm.target<chip = "pvc">] {
  gpu.func @gather(%table: memref<400xf32>, %ids: memref<32xi32>, %out: memref<128xf32>) kernel {
    %list = xegpu.create_nd_tdesc %ids : memref<32xi32> -> !xegpu.tensor_desc<32xi32>
    %id = xegpu.load_nd %list[0] : !xegpu.tensor_desc<32xi32> -> vector<32xi32>
    %zero = arith.constant dense<0> : vector<32xi32>
    %mask = arith.cmpi sge, %id, %zero : vector<32xi32>
    %four = arith.constant dense<4> : vector<32xindex>
    %row = arith.index_cast %id : vector<32xi32> to vector<32xindex>
    %starts = arith.muli %row, %four : vector<32xindex>
    %from = xegpu.create_tdesc %table, %starts : memref<400xf32>, vector<32xindex> -> !rows
    %x = xegpu.load %from, %mask : !rows, vector<32xi1> -> vector<32x4xf32>
    %step = vector.step : vector<32xindex>
    %places = arith.muli %step, %four : vector<32xindex>
    xegpu.store %x, %out[%places], %mask <{chunk_size = 4}>
      : vector<32x4xf32>, memref<128xf32>, vector<32xindex>, vector<32xi1>
    gpu.return
  }
}
