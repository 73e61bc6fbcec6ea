fused_state_space_scan:
  description: Mamba-2's scan, in chunks.
  op: state_space_scan.py:state_space_scan
  backend: eager
  reference: state_space_scan.py:state_space_scan_reference
  inputs:
    x: [1, 2, T, 16]
    # Small steps, so that the state still matters a chunk later.
    dt: {shape: [1, 2, T], range: [0.001, 0.1]}
    a: {shape: [2], range: [-4, -1]}
    b: [1, T, 16]
    c: [1, T, 16]
    skip: [2]
  sweep: {T: [19]}   # one chunk and a part of one
  values: [normal, positive]
  layouts: [contiguous, transposed]
  tags: [fused]
