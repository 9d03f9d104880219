// C = A B in tiles of 64x64, one for each workgroup. Only the dpas says how its work is dealt out.
#a = #xegpu.layout<sg_layout = [4, 2], sg_data = [16, 32], inst_data = [8, 16]>
#b = #xegpu.layout<sg_layout = [4, 2], sg_data = [32, 32], inst_data = [16, 16]>
#c = #xegpu.layout<sg_layout = [4, 2], sg_data = [16, 32], inst_data = [8, 16]>
!a = !xegpu.tensor_desc<64x32xf16>
!b = !xegpu.tensor_desc<32x64xf16>
!c = !xegpu.tensor_desc<64x64xf32>
gpu.module @kernels [#xevm.target<chip = "pvc">] {
  gpu.func @gemm(%A: memref<?x?xf16>, %B: memref<?x?xf16>, %C: memref<?x?xf32>) kernel {
    %c0 = arith.constant 0 : index
    %c1 = arith.constant 1 : index
    %c32 = arith.constant 32 : index
    %c64 = arith.constant 64 : index
    %x = gpu.block_id x
    %y = gpu.block_id y
    %row = arith.muli %x, %c64 : index
    %column = arith.muli %y, %c64 : index
    %depth = memref.dim %A, %c1 : memref<?x?xf16>
    %a = xegpu.create_nd_tdesc %A : memref<?x?xf16> -> !a
    %b = xegpu.create_nd_tdesc %B : memref<?x?xf16> -> !b
    %c = xegpu.create_nd_tdesc %C : memref<?x?xf32> -> !c
    %zero = arith.constant dense<0.0> : vector<64x64xf32>
    // What lies past an edge is read as zero and is not written, so the matrices may have any size.
    %sum = scf.for %k = %c0 to %depth step %c32 iter_args(%acc = %zero) -> vector<64x64xf32> {
      %left = xegpu.load_nd %a[%row, %k] : !a -> vector<64x32xf16>
      %right = xegpu.load_nd %b[%k, %column] : !b -> vector<32x64xf16>
      %next = xegpu.dpas %left, %right, %acc {layout_a = #a, layout_b = #b, layout_cd = #c}
        : vector<64x32xf16>, vector<32x64xf16>, vector<64x64xf32> -> vector<64x64xf32>
      scf.yield %next : vector<64x64xf32>
    }
    xegpu.store_nd %sum, %c[%row, %column] : vector<64x64xf32>, !c
    gpu.return
  }
}
