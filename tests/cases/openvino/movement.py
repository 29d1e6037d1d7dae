"""Movement."""

import numpy as np

from cases.openvino.table import BATCH, IMAGE, TOKENS, op

for axis in range(4):
    op(1, "Concat", BATCH, BATCH, BATCH, axis=axis)
    op(1, "VariadicSplit", BATCH, given=[axis, [1, -1]])
op(1, "Concat", IMAGE, IMAGE, axis=0)
op(1, "Concat", (2, 3, 2, 3, 2), (2, 3, 1, 3, 2), axis=-3)
op(1, "Split", TOKENS, given=[-1], num_splits=3)
END = 2**63 - 1
for start, stop, step in [(1, -1, 1), (-3, END, 1), (0, END, 2), (1, 6, 3), (-1, -END, -1), (5, 0, -2), (-100, 100, 4)]:
    for axis in (2, 3):
        op(8, "Slice", IMAGE, given=[[start], [stop], [step], [axis]])
op(8, "Slice", BATCH, given=[[1, 0], [2, 3], [1, 2]])
op(15, "SliceScatter", TOKENS, (2, 2, 3), given=[[1, 0], [3, 6], [1, 2], [1, 2]])
for masks in [
    {},
    {"begin_mask": [1, 0, 1], "end_mask": [0, 1]},
    {"shrink_axis_mask": [0, 1]},
    {"new_axis_mask": [0, 1]},
    {"ellipsis_mask": [1], "new_axis_mask": [0, 0, 1]},
    {"ellipsis_mask": [0, 1], "shrink_axis_mask": [0, 0, 1]},
]:
    names = "begin_mask", "end_mask", "new_axis_mask", "shrink_axis_mask", "ellipsis_mask"
    op(
        1,
        "StridedSlice",
        BATCH,
        given=[[1, -3, 1], [2, 6, 5], [1, 1, 2]],
        **{name: [*masks.get(name, ()), 0, 0, 0][:3] for name in names},
    )
op(1, "Reverse", TOKENS, given=[[0, 2]], mode="index")
op(7, "Roll", BATCH, given=[[2, -3], [2, 3]])
op(1, "ReverseSequence", TOKENS, np.int32([3, 5]), batch_axis=0, seq_axis=1)
for mode in ("constant", "edge", "reflect", "symmetric"):
    op(1, "Pad", IMAGE, given=[[0, 0, 1, 2], [0, 0, 3, 0]], pad_mode=mode)
    op(12, "Pad", BATCH, given=[[1, 2, -1, 2], [0, 1, 2, -2]], pad_mode=mode)
op(1, "Pad", TOKENS, given=[[0, 1, 2], [1, 0, 1], 0.5], pad_mode="constant")
for mode in ("blocks_first", "depth_first"):
    for shape in (1, 8, 2, 4), (2, 8, 2, 4, 6):
        op(1, "DepthToSpace", shape, mode=mode, block_size=2)
        op(1, "SpaceToDepth", shape, mode=mode, block_size=2)
op(2, "SpaceToBatch", BATCH, given=[[1, 1, 2, 3], [0, 0, 1, 0], [0, 0, 0, 2]])
op(2, "BatchToSpace", (12, 2, 3, 3), given=[[1, 1, 2, 3], [0, 0, 1, 0], [0, 0, 0, 2]])
op(1, "ShuffleChannels", (2, 6, 3, 4), axis=1, group=2)
op(2, "ReorgYolo", (1, 8, 4, 6), stride=[2])
