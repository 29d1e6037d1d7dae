"""From arrays to a judgement, by pure functions.

An element may be off by its output's tolerance at the scale of its slice, plus a multiple of how far rounding moves
it in the source. `dense` applies that rule to tensors, `selections` to entries that are picked by their scores, and
`detections` to sets of rows.
"""
