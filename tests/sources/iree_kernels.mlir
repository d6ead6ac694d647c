#all = affine_map<(r, i) -> (r, i)>
#row = affine_map<(r, i) -> (r)>
#col = affine_map<(r, i) -> (i)>
#same = affine_map<(i) -> (i)>

func.func @rms_norm(%x: tensor<?x?xf32>, %w: tensor<?xf32>, %eps: f32) -> tensor<?x?xf32> {
  %c0 = arith.constant 0 : index
  %c1 = arith.constant 1 : index
  %zero = arith.constant 0.0 : f32
  %m = tensor.dim %x, %c0 : tensor<?x?xf32>
  %n = tensor.dim %x, %c1 : tensor<?x?xf32>
  %rows = tensor.empty(%m) : tensor<?xf32>
  %zeros = linalg.fill ins(%zero : f32) outs(%rows : tensor<?xf32>) -> tensor<?xf32>
  %sums = linalg.generic {indexing_maps = [#all, #row], iterator_types = ["parallel", "reduction"]}
      ins(%x : tensor<?x?xf32>) outs(%zeros : tensor<?xf32>) {
    ^bb0(%value: f32, %sum: f32):
      %square = arith.mulf %value, %value : f32
      %next = arith.addf %sum, %square : f32
      linalg.yield %next : f32
  } -> tensor<?xf32>
  %count = arith.index_cast %n : index to i32
  %empty = tensor.empty(%m, %n) : tensor<?x?xf32>
  %y = linalg.generic {indexing_maps = [#all, #row, #col, #all], iterator_types = ["parallel", "parallel"]}
      ins(%x, %sums, %w : tensor<?x?xf32>, tensor<?xf32>, tensor<?xf32>) outs(%empty : tensor<?x?xf32>) {
    ^bb0(%value: f32, %sum: f32, %weight: f32, %unused: f32):
      %size = arith.sitofp %count : i32 to f32
      %mean = arith.divf %sum, %size : f32
      %padded = arith.addf %mean, %eps : f32
      %scale = math.rsqrt %padded : f32
      %normed = arith.mulf %value, %scale : f32
      %result = arith.mulf %normed, %weight : f32
      linalg.yield %result : f32
  } -> tensor<?x?xf32>
  return %y : tensor<?x?xf32>
}

func.func @add(%a: tensor<4xbf16>, %b: tensor<4xbf16>) -> tensor<4xbf16> {
  %sum = arith.addf %a, %b : tensor<4xbf16>
  return %sum : tensor<4xbf16>
}

func.func @square_into(%x: tensor<4xi32>, %y: !hal.buffer {iree.abi.output = 0 : index}) -> tensor<4xi32> {
  %square = arith.muli %x, %x : tensor<4xi32>
  return %square : tensor<4xi32>
}

func.func @same(%x: tensor<?xf8E4M3FN>) -> tensor<?xf8E4M3FN> {
  return %x : tensor<?xf8E4M3FN>
}

// The compiler makes this write into the memory of %x.
func.func @put(%x: tensor<16xf32>, %at: tensor<1x1xi32>, %value: tensor<1xf32>) -> tensor<16xf32> {
  %y = iree_linalg_ext.scatter dimension_map = [0] unique_indices(true)
      ins(%value, %at : tensor<1xf32>, tensor<1x1xi32>) outs(%x : tensor<16xf32>) {
    ^bb0(%new: f32, %old: f32):
      iree_linalg_ext.yield %new : f32
  } -> tensor<16xf32>
  return %y : tensor<16xf32>
}

func.func @put_if(%wanted: i32, %x: tensor<16xf32>, %at: tensor<1x1xi32>, %value: tensor<1xf32>) -> tensor<16xf32> {
  %puts = arith.trunci %wanted : i32 to i1
  cf.cond_br %puts, ^put, ^skip
^put:
  %y = iree_linalg_ext.scatter dimension_map = [0] unique_indices(true)
      ins(%value, %at : tensor<1xf32>, tensor<1x1xi32>) outs(%x : tensor<16xf32>) {
    ^bb0(%new: f32, %old: f32):
      iree_linalg_ext.yield %new : f32
  } -> tensor<16xf32>
  return %y : tensor<16xf32>
^skip:
  %zeros = arith.constant dense<0.0> : tensor<16xf32>
  return %zeros : tensor<16xf32>
}

func.func @fail_unless_zero(%code: i32, %x: tensor<4xi32>) -> tensor<4xi32> {
  util.status.check_ok %code, "as asked"
  return %x : tensor<4xi32>
}
