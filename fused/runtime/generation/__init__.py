"""Calls that carry a key-value cache of transformers, which grows in place.

`DynamicCache` and `EncoderDecoderCache` are served on the CPU, with sliding windows or without, and
with the states of convolutions and recurrences, as in Mamba and LFM2. The cache grows in place, so
its tensors are not contiguous, but eager can go on from it. With any other cache, or a step that
branches on a tensor's values, only the feed-forward blocks are served, and
`fused.runtime.usage(model)` says why. On a very small model, that can be a few percent slower than
eager.
"""
