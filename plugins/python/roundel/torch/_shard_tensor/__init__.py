"""Makes an unfused table's shard and its gradient act as the whole table in the program's code.

An operation on single elements or within rows runs on this rank's rows. A reduction gathers the
ranks' parts. A write goes to the rank that owns the row. Anything else raises.

Roundel's own code sees the shard inside `with as_ordinary_tensors()`, and an optimizer sees it
between `expose_shards()` and `cover_shards()`. So a training step runs almost none of this.
"""
