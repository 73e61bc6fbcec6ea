# stack and unstack are in files of their own, beside this folder.

cat: {op: torch.cat, inputs: {tensors: {shape: [3, N], count: 3}}, args: {dim: 1}}
split: {op: torch.split, inputs: {x: [5, N]}, call: [x, 2]}
permute: {op: torch.permute_copy, inputs: &cube {x: [2, 3, N]}, args: {dims: [2, 0, 1]}}
flatten: {op: torch.flatten, inputs: *cube}
flip: {op: torch.flip, inputs: &matrix {x: [3, N]}, args: {dims: [1]}}
roll: {op: torch.roll, inputs: *matrix, args: {shifts: 2, dims: 1}}
repeat: {op: torch.Tensor.repeat, inputs: {x: [2, 3]}, call: [x, [$N, 1]], sweep: {N: [2, 67, 4099]}}
repeat_interleave: {op: torch.repeat_interleave, inputs: *matrix, args: {repeats: 4, dim: 0}}
pad: {op: F.pad, inputs: *matrix, args: {pad: [2, 1], value: 0.5}}
pad_reflect: {op: F.pad, inputs: *cube, args: {pad: [2, 1], mode: reflect}, sweep: {N: {min: 3}}}
tril: {op: torch.tril, inputs: *matrix}
pixel_shuffle: {op: F.pixel_shuffle, inputs: {x: [1, 4, N, 2]}, args: {upscale_factor: 2}}
